"""The verbs that prepare for training and that use its model, in the order of the pipeline. Each hands its settings to
the library, and prints what comes back."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanochat.run.finetune_settings import SourceSettings
from nanochat.runtime.console import (
    counted,
    is_main_process,
    print_stream,
    print_table,
    printable,
    require,
    require_positive,
    say,
    size,
)
from nanochat.runtime.hardware import STALL_SECONDS, DeviceSettings
from nanochat.runtime.workspace import RemoteSettings, WorkspaceSettings

if TYPE_CHECKING:
    from nanochat.data.pack import PackSettings
    from nanochat.data.train_tokenizer import TokenizerSettings
    from nanochat.inference.dialogue import Dialogue
    from nanochat.inference.engine import Engine, Request
    from nanochat.ingest.gather import DataSettings
    from nanochat.model_flags import (
        ChatSettings,
        EvalSettings,
        ExportSettings,
        GenerateSettings,
        ImportSettings,
        SamplingSettings,
        ServeSettings,
    )
    from nanochat.tokenizer.chat import Conversation

SUITE_NAMES = {"core": "CORE", "chat": "ChatCORE"}


def run_data(settings: DataSettings) -> None:
    from nanochat.ingest.gather import REMEDY, make_corpus
    from nanochat.ingest.records import count_rows

    stage = make_corpus(settings)
    names = stage.result(REMEDY)["plan"]["shards"]
    for split in ("train", "val"):
        shards = [stage.folder / name for name in names if name.startswith(split)]
        documents, stored = sum(map(count_rows, shards)), sum(shard.stat().st_size for shard in shards)
        kept = f"{counted(documents, 'document')} in {counted(len(shards), 'shard')}"
        print(f"{stage.folder / split}: kept {kept}, {size(stored)} compressed")


def run_tokenizer(settings: TokenizerSettings) -> None:
    from nanochat.data.train_tokenizer import train_tokenizer

    if measured := train_tokenizer(settings):
        rows = [(name, f"{each.vocab_size:,}", f"{each.bytes_per_token:.2f}") for name, each in measured.items()]
        print_table(("tokenizer", "vocabulary", "bytes a token"), rows)


def run_pack(settings: PackSettings) -> None:
    from nanochat.data.pack import pack

    if settings.tokenizer:
        from nanochat.checkpoint import locate  # here, since it loads torch

        settings = replace(settings, tokenizer=locate(settings.tokenizer))
    if packed := pack(settings):
        rows, tokens, kept = packed["rows"], packed["tokens"], packed["kept_tokens"]
        print(
            f"{rows['train']:,} training and {rows['val']:,} validation rows of {settings.max_seq_len} tokens. "
            f"They hold {kept:,} of the text's {tokens:,} tokens ({kept / tokens:.0%})."
        )


@dataclass(frozen=True, kw_only=True)
class InspectSettings(WorkspaceSettings, SourceSettings):
    data: tuple[str, ...] = ()
    """Show these conversations for `sft`, or pairs for `dpo`, in place of the corpus. Needs --model."""
    model: Path | None = None
    """A model folder, whose tokenizer and context to use."""
    samples: int = 3
    """How many documents, rows or conversations to show of each."""


def run_inspect(settings: InspectSettings) -> None:
    from nanochat.report.preview import describe_data, describe_workspace

    require_positive(settings, "samples", or_zero=True)
    if settings.data:
        require(settings.model, "--data needs --model, whose tokenizer turns conversations into tokens.")
        assert settings.model is not None
        lines = describe_data(settings, settings.model, settings.samples)
    else:
        lines = describe_workspace(settings.dir, settings.model, settings.samples)
    for line in lines:
        print_stream([printable(line)])


@dataclass(frozen=True, kw_only=True)
class FetchSettings(RemoteSettings, SourceSettings, DeviceSettings):
    bundle: Path | None = None
    """Check this folder of CORE's data, and do not download it."""


