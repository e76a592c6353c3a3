"""With a pretended clock: the kernels really run, and each says what it "cost"."""

from dataclasses import replace

import pytest
import torch

from nanochat.kernels.flash import cudnn_attention
from nanochat.model.attention import sdpa_attention
from nanochat.model.kernels import make_compiler
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.train import tuning
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.microbatch_size import Sizing
from tests.models import FAST, alone, random_model


@pytest.fixture
def tune(tmp_path, monkeypatch):
    model, used = random_model(context=256, aspect_ratio=64), []
    optimizer = ShardedOptimizer(parameter_groups(model, Rates()), alone(), torch.float32)

    def kernel(name):
        return lambda q, k, v, window: used.append((name, window, tuple(q.shape))) or sdpa_attention(q, k, v, window)

    def tune(costs, keep_fp8):
        def seconds(work, device):
            used.clear()
            work()
            return costs[used[0][:2]] if len(used) == 1 else 1 + costs["fp8"] * (model.head.cast is not None)

        monkeypatch.setattr(tuning, "seconds", seconds)
        kernels = replace(FAST, fp8=True, attentions={name: kernel(name) for name in "ab"})
        tuner = tuning.Tuner(model, optimizer, alone(), Sizing(1, 256), tmp_path / "kernels.json")
        _, kernels = tuner.tune(kernels, keep_fp8)
        used.clear()
        tokens = torch.zeros(1, 256, dtype=torch.long)
        model.hidden(tokens, replace(kernels, fp8=False))
        assert {shape for *_, shape in used} == {(1, 256, 8, 16)}
        return [name for name, *_ in used], kernels.fp8

    return tune


COSTS = {("a", 128): 1, ("b", 128): 0.99, ("a", 256): 2, ("b", 256): 1, "fp8": 0.5}


def test_each_window_gets_its_fastest_kernel_and_a_resumed_run_keeps_the_choice(tune):
    assert tune(COSTS, keep_fp8=False) == (["a", "b"], False)  # 1% is within the noise
    assert tune({}, keep_fp8=False) == (["a", "b"], False)


def test_timing_never_turns_a_recipes_fp8_off(tune):
    assert tune(COSTS, keep_fp8=True)[1]


def test_the_slowest_rank_counts_and_a_failing_rival_loses(monkeypatch):
    assert tuning.fastest(alone(), "it", {"broken": lambda: 1 / 0, "sound": lambda: 1}) == "sound"
    world = alone()
    world.gather = lambda mine: [mine, {1: 9, 2: 2}[mine]]
    monkeypatch.setattr(tuning, "seconds", lambda work, device: work())
    assert tuning.fastest(world, "it", {"quick here": lambda: 1, "even": lambda: 2}) == "even"


def test_kernels_chosen_by_window_trace_without_a_break():
    attention = make_compiler("aot_eager")(tuning.by_window({8: sdpa_attention, 64: cudnn_attention}))
    q = torch.empty(2, 64, 2, 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
    for window in (8, 64):
        (gradient,) = torch.autograd.grad(attention(q, q * 2, q * 3, window).sum(), q)
        assert gradient.shape == q.shape


def test_prompts_do_not_get_the_kernel_that_was_timed_on_rows():
    kernels = replace(FAST, attention=cudnn_attention, attentions={"usual": sdpa_attention, "cuDNN": cudnn_attention})
    assert (kernels.for_inference().attention, kernels.for_validation().attention) == (sdpa_attention, cudnn_attention)
