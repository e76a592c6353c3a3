"""The built-in tasks by name, and how the rows of each public data set become conversations and problems.

A data set is parquet files, on the Hugging Face Hub or in a folder laid out like it, which `task_data` names.
"""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple, TypeVar

from nanochat.ingest.messages import ask
from nanochat.runtime.console import UserError, first_line, require, say
from nanochat.runtime.files import file_sha256, fingerprint
from nanochat.tasks import generated
from nanochat.tasks.execution import run_program
from nanochat.tasks.identity import identity
from nanochat.tasks.task import Problem, Task, exact_problem, exchange, said, tool_call
from nanochat.tokenizer.chat import Conversation, Part, check_turns, parts_of

Row = dict[str, Any]
Item = TypeVar("Item")
MARKED_SUM = re.compile(r"<<([^<>]*)=([^<>=]*)>>")
FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)  # or cut short


@dataclass(frozen=True)
class TableTask:
    name: str
    files: list[Path]
    columns: tuple[str, ...]
    convert: Callable[[Row], Conversation]  # raises ValueError for a row that makes no conversation

    def __post_init__(self) -> None:
        """A bad file should end the run now, not when its turn comes."""
        for path in self.files:
            with _open_parquet(path) as file:
                absent = [column for column in self.columns if column not in file.schema_arrow.names]
            require(not absent, f"{path} lacks the columns {absent} of {self.name}. Check --task-data.")

    def rows(self) -> Iterator[Row]:
        for path in self.files:
            with _open_parquet(path) as file:
                for batch in file.iter_batches(batch_size=1024, columns=list(self.columns)):
                    yield from batch.to_pylist()

    def conversations(self) -> Iterator[Conversation]:
        return self.each(self.convert)

    def each(self, convert: Callable[[Row], Item]) -> Iterator[Item]:
        """Public data holds odd rows, and one of those is no reason to end a paid run."""
        skipped, reason = 0, ""
        for row in self.rows():
            try:
                if None in row.values():
                    raise ValueError("a field is empty")
                item = convert(row)
            except ValueError as error:
                skipped, reason = skipped + 1, reason or str(error)
                continue
            yield item
        if skipped:
            say(f"{self.name}: skipped {skipped:,} rows; the first because {reason}.")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([file_sha256(path) for path in self.files])


def locate(repo: str, prefix: str, task_data: Path | None) -> list[Path]:
    """The shards `PREFIX-00000-of-00004.parquet` and so on of a data set, downloaded if need be."""
    pattern = f"{prefix}-*.parquet"
    if task_data is None:
        from nanochat.runtime.download import dataset_files

        return dataset_files(repo, pattern)
    files = sorted((task_data / repo).glob(pattern))
    require(files, f"Nothing matches {task_data / repo / pattern}. Put it there, or check --task-data.")
    numbered = re.search(r"-of-(\d+)\.parquet$", files[0].name)
    expected = int(numbered[1]) if numbered else len(files)
    require(
        len(files) == expected,
        f"{task_data / repo / pattern} matches {len(files)} shards of {expected}. Copy the whole set there.",
    )
    return files


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Delete it and fetch it again.") from None


def smoltalk_conversation(row: Row) -> Conversation:
    """SmolTalk: 460,000 everyday conversations, the bulk of what teaches a model to chat."""
    if not all(isinstance(turn, dict) and isinstance(turn.get("content"), str) for turn in row["messages"]):
        raise ValueError("a message has no text")
    turns: Conversation = [{"role": turn.get("role"), "content": turn["content"]} for turn in row["messages"]]
    check_turns(turns)
    if turns[-1]["role"] == "user":  # an unanswered question teaches nothing
        turns.pop()
    if not turns or turns[-1]["role"] != "assistant":
        raise ValueError("the assistant never speaks")
    return turns


def choice_problem(question: str, options: Sequence[str], right: int) -> Problem:
    if not 0 <= right < len(options) <= len(LETTERS):
        raise ValueError(f"its answer is number {right} of {len(options)} options")
    return exact_problem(ask(question, options), LETTERS[right], LETTERS[: len(options)])


