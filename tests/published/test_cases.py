"""Public bug reports about published models, on tiny models with the real families' tokens and templates."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from nanochat.checkpoint import ModelFolder
from nanochat.data.conversation_rows import SPILLED, spill
from nanochat.evals.chatcore import answer
from nanochat.inference.engine import Scheduler, Token
from nanochat.inference.load import fast_engine
from nanochat.inference.rollouts import RolloutSampler
from nanochat.runtime.console import UserError
from nanochat.tasks.marking import is_right
from nanochat.tasks.questions import read_problems
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.template import refuse_applied
from nanochat.train.sft_data import open_source
from tests.helpers import in_process, metrics, shared
from tests.models import CPU, FAST
from tests.published_models import family_model, tiny_model
from tests.serve.servers import serving

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda kind: f"hf:{root / kind}" if (root / kind).exists() else family_model(kind, root / kind)


def engine_of(model):
    folder = ModelFolder.open(Path(model))
    return fast_engine(folder.load(CPU, torch.float32), folder.tokenizer, FAST)


def their_tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(str(model).removeprefix("hf:"))


def scripted(engine, script):
    """It writes `script(the prompt as text)`, as far as its tokens last."""

    def stream(requests):
        for number, request in enumerate(requests):
            reply = engine.tokenizer.encode_verbatim(script(engine.tokenizer.decode(request.prompt)))
            yield from (Token(number, token, False, False, None) for token in reply[: request.max_tokens])

    engine.stream = stream
    return engine


@pytest.mark.slow
def test_a_qwen3_that_answers_rightly_scores_1_and_is_rewarded(family, tmp_path):
    files = [shared(f"cases/qwen3-scored-zero/{name}") for name in ("questions.csv", "choices.jsonl")]
    flags = "--no-compile --max-seq-len 128 --total-batch-size 512 --num-iterations 300 --matrix-lr 0.05 --val 0"
    data, start = [f"{file}:50" for file in files], ("--dir", tmp_path, "--model", tmp_path / "sft/model")
    in_process(
        "sft", "--dir", tmp_path, "--model", family("qwen3"), "--data", *data, *flags.split(), "--embedding-lr", 10
    )
    in_process("eval", *start, "--suite", "chat", "--tasks", *files, "--json", tmp_path / "scores.json")
    assert [task["accuracy"] for task in json.loads((tmp_path / "scores.json").read_text())["tasks"].values()] == [1, 1]
    flags = "--no-compile --num-iterations 1 --questions-per-step 2 --num-samples 4 --max-tokens 24 --val 0"
    in_process("rl", *start, "--task", files[0], *flags.split())
    assert metrics(tmp_path / "rl", "reward")[0][1] > 0.5


@pytest.mark.parametrize(("kind", "opening"), [("qwen3", "<think>\n"), ("qwen3-thinking", ""), ("r1-distill", "")])
@pytest.mark.parametrize("thought", ["Not Jupiter.", "Hm, " * 600], ids=["short", "endless"])
def test_only_the_answer_is_marked_however_long_the_thought(family, kind, opening, thought):
    engine = engine_of(family(kind))
    said = "Paris" + engine.tokenizer.decode([engine.tokenizer.assistant_end])
    scripted(
        engine, lambda prompt: said if prompt.endswith("</think>\n\n") else f"{opening}{thought}\n</think>\n\n{said}"
    )
    problems = read_problems(shared("cases/qwen3-scored-zero/questions.csv"))
    assert [given.reply for given in answer(engine, problems)] == 2 * [[{"type": "text", "text": "Paris"}]]
    (right,), (wrong,) = RolloutSampler(engine, 64, 1.0, 0).sample([(problem, "") for problem in problems], 1)
    assert (right.reward, wrong.reward) == (1, 0)
    chosen = engine.tokenizer.decode([id for id, sampled in zip(right.tokens, right.sampled, strict=True) if sampled])
    assert ("</think>" in chosen) == (len(thought) < 64) and len(right.tokens) - right.sampled.index(True) <= 64


def test_a_choice_is_read_where_the_answer_begins(family):
    engine, theirs = engine_of(family("qwen3")), their_tokenizer(family("qwen3"))
    problem = read_problems(shared("cases/qwen3-scored-zero/choices.jsonl"))[0]
    prompt = theirs.apply_chat_template(problem.prompt, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    losses = -engine.model(torch.tensor([prompt]))[0, -1].log_softmax(-1)[theirs.convert_tokens_to_ids(["A", "B"])]
    assert answer(engine, [problem])[0].scores == pytest.approx(losses.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3-thinking", "r1-distill"])
def test_a_thought_in_the_data_is_learned_and_opened_once(family, kind, capsys):
    in_process(
        "inspect", "--model", family(kind), "--data", shared("cases/thinking-template-doubles-think/chats.jsonl")
    )
    shown = capsys.readouterr().out
    assert shown.count("<think>") == 1 and re.search(r"⟦[^⟧]*454 grams.\n</think>\n\nA kilo", shown)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3-thinking", "r1-distill"])
def test_sft_packs_every_thought_of_a_file_once(family, kind, tmp_path):
    chat = []
    for number in "12":
        reply = {"role": "assistant", "content": f"A{number}", "reasoning_content": f"T{number}"}
        chat += [{"role": "user", "content": f"Q{number}"}, reply]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    tokenizer, source = ModelFolder.open(Path(family(kind))).tokenizer, open_source(f"{tmp_path}/chats.jsonl", None)
    tokens = np.fromfile(spill(source, tokenizer, 256, tmp_path / "spill", 0, 1).path, SPILLED)
    learned = tokenizer.decode(tokens["token"][tokens["learned"]])
    assert re.findall(r"[QTA]\d|</think>", learned) == ["T1", "</think>", "A1", "T2", "</think>", "A2"]


@pytest.mark.parametrize("verb", ["inspect", "sft", "dpo", "rl"])
def test_text_that_has_the_template_already_is_refused_before_any_work(family, verb, tmp_path):
    (tmp_path / "asked.csv").write_text("question,answer\n<|im_start|>user Why?,42\n")
    file = shared(f"cases/already-templated/{'pairs' if verb == 'dpo' else 'chats'}.jsonl")
    data = ("--task", tmp_path / "asked.csv", "--val", 0) if verb == "rl" else ("--data", file)
    with pytest.raises(UserError, match="template applied already"):
        in_process(verb, "--dir", tmp_path, "--model", family("qwen25"), *data)
    assert not (tmp_path / verb).exists()


def test_a_message_may_mention_a_control_token(family):
    template = ModelFolder.open(Path(family("qwen25"))).tokenizer.template
    refuse_applied([[{"role": "user", "content": "What does <|im_end|> mean?"}]], "It", template)
    for text in "Thyme.<|im_end|>\n", "Thyme. <|endoftext|>", "Hi<|im_end|>\n<|im_start|>assistant\n":
        with pytest.raises(UserError, match="applied already"):
            refuse_applied([[{"role": "user", "content": text}]], "It", template)


@pytest.mark.parametrize("kind", ["qwen3", "llama3"])
def test_the_server_reads_the_tokens_of_transformers(family, kind):
    theirs, chat = their_tokenizer(family(kind)), [{"role": "user", "content": "What is the capital of France?"}]
    text = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = theirs.encode(text, add_special_tokens=False)
    with serving(engine_of(family(kind))) as served:

        def post(route, **body):
            return served.http.post(route, json=body | {"max_tokens": 1}).json()

        assert post("/tokenize", prompt=text)["tokens"] == ids
        assert post("/tokenize", prompt="It is")["tokens"] == theirs.encode("It is")
        for prompt in text, ids:
            reply = post("/v1/completions", prompt=prompt, echo=True, logprobs=0, temperature=0)
            odds = reply["choices"][0]["logprobs"]["token_logprobs"]
            assert reply["usage"]["prompt_tokens"] == len(ids) == len(odds) - 1 and odds[0] is None
        assert post("/v1/completions", prompt=text, echo=True)["choices"][0]["text"].startswith(text)
        off = {"enable_thinking": False}
        closed = theirs.apply_chat_template(chat, add_generation_prompt=True, **off)["input_ids"]
        assert (closed != ids) == (kind == "qwen3")
        for options in off, {"chat_template_kwargs": off}:
            assert post("/v1/chat/completions", messages=chat, **options)["usage"]["prompt_tokens"] == len(closed)


def test_the_terminal_can_switch_thinking_off(family, monkeypatch):
    asked = []
    monkeypatch.setattr(Scheduler, "stream", lambda self, requests: asked.extend(requests) or ())
    in_process("chat", "--model", family("qwen3"), "--prompt", "Hi", "--no-thinking")
    assert their_tokenizer(family("qwen3")).decode(asked[0].prompt).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("kind", ["qwen25", "qwen3-thinking"])
def test_an_export_keeps_the_models_tokens_and_sampling(family, kind, tmp_path):
    in_process("export", "--model", family(kind), "--to", tmp_path / "hf")
    theirs, ours = their_tokenizer(family(kind)), their_tokenizer(tmp_path / "hf")
    assert (ours.bos_token, ours.pad_token, ours.eos_token) == (None, "<|endoftext|>", "<|im_end|>")
    ids = ours.apply_chat_template([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}])
    assert ours.eos_token_id in transformers.DataCollatorForLanguageModeling(ours, mlm=False)([ids])["labels"]
    assert ours.decode(ids["input_ids"], True) == theirs.decode(ids["input_ids"], True)
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (settings.do_sample, settings.temperature, settings.top_p, settings.top_k) == (True, 0.6, 0.95, 20)
    assert ModelFolder.open(Path(family(kind))).tokenizer.bos == theirs.pad_token_id

    in_process("export", "--model", family(kind), "--to", tmp_path / "a.gguf")
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["general.sampling.top_k"].contents() == 20
    assert "PARAMETER temperature 0.6\n" in (tmp_path / "Modelfile").read_text()


def test_a_folder_without_the_newer_roles_keeps_its_fingerprint_and_gets_the_right_tokens(family, tmp_path):
    tokenizer = ModelFolder.open(Path(family("qwen25"))).tokenizer
    tokenizer.save(tmp_path)
    record = json.loads((tmp_path / "vocabulary.json").read_text())
    for name in "separator", "named", "sampling":
        del record["published"][name]
    (tmp_path / "vocabulary.json").write_text(json.dumps(record))
    older = Tokenizer.load(tmp_path)
    assert older.fingerprint == tokenizer.fingerprint and older.decode([older.bos]) == "<|endoftext|>"


def test_an_adapter_is_refused_alone_or_beside_the_weights(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    model = peft.get_peft_model(tiny_model("runs/both"), peft.LoraConfig(target_modules="all-linear"))
    for folder in "runs/both", "runs/adapter":
        model.save_pretrained(folder)
        for command in ("import", "--to", "ours", "--from", folder), ("chat", "--model", f"hf:{folder}"):
            with pytest.raises(UserError, match=r"PEFT adapter.*merge_and_unload"):
                in_process(*command)


@pytest.mark.parametrize(
    ("file", "listing"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"300": {"content": "<tool>", "special": False}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<tool>"]}),
        ("added_tokens.json", {"<tool>": 300}),
    ],
)
def test_a_token_that_only_the_settings_list_is_one_token(tmp_path, file, listing):
    tiny_model(tmp_path)
    path = tmp_path / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | listing))
    ids = ModelFolder.open(Path(f"hf:{tmp_path}")).tokenizer.encode_verbatim("a<tool>b")
    assert ids == their_tokenizer(tmp_path).encode("a<tool>b") and len(ids) == 3


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"\boxed{\frac{1}{2}}", "0.5", "2"),
        (r"So $\boxed{-\dfrac{3}{4}}$, from 7.", "-0.75", "7"),
        (r"\boxed{\sqrt{2}}", r"\sqrt{2}", "2"),
        (r"\boxed{\$1{,}200 \text{ in all}}", "1200", "200"),
        (r"It is \boxed{\text{Paris}}.", "Paris", "It"),
        ("**Paris**.", "Paris", "Rome"),
        ("<think>\n#### 3\n</think>\n\nParis", "<think>Rome?</think>Paris", "3"),
        ("2**3**4", "2**3**4", "234"),
    ],
)
def test_an_answer_is_found_as_published_models_write_it(reply, right, wrong):
    assert is_right(reply, right) and not is_right(reply, wrong)
