import re
import shutil
from collections import Counter
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nanochat.runtime.console import UserError
from nanochat.tasks.calculator import calculate
from nanochat.tasks.catalog import MMLU, open_task
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.chat import check_turns, parts_of, text_of
from tests.fake_hub import FakeHub
from tests.helpers import shared

SMOLTALK = "HuggingFaceTB/smol-smoltalk/data"


@cache
def generated(name):
    return list(open_task(name, None).conversations())


def exchanges(name):
    return [pair for turns in generated(name) for pair in zip(turns[::2], turns[1::2], strict=True)]


def calls(name):
    return [
        (question["content"], *(part["text"] for part in reply["content"]))
        for question, reply in exchanges(name)
        if parts_of(reply)[0]["type"] == "python"
    ]


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def turns(*roles):
    return [{"role": role, "content": f"from the {role}"} for role in roles]


@pytest.mark.parametrize(("name", "size"), [("identity", 1000), ("arithmetic", 20_000), ("spelling", 10_000)])
def test_generated_tasks_are_varied_well_formed_and_repeatable(name, size):
    conversations = generated(name)
    assert len(conversations) == size
    assert list(open_task(name, None).conversations()) == conversations
    for conversation in conversations:
        check_turns(conversation)
    assert {2, 4} <= {len(conversation) for conversation in conversations}
    assert len({re.sub(r"[\d.]+", "", question["content"]) for question, _ in exchanges(name)}) > 100


@pytest.mark.parametrize("name", ["arithmetic", "spelling"])
def test_a_reply_ends_in_what_the_calculator_gave(name):
    for _, expression, output, reply in calls(name)[:3000]:
        assert output == calculate(expression)
        assert reply.endswith(f" {output}")


def test_the_call_is_the_sum_that_was_asked():
    signs, seen = {"plus": "+", "minus": "-", "times": "*", "divided by": "/"}, Counter()
    for question, expression, output, _ in calls("arithmetic"):
        asked = re.findall(r"\d+(?:\.\d)?", question)
        if question.lower().startswith("subtract"):
            asked.reverse()
        assert asked == re.split(r"[-+*/]", expression)
        if plain := re.fullmatch(r"What is (\d+) (plus|minus|times|divided by) (\d+)\?", question):
            assert expression == plain[1] + signs[plain[2]] + plain[3]
            seen.update([plain[2], *set(output) & {"-", "."}])
    assert len(seen) == 6 and min(seen.values()) > 800


def test_spelling_and_counting_are_about_the_word_that_was_asked():
    for question, expression, _, _ in calls("spelling"):
        word, letter = re.fullmatch(r"'(\w+)'\.count\('(\w)'\)", expression).groups()
        assert {word, letter} <= set(re.findall(r"\w+", question))
    spelled = [pair for pair in exchanges("spelling") if re.fullmatch(r"(\w, )+\w", text_of(pair[1]))]
    assert len(spelled) > 3000
    assert all(reply["content"].replace(", ", "") in question["content"] for question, reply in spelled)


@pytest.mark.parametrize("name", ["arithmetic", "spelling"])
def test_the_test_split_is_unseen(name):
    trained, held_out = ({call[1] for call in calls(split)} for split in (name, f"{name}/test"))
    assert held_out and not trained & held_out


def test_the_model_apologizes_for_just_the_calls_that_the_calculator_refuses():
    found = calls("failed_sums")
    assert all((calculate(call) is None) == ("cannot" in after) for _, call, after, *_ in found)
    assert sum("cannot" in call[2] for call in found) == len(found) / 2


def test_a_sum_in_words_is_called_in_digits():
    found = {question: call for question, call, *_ in calls("worded_sums")}
    assert found["What is two plus two?"] == "2+2" and found["What is seven minus three?"] == "7-3"
    assert any(re.search(r"forty-two\b", question) and "42" in call for question, call in found.items())
    assert not {*found.values()} & {call[1] for call in calls("arithmetic/test")}


def test_identity_claims_no_figures():
    replies = " ".join(reply["content"] for _, reply in exchanges("identity"))
    assert all(claim in replies for claim in ("nanochat", "from scratch", "can be wrong", "calculator"))
    assert not re.search(r"\d", replies)


@pytest.mark.parametrize(("name", "size"), [("gsm8k", 7473), ("mmlu/validation", 1531), ("chat_mix", 15_286)])
def test_public_tasks_are_read_whole(name, size):
    conversations = list(open_task(name, shared("data/tasks")).conversations())
    assert len(conversations) == size
    assert all(conversation[-1]["role"] == "assistant" for conversation in conversations)