def mmlu_problem(row: Row) -> Problem:
    """MMLU: exam questions with four options. Training on them teaches the format more than the facts."""
    return choice_problem(row["question"], row["choices"], row["answer"])


def arc_problem(row: Row) -> Problem:
    """ARC: school science questions. Some number their options. We letter them all, as the model was taught."""
    match row["choices"]:
        case {"text": list(options), "label": list(labels)} if row["answerKey"] in labels:
            return choice_problem(row["question"], options, labels.index(row["answerKey"]))
    raise ValueError("its answer is none of its options")


def gsm8k_problem(row: Row) -> Problem:
    """GSM8K: school word problems. Their worked answers mark each sum, and each mark becomes a calculator call.

    There are 7*8=<<7*8=56>>56 slices.   →   There are 7*8= [call 7*8] [output 56] 56 slices.
    """
    solution = parts_of(gsm8k_conversation(row)[-1])
    if (answer := final_answer(solution)) is None:
        raise ValueError("no number follows ####")
    return Problem(row["question"], lambda reply: float(final_answer(reply) == answer), solution)


def gsm8k_conversation(row: Row) -> Conversation:
    opening, *rest = MARKED_SUM.split(row["answer"])
    parts: list[Part] = [{"type": "text", "text": opening}]
    for expression, result, text in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        parts += [*tool_call(expression, result), {"type": "text", "text": text}]
    return exchange(row["question"], parts)


def final_answer(reply: list[Part]) -> str | None:
    """The number after the first ####, without its commas.

    It is compared as text, so 18.0 is not 18. That is the rule of GSM8K's authors and of karpathy/nanochat, and a
    kinder one, such as that of `marking.py`, would give scores that do not compare with theirs.
    """
    match = FINAL_ANSWER.search(said(reply))
    return match[1].replace(",", "") if match else None


def humaneval_problem(row: Row) -> Problem:
    """HumanEval: write a Python function from its signature and docstring. It is right if the hidden tests pass."""

    def reward(reply: list[Part]) -> float:
        # The prompt goes first, with its imports and helpers. A bare body continues it; a whole function replaces it.
        name = row["entry_point"]
        program = f"{row['prompt']}\n{code_of(said(reply), name)}\n{row['test']}\ncheck({name})\n"
        return float(run_program(program).passed)

    return Problem(row["prompt"], reward, f"```python\n{row['prompt']}{row['canonical_solution']}\n```")


def code_of(text: str, function: str) -> str:
    """The first fenced block that defines the function, or else the first block, or else all of the text."""
    blocks = FENCED.findall(text) or [text]
    defining = [block for block in blocks if re.search(rf"\bdef {re.escape(function)}\(", block)]
    return textwrap.dedent(defining[0]) if defining else blocks[0]


@dataclass(frozen=True)
class DataSet:
    name: str
    repo: str
    subset: str
    columns: tuple[str, ...]
    problem: Callable[[Row], Problem] | None = None
    convert: Callable[[Row], Conversation] | None = None  # by default the problem's question, and its solution

    def load(self, split: str, task_data: Path | None) -> TableTask:
        files = locate(self.repo, f"{self.subset}/{split}", task_data)
        return TableTask(self.name, files, self.columns, self.convert or self.solved)

    def problems(self, split: str, task_data: Path | None) -> list[Problem]:
        assert self.problem
        return list(self.load(split, task_data).each(self.problem))

    def solved(self, row: Row) -> Conversation:
        assert self.problem
        asked = self.problem(row)
        return exchange(asked.question, asked.solution)


