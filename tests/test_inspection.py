"""`Model.inspect`, against transformers and against what the model goes on to compute."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import nanochat
from nanochat.inference.engine import Engine
from nanochat.kernels.inspection import most_tokens, observe
from nanochat.run.trainer import collector_paused
from tests.helpers import in_process
from tests.inference.test_engine import BYTES
from tests.models import TUNED_SHAPE, random_model
from tests.published_models import BASE, TEXT, real, tiny_model
from tests.train.test_recipes import recipe_plan


@torch.no_grad()
def assert_agreement(seen, theirs, tolerance):
    theirs.set_attn_implementation("eager")
    tokens = torch.tensor([seen.tokens])
    output = theirs(tokens, labels=tokens, output_attentions=True, output_hidden_states=True)
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(seen.attention, torch.cat(output.attentions), **close)
    torch.testing.assert_close(seen.hidden_states[:-1], torch.cat(output.hidden_states[:-1]), **close)
    torch.testing.assert_close(seen.final_state, output.hidden_states[-1][0], **close)
    losses = F.cross_entropy(output.logits[0, :-1], tokens[0, 1:], reduction="none")
    torch.testing.assert_close(seen.losses, losses, **close)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_published_model_shows_what_it_shows_in_transformers(tmp_path, kind):
    theirs = tiny_model(tmp_path / "theirs", kind)
    in_process("import", "--from", tmp_path / "theirs", "--to", tmp_path / "ours")
    assert_agreement(nanochat.load(tmp_path / "ours").inspect(TEXT), theirs, 1e-4)


@pytest.mark.slow
def test_so_does_smollm2():
    transformers, model = pytest.importorskip("transformers"), nanochat.load(real(BASE).path, dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    assert_agreement(model.inspect(TEXT), theirs, 1e-2)


@torch.no_grad()
def test_our_maps_are_the_weights_with_which_the_model_mixes_its_values():
    model = random_model(3, BYTES.vocab_size, context=256, **TUNED_SHAPE)
    seen = nanochat.Model(Engine(model, BYTES)).inspect(4 * TEXT)
    mixed, outputs, tokens = [], [], torch.tensor(seen.tokens)
    for block in model.blocks:
        block.attend.register_forward_hook(lambda _, given, result: mixed.append((given[2][0], result[0])))
        block.register_forward_hook(lambda _, __, x: outputs.append(x))
    logits = model(tokens[None])[0]
    for layer, (values, result) in enumerate(mixed):
        torch.testing.assert_close((seen.attention[layer] @ values.transpose(0, 1)).transpose(0, 1).flatten(1), result)
        reach = model.config.window(layer) + 1
        assert reach < len(tokens) and (seen.attention[layer, :, -1] > 0).sum(dim=1).tolist() == [reach] * 3
    torch.testing.assert_close(seen.hidden_states[1:], torch.cat(outputs), atol=1e-4, rtol=0)
    torch.testing.assert_close(seen.losses, F.cross_entropy(logits[:-1], tokens[1:], reduction="none"))
    assert seen.tokens == BYTES.encode_document(4 * TEXT)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}])
def test_a_small_copy_shows_nearly_the_same_in_fp32_and_goes_on_writing(trained_workspace, options):
    exact, model = (nanochat.load(trained_workspace / "base/model", **each) for each in ({}, options))
    text, seen = model.generate("The", max_tokens=5), model.inspect("The value of a list")
    torch.testing.assert_close(vars(seen), vars(exact.inspect("The value of a list")), atol=0.3, rtol=0.1)
    assert model.generate("The", max_tokens=5) == text
    assert model.inspect([7], attention=False).attention is None and model.inspect([7]).losses.shape == (0,)


def test_nothing_is_left_for_the_collector_which_a_run_pauses():
    model = random_model(2, 120)
    with collector_paused():
        residual = weakref.ref(observe(model, torch.arange(9), torch.clone, torch.clone).residuals[0])
        assert residual() is None


def test_too_much_is_refused_before_it_is_read(trained_workspace, monkeypatch):
    model, d22 = nanochat.load(trained_workspace / "base/model"), recipe_plan("d22").model
    assert (most_tokens(d22, True), most_tokens(d22, False)) == (1053, 7943)  # as docs/api.md says
    for tokens, message in [("a b " * 5000, "at most 8,192 .*attention=False"), ([], "no token"), (7, "Token ids")]:
        with pytest.raises(nanochat.UserError, match=message):
            model.inspect(tokens)
    monkeypatch.setattr(model._engine, "tokenizer", None)
    for tokens in "a" * 10**7, range(10**9):
        with pytest.raises(nanochat.UserError, match=r"at most 32,768 tokens\. Give the text in pieces"):
            model.inspect(tokens, attention=False)