def test_gsm8k_marks_become_calls_and_nothing_else_changes():
    task = open_task("gsm8k/test", shared("data/tasks"))
    forms = {"text": "{}", "python": "<<{}=", "python_output": "{}>>"}
    for row, (_, reply) in zip(task.rows(), task.conversations(), strict=True):
        assert "".join(forms[part["type"]].format(part["text"]) for part in reply["content"]) == row["answer"]
        assert "<<" not in text_of(reply)


@pytest.mark.parametrize("option", ["Jupiter", "42", "it ends.", "spaced ", ""])
def test_the_answer_is_the_very_token_that_the_prompt_showed(option):
    question, reply = MMLU.solved({"question": "Which one?", "choices": ["Mars", option], "answer": 1})
    tokenizer = Tokenizer.train([question["content"]] * 9, 600)  # merges all that can be merged
    assert reply["content"] == "B"
    assert tokenizer.encode("B")[0] in tokenizer.encode(question["content"])


def test_odd_conversations_are_skipped_and_counted(tmp_path, capsys):
    good = [turns("system", "user", "assistant"), turns("user", "assistant", "user")]
    odd = [turns("assistant"), turns("user", "user"), turns("system", "user"), turns("user", "tool"), [], None]
    odd.append([*turns("user"), {"role": "assistant", "content": None}])
    write_table(tmp_path / SMOLTALK / "train-00000-of-00001.parquet", messages=odd + good)
    assert list(open_task("smoltalk", tmp_path).conversations()) == [good[0], good[1][:2]]
    assert "skipped 7 rows" in capsys.readouterr().err


def test_mmlu_trains_on_the_auxiliary_split(tmp_path):
    path = tmp_path / "cais/mmlu/all/auxiliary_train-00000-of-00001.parquet"
    write_table(path, question=["Q", "R"], choices=[list("wxyz")] * 2, answer=[2, -1])
    ((question, reply),) = open_task("mmlu", tmp_path).conversations()
    assert "- y (C)\n" in question["content"] and reply["content"] == "C"


def test_the_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    original = open_task("gsm8k", shared("data/tasks")).fingerprint
    shutil.copytree(shared("data/tasks/openai/gsm8k"), tmp_path / "a/openai/gsm8k")
    write_table(tmp_path / "b/openai/gsm8k/main/train-00000-of-00001.parquet", question=["Q"], answer=["A"])
    assert open_task("gsm8k", tmp_path / "a").fingerprint == original
    assert open_task("gsm8k", tmp_path / "b").fingerprint != original
    assert open_task("identity", None).fingerprint != open_task("spelling/test", None).fingerprint


def test_the_hub_gives_what_a_folder_gives(tmp_path, monkeypatch):
    for index in range(2):
        write_table(
            tmp_path / SMOLTALK / f"train-0000{index}-of-00002.parquet",
            messages=[turns("user", "assistant") * (index + 1)],
        )
    write_table(tmp_path / SMOLTALK / "test-00000-of-00001.parquet", messages=[turns("user")])
    with FakeHub(tmp_path / "hf") as hub:
        hub.use(monkeypatch)
        hub.add_folder("HuggingFaceTB/smol-smoltalk", (tmp_path / SMOLTALK).parent)
        task = open_task("smoltalk", None)
    assert len(hub.downloads) == len(list(task.conversations())) == 2
    assert task.fingerprint == open_task("smoltalk", tmp_path).fingerprint


@pytest.mark.parametrize(
    ("name", "message"), [("smalltalk", "smoltalk, mmlu"), ("gsm8k/dev", "train, test"), ("chat_mix", "--task-data")]
)
def test_bad_names_say_what_would_do(name, message):
    with pytest.raises(UserError, match=message):
        open_task(name, None)


def test_bad_files_are_refused_on_opening(tmp_path):
    first, second = (tmp_path / SMOLTALK / f"train-0000{index}-of-00002.parquet" for index in range(2))
    with pytest.raises(UserError, match="Nothing matches"):
        open_task("smoltalk", tmp_path)
    write_table(first, messages=[turns("user", "assistant")])
    with pytest.raises(UserError, match="1 shards of 2"):
        open_task("smoltalk", tmp_path)
    write_table(second, text=["no messages"])
    with pytest.raises(UserError, match="lacks the columns"):
        open_task("smoltalk", tmp_path)
    second.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"Cannot read .*{second.name}"):
        open_task("smoltalk", tmp_path)
