"""A fast path is judged by running it, never by whether it loads."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nanochat.kernels import checks, choose, fp8_ops, gpu_attention
from nanochat.kernels.accelerate import uncompiled
from nanochat.kernels.assembly import make_optimizer
from nanochat.kernels.checks import fp8_works
from nanochat.kernels.choose import compiler_for, make_compiler
from nanochat.model.attention import plain_attention, sdpa_attention
from nanochat.model.config import ModelConfig
from nanochat.optim.adamw import AdamW
from nanochat.optim.muon import Muon
from nanochat.train.hyperparams import LearningRates, parameter_groups
from tests.helpers import in_process
from tests.models import CPU, FAST, alone, random_model
from tests.toy import small_bundle


def crashes(q, k, v, window):
    raise RuntimeError("no kernel image is available")


def wrong_backward(q, k, v, window):
    return plain_attention(q, k.detach() + 0 * k, v, window)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (crashes, "no kernel image"),
        (lambda q, k, v, window: plain_attention(q, k, v, window - 1), "differs from its plain twin"),
        (wrong_backward, "differs from its plain twin"),
        (lambda q, k, v, window: plain_attention(q, k, v, window) * torch.nan, "differs from its plain twin"),
    ],
)
def test_a_kernel_that_loads_and_fails_gives_way(kernel, reason, dtype, monkeypatch, capsys):
    candidates = {"the best": lambda: kernel, "SDPA": lambda: sdpa_attention}
    monkeypatch.setattr(choose, "attention_candidates", lambda device, dtype: candidates)
    kernels = choose.choose_kernels(alone(), dtype, 128)
    assert kernels.attention is sdpa_attention and kernels.chunk_logits
    message = capsys.readouterr().err
    assert "Not using the best" in message and reason in message


def one_tile_unwritten(*arguments):
    matrix, seen = fp8_ops.cast(*arguments)
    matrix.values[64:128, :128] = matrix.transposed[:128, 64:128] = 0
    return matrix, seen


def without_the_softmax(raw, totals, *rest):
    return fp8_ops.capped_loss(raw, totals, *rest)[0], fp8_ops.capped_loss(raw, totals * torch.inf, *rest)[1]


def with_too_much_softmax(raw, totals, *rest):
    return fp8_ops.capped_loss(raw, totals, *rest)[0], fp8_ops.capped_loss(raw, totals / 1.25, *rest)[1]


@pytest.mark.parametrize(
    ("name", "kernel", "tokens"),
    [
        ("cast", one_tile_unwritten, 2**15),
        ("capped_loss", without_the_softmax, 32),
        ("capped_loss", with_too_much_softmax, 32),
    ],
)
def test_a_fault_that_is_small_beside_a_real_runs_tensor_is_refused(name, kernel, tokens, monkeypatch):
    config = ModelConfig(vocab_size=49_152, depth=1, width=128, head_dim=128, mlp_width=128, context=tokens)
    examples = checks.Examples(config, 1, tokens, None, CPU, torch.bfloat16)
    monkeypatch.setattr(checks, "triton_kernel", lambda name: kernel)
    with pytest.raises(ArithmeticError, match="differs"):
        checks.check_triton_kernel(name, examples)


def test_a_run_that_holds_only_rounding_does_not_refuse_a_sound_kernel():
    truth = torch.ones(9, 128).index_fill(0, torch.tensor([4]), 0)
    checks.require_every_run_to_agree(truth + 2**-16, truth)


def test_a_tiling_that_writes_nothing_does_not_pass_on_what_the_last_one_left_in_memory(monkeypatch):
    examples, memory = checks.Examples(random_model(aspect_ratio=64).config, 1, 16, None, CPU, torch.bfloat16), []

    def kernel(*arguments):
        memory.append(fp8_ops.squared_relu(*arguments))
        return memory[0]

    monkeypatch.setattr(checks, "triton_kernel", lambda name: kernel)
    checks.check_triton_kernel("squared_relu", examples)
    with pytest.raises(ArithmeticError, match="differs"):
        checks.check_triton_kernel("squared_relu 256x8", examples)


def test_without_fp8_hardware_the_run_goes_on_without(monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise RuntimeError("only supported on compute capability >= 8.9")

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    monkeypatch.setattr("nanochat.kernels.fp8.EMULATE_ON_CPU", False)
    assert not fp8_works(alone(), torch.bfloat16)
    assert "Not using fp8: RuntimeError: only supported" in capsys.readouterr().err


def published_api(q, k, v, *, causal, window_size):
    assert causal and window_size[1] == 0
    return plain_attention(q, k, v, window_size[0])


@pytest.mark.parametrize("source", ["hub", "flash_attn_interface", "flash_attn"])
def test_the_outside_kernels_are_called_as_published(source, monkeypatch):
    module = SimpleNamespace(flash_attn_func=published_api)
    hub = SimpleNamespace(get_kernel=lambda name, revision: {"kernels-community/flash-attn3": module}[name])
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setitem(sys.modules, *(("kernels", hub) if source == "hub" else (source, module)))
    attention = getattr(gpu_attention, f"load_flash_attention_{2 if source == 'flash_attn' else 3}")()
    q = torch.randn(1, 9, 2, 4)
    torch.testing.assert_close(attention(q, q, q, 3), sdpa_attention(q, q, q, 3))


@pytest.mark.parametrize(
    ("capability", "hip", "dtype", "first"),
    [
        ((9, 0), None, torch.bfloat16, "FlashAttention 3"),
        ((10, 0), None, torch.bfloat16, "the flash-attn package"),
        ((9, 4), "7.0", torch.bfloat16, "the flash-attn package"),
        ((7, 5), None, torch.float32, "SDPA"),
    ],
)
def test_the_order_of_choice_on_each_kind_of_gpu(capability, hip, dtype, first, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    order = ["FlashAttention 3", "the flash-attn package", "torch's flash attention", "SDPA"]
    assert list(choose.attention_candidates(torch.device("cuda"), dtype)) == order[order.index(first) :] + ["cuDNN"] * (
        hip is None and dtype == torch.bfloat16
    )


def test_the_download_is_tried_again_and_only_ever_asks_for_a_commit(monkeypatch):
    asked, pauses = [], []

    def get_kernel(repo_id, *, revision):
        asked.append(revision)
        if len(asked) < succeeds_at:
            raise ConnectionError(f"503 number {len(asked)}")
        return "the module"

    monkeypatch.setitem(sys.modules, "kernels", SimpleNamespace(get_kernel=get_kernel))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(gpu_attention.time, "sleep", pauses.append)
    succeeds_at = 5
    assert gpu_attention.flash_attention_3_from_hub() == "the module" and sum(pauses) >= 10
    assert all(re.fullmatch("[0-9a-f]{40}", revision) for revision in asked)
    asked.clear()
    succeeds_at = 100
    with pytest.raises(ConnectionError, match=r"503 number 1$"):
        gpu_attention.flash_attention_3_from_hub()


def test_fetch_is_not_ready_without_flash_attention_3(tmp_path, monkeypatch, capsys):
    candidates = {"FlashAttention 3": lambda: crashes, "SDPA": lambda: sdpa_attention}
    monkeypatch.setattr(choose, "attention_candidates", lambda device, dtype: candidates)
    monkeypatch.setattr("nanochat.evals.chatcore.open_chat_tasks", lambda *_: {})
    in_process("fetch", "--dir", tmp_path, "--bundle", small_bundle(tmp_path / "core"), "--data", "identity")
    out, err = capsys.readouterr()
    assert out.startswith("Incomplete: FlashAttention 3") and "Ready" not in out
    assert re.search("warning: this GPU could run FlashAttention 3.*no kernel image", err)


def test_attention_that_is_wrong_only_in_long_rows_gives_way(monkeypatch):
    def forgetful(q, k, v, window):
        return sdpa_attention(q, k, v, min(window, 200))

    candidates = {"the best": lambda: forgetful, "SDPA": lambda: sdpa_attention}
    monkeypatch.setattr(choose, "attention_candidates", lambda device, dtype: candidates)
    for row_length, sound in ((0, ["the best", "SDPA"]), (512, ["SDPA"])):
        assert list(dict(choose.sound_attentions(alone(), torch.float32, 16, row_length))) == sound


def cannot_compile(function):
    return make_compiler(lambda graph, inputs: 1 / 0)(function)


def with_a_longer_step(rule):
    def update(weights, gradient, moments, numbers, dtype):
        before = weights.clone()
        rule.update(weights, gradient, moments, numbers, dtype)
        weights.add_(weights - before, alpha=0.2)

    return lambda function: update if function is rule.update else function


def optimizer_with(compile, monkeypatch, dtype=torch.float32):
    monkeypatch.setattr(checks, "worth_compiling", lambda bucket: bucket.master.numel() > 1000)
    model = random_model(aspect_ratio=64, head_dim=32, vocab_size=120)
    groups = parameter_groups(model, LearningRates())
    return make_optimizer(groups, alone(), dtype, replace(FAST, compile=compile), False)


@pytest.mark.parametrize(
    ("compile", "reason"),
    [(cannot_compile, "Backend"), (with_a_longer_step(Muon), "Muon on"), (with_a_longer_step(AdamW), "AdamW on")],
)
def test_a_compiled_update_that_fails_or_is_wrong_gives_way(compile, reason, monkeypatch, capsys):
    assert optimizer_with(compile, monkeypatch).compile is uncompiled
    assert re.search(f"Not using the compiled optimizer: .*{reason}", capsys.readouterr().err)


@pytest.mark.slow
def test_inductors_own_updates_pass_that_check_in_bf16(monkeypatch):
    compile = compiler_for(CPU)
    assert optimizer_with(compile, monkeypatch, torch.bfloat16).compile is compile