def run_fetch(settings: FetchSettings) -> None:
    from nanochat.evals.bundle import open_bundle
    from nanochat.evals.chatcore import open_chat_tasks
    from nanochat.kernels.choose import choose_kernels
    from nanochat.kernels.gpu_attention import FLASH_ATTENTION_3
    from nanochat.runtime.world import open_machine
    from nanochat.train.sft_data import open_sources

    bundle = open_bundle(settings.dir, settings.bundle)
    sources = open_sources(settings)
    chat_tasks = open_chat_tasks((), settings.task_data)
    with open_machine(settings, STALL_SECONDS) as (world, dtype):
        choose_kernels(world, dtype, head_dim=128)  # trying FlashAttention 3 downloads it
    conversations = ", ".join(source.name for source in sources)
    fetched = f"CORE's {len(bundle.tasks)} tasks, ChatCORE's {len(chat_tasks)}, and {conversations}"
    if FLASH_ATTENTION_3 in world.left_out:  # that costs less than stopping a rented node's script would
        print(f"Incomplete: {FLASH_ATTENTION_3} is missing. Run this again to retry. Fetched: {fetched}.")
    else:
        print(f"Ready: {fetched}.")


def run_eval(settings: EvalSettings) -> None:
    from nanochat.evals.evaluate import evaluate

    report = evaluate(settings)
    if settings.suite == "bpb":
        title = f"validation (capped at {settings.eval_tokens:,} tokens)" if report["capped"] else "validation"
        sources = [(f"source {n}", bpb) for n, bpb in enumerate(report.get("val_bpb_by_source", ()), start=1) if bpb]
        print_table(
            ("text", "bits per byte"), [(name, f"{bpb:.4f}") for name, bpb in [(title, report["val_bpb"]), *sources]]
        )
    elif is_main_process() and settings.suite == "answers":
        print_answers(report)
    elif is_main_process():
        print_tasks(SUITE_NAMES[settings.suite], report)


def print_answers(report: dict[str, Any]) -> None:
    tasks = report["tasks"]
    rows = [[label, f"{t['examples']:,}", f"{t['bpb']:.4f}", f"{t['stderr']:.4f}"] for label, t in tasks.items()]
    print_table(("task", "examples", "bits per byte", "stderr"), rows)
    title = f"Right answers ({len(tasks)} tasks, at most {report['max_per_task']:,} examples each)"
    print(f"{title}: {report['answers_bpb']:.4f} bits per byte, standard error {report['answers_bpb_stderr']:.4f}")


def print_tasks(suite: str, report: dict[str, Any]) -> None:
    from nanochat.evals.core import TaskResult, is_capped

    tasks, members = report["tasks"], report["suite_tasks"]
    rows = [{"task": label, **cells(task)} for label, task in tasks.items()]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    for label, task in tasks.items():
        if fields := task.get("fields"):
            print_table((f"field of {label}", "accuracy"), [(printable(key), f"{fields[key]:.4f}") for key in fields])
    if scored := [TaskResult(**task) for label, task in tasks.items() if label in members]:
        limits = [f"capped at {report['max_per_task']:,} a task"] if is_capped(scored) else []
        if len(scored) < len(members):
            limits.append(f"{len(scored)} of {len(members)} tasks")
        title, key = f"{suite} ({', '.join(limits)})" if limits else suite, suite.lower()
        print(f"{title}: {report[key]:.4f}, standard error {report[f'{key}_stderr']:.4f}")
        if limits:
            say(f"This was part of {suite}: do not compare it with published scores.")
    if others := [label for label in tasks if members and label not in members]:
        say(f"Not part of {suite}: {', '.join(others)}.")


def cells(task: dict[str, Any]) -> dict[str, str]:
    last = ("reward", "reward_stderr") if "reward" in task else ("stderr", "centered")
    known = f" ({task['trained_on']:,} trained on)" if "trained_on" in task else ""
    return {
        "examples": f"{task['examples']:,}{known}",
        "accuracy": f"{task['accuracy']:.4f}",
        "95% interval": "{:.3f}-{:.3f}".format(*task["interval"]),
        **{key: f"{task[key]:.4f}" for key in last},
    }


def run_generate(settings: GenerateSettings) -> None:
    from nanochat.inference.dialogue import readable, tokens_of
    from nanochat.tokenizer.chat import text_of

    with open_sampling(settings) as (engine, request, chats):
        if chats:
            texts = [text_of(chat[-1]) for chat in chats]
            print_batch(engine, request, texts, list(map(engine.tokenizer.encode_document, texts)))
        else:
            request = replace(request, prompt=engine.tokenizer.encode_document(settings.prompt))
            print_stream(readable(engine.tokenizer, tokens_of(engine, request)))


