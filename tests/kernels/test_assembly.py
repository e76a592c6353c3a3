"""A GPU's start, on a CPU with a pretended clock: the kernels really run, and each says what it "cost"."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.torch_version import TorchVersion

from nanochat.kernels import assembly, checks, choose, tuner
from nanochat.kernels.accelerate import accelerate, uncompiled
from nanochat.kernels.assembly import Sizing, Wishes
from nanochat.kernels.choose import make_compiler
from nanochat.kernels.fp8 import quantize
from nanochat.kernels.gpu_attention import cudnn_attention
from nanochat.model.attention import sdpa_attention
from nanochat.model.gpt import Block
from nanochat.runtime.console import RunError
from nanochat.runtime.world import World
from nanochat.train.hyperparams import LearningRates, parameter_groups
from tests.models import FAST, alone, random_model

COSTS = {("a", 128): 1, ("b", 128): 0.99, ("a", 256): 2, ("b", 256): 1, ("c", 128): 0.5, ("c", 256): 0.5}


@pytest.fixture(autouse=True)
def no_earlier_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def start(tmp_path, monkeypatch):
    used, events = [], []

    def kernel(name):
        return lambda q, k, v, window: used.append((name, window)) or sdpa_attention(q, k, v, window)

    def start(costs=COSTS, attentions="ab", compiler=lambda function: function, timer=None, **wishes):
        def seconds(work, device, repeats):
            used.clear()
            work()
            if work.func is tuner.attend_and_back:
                return costs[used[0]]
            return 1 + bool(costs) * 0.5 * bool(work.args[-1].fp8)  # fp8 loses

        monkeypatch.setattr(tuner, "seconds", timer or seconds)
        monkeypatch.setattr(World, "on_gpu", True)
        monkeypatch.setattr(assembly, "HEADROOM", 0)
        monkeypatch.setattr(choose, "compiler_for", lambda device: compiler)
        monkeypatch.setattr(choose, "sound_attentions", lambda *_: ((name, kernel(name)) for name in attentions))
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("release"))
        model, world = random_model(context=256, aspect_ratio=64, vocab_size=100), alone()
        world._start = lambda collective, *_, **__: events.append(collective.__name__) or (lambda: None)
        groups, wishes = parameter_groups(model, LearningRates()), Wishes(**{"fp8_scaling": "delayed"} | wishes)
        made = assembly.assemble(
            model, groups, world, torch.float32, wishes, Sizing(1, 256), lambda scaling: 1, tmp_path / "kernels.json"
        )
        used.clear()
        accelerate(model, made.kernels.for_validation()).hidden(torch.zeros(1, 256, dtype=torch.long))
        return [name for name, _ in used], made.kernels

    start.events = events
    return start


def test_each_window_gets_its_fastest_kernel_and_a_resumed_run_keeps_the_choice(start, capsys):
    for costs in (COSTS, {}):
        names, kernels = start(costs)
        assert names == ["a", "b"] and not kernels.fp8  # 1% is within the noise
        assert "in float32, a for window 128 and b for window 256, compiled." in capsys.readouterr().err


@pytest.mark.parametrize("release_format", [False, True])
def test_a_kernel_that_has_become_available_is_timed_and_named(start, tmp_path, capsys, release_format):
    start()
    if release_format:
        record = json.loads((tmp_path / "kernels.json").read_text())
        kept = ("format", "version", "attention", "fp8_lost")
        (tmp_path / "kernels.json").write_text(json.dumps({key: record[key] for key in kept} | {"chunk_logits": 2**27}))
    assert start(attentions="cab")[0] == ["c", "c"] and "in float32, c, compiled." in capsys.readouterr().err


def test_the_file_says_what_is_in_use_and_why_the_rest_is_not(start, tmp_path):
    start()
    record = json.loads((tmp_path / "kernels.json").read_text())
    in_use = {"attention": {"128": "a", "256": "b"}, "fp8": None, "triton": [], "compiled": True}
    assert record["in_use"] == in_use | {"device_batch_size": 1} and record["not_used"] == {"fp8": "bf16 was faster."}
    assert record["timed_ms"]["attention, window 256"] == {"a": 2000, "b": 1000}


def test_a_compiled_cast_that_spoils_one_transposed_byte_turns_fp8_off(start, capsys):
    def spoiled(x):
        matrix = quantize(x)
        matrix.transposed.view(torch.uint8)[-1, -1] ^= 1
        return matrix

    assert not start(compiler=lambda function: spoiled if function is quantize else function, is_recipe=True)[1].fp8
    assert "Not using fp8: ArithmeticError: 1 bytes of a transposed" in capsys.readouterr().err


@pytest.mark.parametrize(("version", "allowed"), [("2.11.0+cu130", True), ("2.14.0+cu130", False)])
def test_a_torch_that_miscompiles_fp8_does_not_get_to(start, monkeypatch, version, allowed):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert bool(start(is_recipe=True)[1].fp8) == allowed


def test_a_fault_in_compiled_code_with_our_kernels_is_not_met_twice(start, monkeypatch):
    def transpose(values):
        monkeypatch.setattr(torch.cpu, "synchronize", fault)  # as CUDA fails every later call
        fault()

    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(checks, "sound_triton_kernels", lambda world, examples, names: ["transpose"])
    monkeypatch.setattr(checks, "triton_kernel", lambda name: transpose)
    with pytest.raises(RunError, match=r"with our Triton kernels.*illegal memory.*now goes on without"):
        start(is_recipe=True)
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: None)
    kernels = start(is_recipe=True)[1]
    assert kernels.fp8.triton == () and kernels.compile is not uncompiled


def test_timing_never_turns_a_recipes_fp8_off(start):
    assert start(is_recipe=True)[1].fp8


def test_a_triton_kernel_that_is_slower_than_its_twin_gives_way_and_is_not_timed_again(tmp_path, monkeypatch, capsys):
    examples = checks.Examples(random_model(aspect_ratio=64).config, 1, 16, None, alone().device, torch.float32)
    costs = {"cast": 2, "rope_norm": 0.5, "transpose": 2}
    monkeypatch.setattr(checks, "triton_kernel", lambda name: lambda *_: costs[name])
    monkeypatch.setattr(tuner, "seconds", lambda work, *_: result if isinstance(result := work(), int | float) else 1)
    for _ in range(2):
        timer = tuner.Tuner(alone(), tmp_path / "kernels.json")
        assert timer.triton(["cast", "transpose", "rope_norm"], examples, uncompiled) == ["transpose", "rope_norm"]
        assert "Not using the Triton kernel cast: its compiled twin was faster" in capsys.readouterr().err
        timer.save()
        costs.clear()


@pytest.mark.slow
def test_the_fastest_sound_tiling_is_the_one_that_trains_and_a_resumed_run_keeps_it(start, monkeypatch):
    costs, called = {"squared_relu_backward 128x8": 0.1, "squared_relu_backward 256x8": 0.5}, []

    def kernel(name):
        spoil = 2 if name.endswith("128x8") else 1  # the fastest is wrong
        return lambda *given: called.append(name) or checks.twin(name)(*given[:4], spoil * given[4], given[5])

    def seconds(work, device, repeats):
        called.clear()
        work()
        return costs.get(called[0], 1) if called else 1

    monkeypatch.setattr(checks, "can_run_triton", lambda device: True)
    monkeypatch.setattr(checks, "importlib", SimpleNamespace(import_module=lambda name: None))
    monkeypatch.setattr(checks, "triton_kernel", kernel)
    for _ in range(2):
        fp8 = start(timer=seconds, is_recipe=True, triton=["squared_relu_backward"])[1].fp8
        assert fp8.triton == ("squared_relu_backward 256x8",) == (called[-1],)
        costs.clear()


def no_compiler(function):
    raise RuntimeError("no C++ compiler")


def fails_on_the_model(function):
    if function is Block.forward:
        raise RuntimeError("cannot lower this")
    return function


def wrong_gradients(function):
    if function is not Block.forward:
        return function
    return lambda block, x, *rest: function(block, 3 * x - 2 * x.detach(), *rest)


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [(no_compiler, "no C"), (fails_on_the_model, "cannot lower this"), (wrong_gradients, "differs from the eager")],
)
def test_without_a_sound_compiler_a_recipe_stops_and_other_runs_go_on_without_fp8(start, capsys, compiler, reason):
    with pytest.raises(RunError, match=f"{reason}.*build-essential.*--no-compile"):
        start(compiler=compiler, is_recipe=True)
    kernels = start(compiler=compiler)[1]
    assert kernels.compile is uncompiled and not kernels.fp8 and reason in capsys.readouterr().err


def test_a_block_that_is_compiled_only_in_part_is_not_taken_for_compiled(start, monkeypatch):
    compile, mlp = make_compiler("eager"), Block.mlp

    def compiler(function):
        return compile(function) if function is Block.forward else function

    start(compiler=compiler, is_recipe=True)
    torch._dynamo.reset()
    monkeypatch.setattr(Block, "mlp", lambda block, x: torch._dynamo.graph_break() or mlp(block, x))
    with pytest.raises(RunError, match="part of a block cannot be compiled"):
        start(compiler=compiler, is_recipe=True, fp8_scaling=None)  # or a fused kernel would stand in for `mlp`


def test_uncompiled_a_gpu_goes_without_fp8(start):
    assert not start(compile=False, is_recipe=True)[1].fp8


def test_collectives_run_before_the_rehearsal_and_its_memory_is_given_back(start, monkeypatch):
    real = assembly.rehearse
    monkeypatch.setattr(assembly, "rehearse", lambda *given: start.events.append("rehearse") or real(*given))
    start()
    before, after = start.events[: start.events.index("rehearse")], start.events[start.events.index("rehearse") + 1 :]
    assert all(any(name in event for event in before) for name in ("reduce_scatter", "all_gather", "all_reduce"))
    assert after[0] == after[-1] == "release"


def test_the_slowest_rank_counts_and_a_failing_rival_loses(monkeypatch):
    assert tuner.fastest(alone(), "it", {"broken": lambda: 1 / 0, "sound": lambda: 1}) == "sound"
    world = alone()
    world.gather = lambda mine: [mine, {1: 9, 2: 2}.get(mine)]
    monkeypatch.setattr(tuner, "seconds", lambda work, *_: work())
    assert tuner.fastest(world, "it", {"quick here": lambda: 1, "even": lambda: 2}) == "even"


def test_kernels_chosen_by_window_trace_without_a_break():
    attention = make_compiler("aot_eager")(tuner.by_window({8: sdpa_attention, 64: cudnn_attention}))
    q = torch.empty(2, 64, 2, 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
    for window in (8, 64):
        (gradient,) = torch.autograd.grad(attention(q, q * 2, q * 3, window).sum(), q)
        assert gradient.shape == q.shape


def test_prompts_do_not_get_the_kernel_that_was_timed_on_rows():
    kernels = replace(FAST, attention=cudnn_attention, attentions={"usual": sdpa_attention, "cuDNN": cudnn_attention})
    assert (kernels.for_inference().attention, kernels.for_validation().attention) == (sdpa_attention, cudnn_attention)


def test_if_compiled_code_fails_with_our_triton_kernels_a_recipe_goes_on_without_them(start, monkeypatch, capsys):
    monkeypatch.setattr(checks, "sound_triton_kernels", lambda world, examples, names: ["transpose"])
    monkeypatch.setattr(checks, "triton_kernel", lambda name: lambda values: 1 / 0)
    kernels = start(is_recipe=True)[1]
    assert kernels.fp8.triton == () and kernels.compile is not uncompiled
    assert "Not using our Triton kernels: in compiled code, ZeroDivisionError" in capsys.readouterr().err
