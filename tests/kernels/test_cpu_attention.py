import pytest
import torch

from nanochat.kernels import cpu_attention
from nanochat.kernels.assembly import Sizing, Wishes, assemble
from nanochat.kernels.choose import compare
from nanochat.kernels.cpu_attention import BAND, banded_attention
from nanochat.model.attention import plain_attention, sdpa_attention
from nanochat.train.hyperparams import LearningRates, parameter_groups
from tests.models import CPU, alone, random_model


@pytest.mark.parametrize(("T", "window"), [(1, 128), (300, 5), (300, 128), (300, 129), (256, 256), (300, 2048)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("most_kept", [0, cpu_attention.MOST_KEPT])
def test_bands_give_plain_attention_and_its_gradients(monkeypatch, T, window, dtype, tolerance, most_kept):
    monkeypatch.setattr(cpu_attention, "MOST_KEPT", most_kept)
    fast, plain = (lambda q, k, v, f=f: f(q, k, v, window) for f in (banded_attention, plain_attention))
    compare(fast, plain, [(2, T, 3, 8)] * 3, CPU, dtype, tolerance)


@pytest.mark.parametrize(("T", "keeps"), [(512, True), (2048, False)])
def test_only_few_scores_are_kept_for_the_backward_pass(T, keeps):
    q, k, v = (torch.randn(2, T, 3, 8, requires_grad=True) for _ in "qkv")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        banded_attention(q, k, v, BAND)
    assert ((2 * 3, BAND, 2 * BAND) in kept) == keeps


@pytest.mark.parametrize(
    ("architecture", "dtype", "is_amd", "expected"),
    [
        ("gpt", torch.bfloat16, True, banded_attention),
        ("gpt", torch.bfloat16, False, sdpa_attention),
        ("gpt", torch.float32, True, sdpa_attention),
        ("llama", torch.bfloat16, True, sdpa_attention),
    ],
)
def test_bands_are_only_for_training_our_model_in_bf16(monkeypatch, tmp_path, architecture, dtype, is_amd, expected):
    monkeypatch.setattr(cpu_attention, "PREFER_ONEDNN", is_amd)
    monkeypatch.setattr(cpu_attention, "cpu_is_fast_at_bf16", lambda: True)
    model = random_model(architecture=architecture)
    groups, wishes = parameter_groups(model, LearningRates()), Wishes(compile=False)
    kernels = assemble(model, groups, alone(), dtype, wishes, Sizing(1, 16), lambda _: 1, tmp_path / "k.json").kernels
    assert kernels.attention is expected and kernels.for_inference().attention is sdpa_attention