def run_chat(settings: ChatSettings) -> None:
    from nanochat.inference.dialogue import Dialogue, chat_prompt
    from nanochat.tokenizer.chat import text_of

    options = {"enable_thinking": False} if settings.no_thinking else {}
    with open_sampling(settings, settings.system) as (engine, request, chats):
        sampling = settings.max_tokens, settings.temperature, settings.top_k, settings.seed
        dialogue = Dialogue(engine, *sampling, options=options, system=settings.system, constraint=request.constraint)
        if chats:
            prompts = [chat_prompt(engine.tokenizer, chat, None, options, bool(settings.schema))[0] for chat in chats]
            print_batch(engine, request, [text_of(chat[-1]) for chat in chats], prompts)
        elif settings.prompt is None:
            converse(dialogue)
        else:
            print_stream(dialogue.ask(settings.prompt))


@contextmanager
def open_sampling(settings: SamplingSettings, system: str = "") -> Iterator[tuple[Engine, Request, list[Conversation]]]:
    """The engine, a request that lacks only its prompt, and those of --prompts. Files are read before the model is."""
    from nanochat.inference.engine import Request
    from nanochat.inference.load import open_engine
    from nanochat.schema import compile_schema, read_schema
    from nanochat.tasks.questions import read_prompts

    settings.check()
    schema = None if settings.schema is None else read_schema(settings.schema)
    chats = read_prompts(settings.prompts, system, settings.encoding, settings.skip_bad) if settings.prompts else []
    with open_engine(settings) as engine:
        request = Request([], settings.max_tokens, settings.temperature, settings.top_k, settings.seed)
        constraint = None if settings.schema is None else compile_schema(schema, engine.tokenizer)
        yield engine, replace(request, constraint=constraint), chats


def print_batch(engine: Engine, request: Request, texts: list[str], prompts: list[list[int]]) -> None:
    """In the file's order, each as soon as those before it have ended."""
    from nanochat.inference.dialogue import CutShort, readable
    from nanochat.model_flags import MOST_TOKENS

    require(max(map(len, prompts)) <= MOST_TOKENS, f"One of --prompts has over {MOST_TOKENS:,} tokens. Shorten it.")
    requests = [replace(request, prompt=prompt, seed=request.seed + index) for index, prompt in enumerate(prompts)]
    replies: list[list[int]] = [[] for _ in prompts]
    reasons, printed = dict[int, str](), 0
    for token in engine.stream(requests):
        if token.id not in engine.tokenizer.endings:
            replies[token.request].append(token.id)
        if token.last:
            reasons[token.request] = "stop" if token.id in engine.tokenizer.endings else "length"
        while printed in reasons:
            reply = "".join(readable(engine.tokenizer, replies[printed]))
            print(json.dumps({"prompt": texts[printed], "reply": reply, "finish_reason": reasons[printed]}), flush=True)
            printed += 1
    if request.constraint and "length" in reasons.values():
        raise CutShort


def converse(dialogue: Dialogue) -> None:
    from nanochat.inference.dialogue import CutShort

    for message in filter(None, map(str.strip, typed_messages() if sys.stdin.isatty() else sys.stdin)):
        if message == "/exit":
            break
        if message == "/new":
            dialogue.turns.clear()
            say("A new chat.")
            continue
        try:
            print_stream(dialogue.ask(message))
        except KeyboardInterrupt:
            print()
        except CutShort as error:
            print()
            say(str(error))


def typed_messages() -> Iterator[str]:
    """With line editing, and earlier messages under the up arrow."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    say("Ctrl-C stops a reply, /new forgets the chat, and /exit or Ctrl-D leaves.")
    session = PromptSession[str](output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt("\nyou> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def run_serve(settings: ServeSettings) -> None:
    from nanochat.serve.server import serve

    serve(settings, lambda url: print(url, flush=True))


def run_import(settings: ImportSettings) -> None:
    from nanochat.export.importer import import_model

    import_model(settings)


def run_export(settings: ExportSettings) -> None:
    settings.check()
    if settings.is_gguf:
        from nanochat.export.gguf_file import export_gguf

        export_gguf(settings)
    else:
        from nanochat.export.transformers_folder import export_folder
        from nanochat.report.facts import model_history

        export_folder(settings, model_history(settings.model))