SMOLTALK = DataSet("smoltalk", "HuggingFaceTB/smol-smoltalk", "data", ("messages",), convert=smoltalk_conversation)
MMLU = DataSet("mmlu", "cais/mmlu", "all", ("question", "choices", "answer"), mmlu_problem)
ARC_EASY = DataSet("ARC-Easy", "allenai/ai2_arc", "ARC-Easy", ("question", "choices", "answerKey"), arc_problem)
ARC_CHALLENGE = replace(ARC_EASY, name="ARC-Challenge", subset="ARC-Challenge")
GSM8K = DataSet("gsm8k", "openai/gsm8k", "main", ("question", "answer"), gsm8k_problem, gsm8k_conversation)
HUMANEVAL_COLUMNS = "prompt", "canonical_solution", "test", "entry_point"
HUMANEVAL = DataSet("humaneval", "openai/openai_humaneval", "openai_humaneval", HUMANEVAL_COLUMNS, humaneval_problem)


def chat_mix(split: str, task_data: Path | None) -> TableTask:
    """Any conversations in SmolTalk's schema."""
    require(task_data, "chat_mix is not on the Hub. Pass --task-data, a folder that holds chat_mix/data/.")
    return replace(SMOLTALK, name="chat_mix", repo="chat_mix").load(split, task_data)


class BuiltInTask(NamedTuple):
    """Both functions take a split and `task_data`."""

    splits: tuple[str, ...]  # the training one first
    load: Callable[[str, Path | None], Task] | None = None  # conversations to imitate, for `sft`
    problems: Callable[[str, Path | None], list[Problem]] | None = None  # to be marked, for `eval` and `rl`


CATALOG = {
    "smoltalk": BuiltInTask(("train", "test"), SMOLTALK.load),
    "mmlu": BuiltInTask(("auxiliary_train", "validation", "dev", "test"), MMLU.load, MMLU.problems),
    "arc_easy": BuiltInTask(("train", "validation", "test"), ARC_EASY.load, ARC_EASY.problems),
    "arc_challenge": BuiltInTask(("train", "validation", "test"), ARC_CHALLENGE.load, ARC_CHALLENGE.problems),
    "gsm8k": BuiltInTask(("train", "test"), GSM8K.load, GSM8K.problems),
    "humaneval": BuiltInTask(("test",), problems=HUMANEVAL.problems),  # all of its 164 problems are for testing
    "chat_mix": BuiltInTask(("train", "test"), chat_mix),
    "identity": BuiltInTask(("train",), identity),
    "arithmetic": BuiltInTask(("train", "test"), generated.arithmetic, generated.arithmetic_problems),
    "failed_sums": BuiltInTask(("train",), generated.failed_sums),
    "worded_sums": BuiltInTask(("train",), generated.worded_sums),
    "spelling": BuiltInTask(("train", "test"), generated.spelling, generated.spelling_problems),
    "stories": BuiltInTask(("train", "test"), problems=generated.story_problems),
    "primer": BuiltInTask(("train",), generated.primer),
}
TASKS = tuple(name for name, task in CATALOG.items() if task.load)
SCORABLE = tuple(name for name, task in CATALOG.items() if task.problems)


def open_task(name: str, task_data: Path | None) -> Task:
    """Find or download the files of `TASK` or `TASK/SPLIT`."""
    task, _, split = name.partition("/")
    if task not in CATALOG or not (load := CATALOG[task].load):
        raise UserError(f"There is no task {task!r} with conversations. Choose from {', '.join(TASKS)}.")
    return load(_split(task, split), task_data)


def open_problems(name: str, split: str, task_data: Path | None) -> list[Problem]:
    """In the same order every time. An empty `split` is the training one."""
    if name not in CATALOG or not (make := CATALOG[name].problems):
        choices = ", ".join(SCORABLE)
        raise UserError(f"There is no task {name!r} that can be scored. Give a file, or choose from {choices}.")
    split = _split(name, split)
    problems = make(split, task_data)
    require(problems, f"The {split} split of {name} holds no problem. Check --task-data.")
    return problems


def _split(task: str, split: str) -> str:
    splits = CATALOG[task].splits
    require(split in ("", *splits), f"{task} has no split {split!r}. Choose from {', '.join(splits)}.")
    return split or splits[0]
