"""No weight is read before its all-gather has ended, and none is waited for sooner than it is needed."""

import copy
import json
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from nanochat.inference.engine import Request
from nanochat.inference.load import fast_engine
from nanochat.kernels.accelerate import accelerate
from nanochat.kernels.choose import make_compiler
from nanochat.optim.arriving import expect
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.hyperparams import FinetuneSchedule, LearningRates, parameter_groups
from nanochat.train.loop import train
from tests.helpers import ROOT
from tests.models import CPU, FAST, batch_of, random_model
from tests.toy import BATCH, SHAPE, weights_bytes

READERS = {
    "an operator": lambda layer: 2 * layer.weight,
    "a list": lambda layer: torch.cat([layer.weight]),
    "a keyword": lambda layer: torch.mul(torch.ones(()), other=layer.weight),
    "its data": lambda layer: layer.weight.data,
    "a state dict": lambda layer: layer.state_dict()["weight"],
    "a deep copy": lambda layer: copy.deepcopy(layer).weight,
}


@pytest.mark.parametrize("reader", READERS)
def test_however_it_is_read_it_has_arrived(reader):
    layer = nn.Linear(2, 2, bias=False)
    buffer = layer.weight.data.zero_()
    expect(layer.parameters(), lambda: buffer.add_(1))
    assert READERS[reader](layer).clone().all()
    assert type(layer.weight) is nn.Parameter and (layer.weight == 1).all()  # and it waited once


def steps_on_one_of_two(kernels, events):
    """Yields after each step. The buckets are as small as can be, and each notes its first parameter."""

    class Noting(World):
        def _start(self, collective, *tensors, **options):
            events.append(collective.__name__)
            return lambda: None

        def all_gather(self, buffer):
            (name,) = (next(iter(bucket.parameters)) for bucket in optimizer.buckets if bucket.weights is buffer)
            events.append("all_gather")
            return lambda: events.append(name)

    model, world = random_model(4), Noting(CPU, 0, 2)
    optimizer = ShardedOptimizer(parameter_groups(model, LearningRates()), world, torch.float32)
    fast, batch = accelerate(model, kernels), batch_of(np.zeros((2, 17), np.int64))
    fast.blocks[1].register_forward_hook(lambda *_: events.append("two blocks"))
    for _ in train(fast, optimizer, lambda _: batch, FinetuneSchedule(9), range(2), world, 1):
        yield


@pytest.mark.parametrize("compile", [FAST.compile, lambda function: function])
def test_early_layers_run_before_later_weights_are_waited_for(monkeypatch, compile):
    monkeypatch.setattr("nanochat.optim.sharded.BUCKET_WEIGHTS", 1)
    steps = steps_on_one_of_two(replace(FAST, compile=compile), events := [])
    next(steps)
    assert set(events[events.index("all_gather") :]) == {"all_gather"}  # no wait, nor a collective that queues behind
    events.clear()
    next(steps)
    before, after = events[: events.index("two blocks")], events[events.index("two blocks") :]
    assert {"embedding", "blocks.0.up.weight"} <= set(before)
    assert {"blocks.2.up.weight", "blocks.3.value_table", "head.weight"} <= set(after) - set(before)


@pytest.mark.slow
def test_arriving_weights_compile_nothing_new():
    graphs = []
    torch.compiler.reset()
    compile = make_compiler(lambda graph, inputs: graphs.append(graph) or graph.forward)
    first, second = (len(graphs) for _ in steps_on_one_of_two(replace(FAST, compile=compile), []))
    assert first == second > 0
    torch.compiler.reset()


@pytest.mark.slow
def test_rollouts_keep_their_compiled_decoding_step_while_weights_arrive(capsys):
    tokenizer, graphs = Tokenizer([bytes([byte]) for byte in range(256)]), []
    model = random_model(vocab_size=tokenizer.vocab_size)
    compile = make_compiler(lambda graph, inputs: graphs.append(graph) or graph.forward)
    engine = fast_engine(model, tokenizer, replace(FAST, compile=compile), 2, fixed_shapes=True)
    for _ in range(2):
        engine.generate([Request([1, 2, 3], 2)] * 2)
        expect(model.parameters(), threading.Lock().locked)  # like NCCL's wait, it cannot be traced
    assert not capsys.readouterr().err and engine.sound and len(graphs) == 1


@pytest.mark.slow
def test_on_two_ranks_late_weights_change_nothing_that_is_measured_or_saved(workspace):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = ["pretrain", "--dir", workspace, "--num-iterations", 8, *SHAPE, *BATCH, "--core-metric-every", -1]
    flags += ["--eval-tokens", 1024, "--eval-every", 2, "--sample-every", 5, "--save-every", 7]  # health: after 1 and 3
    subprocess.run([*torchrun, "-m", "tests.optim.late_gathers", "--", *map(str, flags)], cwd=ROOT, check=True)

    def figures(run):
        lines = map(json.loads, (workspace / run / "metrics.jsonl").read_text().splitlines())
        return [(key, line[key]) for line in lines for key in ("loss", "val_bpb", "layers", "samples") if key in line]

    assert figures("late") == figures("prompt") and len(dict(figures("late"))) == 4
    assert weights_bytes(workspace / "late") == weights_bytes(workspace / "prompt")
