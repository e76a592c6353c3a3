"""Real TRL and PEFT train an export of the default architecture."""

import pytest
import torch

from nanochat.checkpoint import save_model
from nanochat.tasks.task import exchange
from nanochat.tokenizer.chat import render
from tests.helpers import in_process
from tests.models import random_model

TRUST = {"trust_remote_code": True}
QUESTION, GOOD = exchange("Who may use the software?", "Any person.")
BAD = {"role": "assistant", "content": "Nobody at all may."}
TOKENS = torch.randint(400, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def ours(tokenizer):
    """Its logits reach the cap, so that a library which forgets the cap computes another loss."""
    model = random_model(3, tokenizer.vocab_size, context=160).requires_grad_(False)
    model.head.weight *= 20
    return model


@pytest.fixture(scope="module")
def folder(ours, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    save_model(folder / "model", ours.config, ours.state_dict(), tokenizer, {})
    in_process("export", "--model", folder / "model", "--to", folder / "hf")
    return folder / "hf"


@pytest.fixture
def theirs(transformers, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **TRUST)


@pytest.fixture
def train(transformers, folder, theirs, tmp_path):
    """Three steps of one of TRL's trainers. Returns it, and the figures of each step."""

    def train(method, row, options, **arguments):
        import datasets
        import trl

        small = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
        quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        config = getattr(trl, f"{method}Config")(str(tmp_path), **small | quiet | options, **TRUST)
        assert config.gradient_checkpointing
        rows = datasets.Dataset.from_list([row] * 4)
        trainer = getattr(trl, f"{method}Trainer")(str(folder), args=config, train_dataset=rows, **arguments)
        trainer.train()
        return trainer, trainer.state.log_history[:3]

    return train


def test_the_backbone_loads_alone(transformers, folder, ours):
    backbone = transformers.AutoModel.from_pretrained(folder, **TRUST)
    assert (backbone(TOKENS).last_hidden_state - ours.hidden(TOKENS)).abs().max() < 1e-4


def test_added_tokens_get_rows_in_every_table(transformers, theirs, ours, tmp_path):
    size = ours.config.vocab_size
    theirs.resize_token_embeddings(size + 3)
    theirs.save_pretrained(tmp_path)
    for model in (theirs, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **TRUST)):
        logits = model(torch.cat([TOKENS, torch.full((2, 1), size + 2)], dim=1)).logits
        assert logits.size(2) == size + 3 and logits.isfinite().all()
        assert (logits[:, :-1, :size] - ours(TOKENS)).abs().max() < 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_layers_again_for_the_same_gradients(theirs, reentrant):
    def gradients():
        theirs.train().zero_grad()
        theirs(TOKENS, labels=TOKENS, use_cache=True).loss.backward()
        return [weight.grad for weight in theirs.parameters()]

    plain, calls = gradients(), []
    theirs.gradient_checkpointing_enable({"use_reentrant": reentrant})
    theirs.model.layers[0].up_proj.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(), plain)
    assert len(calls) == 2


@pytest.mark.slow
def test_sft_starts_from_our_loss_and_lowers_it(train, ours, tokenizer):
    _, steps = train("SFT", {"messages": [QUESTION, GOOD]}, {"assistant_only_loss": True})
    ids, learned = map(torch.tensor, render(tokenizer, [QUESTION, GOOD]))
    truth = torch.nn.functional.cross_entropy(ours(ids[None, :-1])[0][learned[1:]], ids[1:][learned[1:]])
    assert steps[0]["loss"] == pytest.approx(float(truth), abs=1e-3) and steps[-1]["loss"] < steps[0]["loss"] - 1


@pytest.mark.slow
def test_dpo_comes_to_prefer_the_chosen_reply(train):
    _, steps = train("DPO", {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}, {})
    assert steps[0]["rewards/margins"] == pytest.approx(0, abs=1e-4) and steps[-1]["rewards/margins"] > 1


@pytest.mark.slow
def test_grpo_samples_and_moves_every_weight(train, theirs):
    def letters(completions, **_):
        return [float(len(reply[0]["content"])) for reply in completions]

    options = {"num_generations": 4, "max_completion_length": 6}
    trainer, steps = train("GRPO", {"prompt": [QUESTION]}, options, reward_funcs=letters)
    assert all(step["reward_std"] > 0 for step in steps)
    for after, before in zip(trainer.model.parameters(), theirs.parameters(), strict=True):
        assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.slow
def test_lora_adapters_train_in_bfloat16_and_merge(train):
    from peft import LoraConfig

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer, steps = train("SFT", {"messages": [QUESTION, GOOD]}, {"bf16": True}, peft_config=lora)
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.1
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    adapted = model(TOKENS).logits
    assert (model.merge_and_unload()(TOKENS).logits - adapted).abs().max() < 1e-3
