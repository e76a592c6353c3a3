"""Scoring a model on a suite. Whatever could spoil the result is checked before the work starts."""

import json
import math
import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.data.pack import mend_rows
from nanochat.data.rows import PackedCorpus, validate_sources
from nanochat.evals.answers import evaluate_answers, overall, right_answers
from nanochat.evals.bpb import bits_per_byte
from nanochat.evals.bundle import open_bundle
from nanochat.evals.chatcore import (
    BASELINES,
    BATCH_PROBLEMS,
    ChatSample,
    can_chat,
    check_marking,
    evaluate_chat,
    open_chat_tasks,
)
from nanochat.evals.core import (
    CoreSample,
    TaskResult,
    evaluate_core,
    is_capped,
    suite_score,
    suite_stderr,
    with_rewards,
)
from nanochat.evals.fast_scoring import HfScorer, batch_tokens, choose_scorer
from nanochat.evals.scoring import Scorer
from nanochat.inference.load import fast_engine, load_for_inference
from nanochat.ingest.held_out import question_hash, trained_prompts
from nanochat.kernels.accelerate import accelerate
from nanochat.model_flags import ANSWERS_PER_TASK, EvalSettings
from nanochat.runtime.console import RunError, UserError, require, require_positive, say
from nanochat.runtime.files import fingerprint, read_record, require_writable, write_record, write_text
from nanochat.runtime.hardware import STALL_SECONDS
from nanochat.runtime.world import World, open_machine
from nanochat.tasks.questions import is_file_name, open_reward
from nanochat.tasks.task import said

HF = "hf:"
MISSES_SHOWN = 5
Report = dict[str, Any]
Sample = TypeVar("Sample")
FOLDER = ".finished_tasks"  # in the workspace, until the whole evaluation is finished
SUITES_OF_FLAG = {
    "tasks": ("core", "answers", "chat"),
    "max_per_task": ("core", "answers", "chat"),
    "samples": ("core", "chat"),
    "bundle": ("core", "answers"),
    **dict.fromkeys(("task_data", "reward", "encoding", "skip_bad"), ("chat",)),
}


def evaluate(settings: EvalSettings) -> Report:
    with open_machine(settings, STALL_SECONDS) as (world, dtype):
        world.on_main(lambda: check(settings))
        report, samples = SUITES[settings.suite](settings, world, dtype)
        about = {"model": settings.model, "suite": settings.suite, "dtype": str(dtype).removeprefix("torch.")}
        if settings.quantize:
            about["quantize"] = settings.quantize
        elif not settings.model.startswith(HF):  # by which `report` knows whose scores these are
            about["model_fingerprint"] = world.on_main(lambda: open_model(settings).fingerprint)
        world.on_main(lambda: save(settings, about | report, samples))
    return about | report


def check(settings: EvalSettings) -> None:
    require(settings.max_per_task is None or settings.max_per_task > 0, "--max-per-task must be at least 1.")
    require(settings.eval_tokens > 0, "--eval-tokens must be at least 1.")
    require_positive(settings, "reward_seconds")
    files = [name for name in settings.task_names if is_file_name(name)]
    require(settings.suite == "chat" or not files, "A file of questions is scored by --suite chat. Add that.")
    require(settings.tasks or not settings.reward, "--reward marks the replies to --tasks FILE. Add that.")
    require(settings.suite == "chat" or settings.samples == settings.samples_file, "--samples needs a file.")
    for name, suites in SUITES_OF_FLAG.items():
        flag = name.replace("_", "-")
        require(
            settings.suite in suites or not getattr(settings, name),
            f"--{flag} is for --suite {' or '.join(suites)}. Drop it.",
        )
    given = {"json": settings.json, "samples": settings.samples_file}
    outputs = {flag: path.resolve() for flag, path in given.items() if path}
    require(len(set(outputs.values())) == len(outputs), "--json and --samples must be different files.")
    for flag, path in outputs.items():
        is_input = any(path == Path(name).expanduser().resolve() for name in files)
        require(not is_input, f"--{flag} would write over the questions in {path}. Choose another file.")
        require_writable(path, f"--{flag}")


def open_model(settings: EvalSettings) -> ModelFolder:
    return ModelFolder.open(Path(settings.model), remember=True)  # hashing gigabytes once is enough


def own_folder(settings: EvalSettings, world: World) -> ModelFolder | None:
    """None for a model that the transformers library runs."""
    if settings.model.startswith(HF) and not settings.quantize:
        return None
    return world.on_each(lambda: open_model(settings))


def precision(settings: EvalSettings, dtype: torch.dtype) -> str:
    return f"{dtype} on {settings.quantize}" if settings.quantize else str(dtype)


def load_scorer(settings: EvalSettings, folder: ModelFolder | None, world: World, dtype: torch.dtype) -> Scorer:
    if folder is None:
        return world.on_each(lambda: HfScorer(settings.model.removeprefix(HF), world, dtype))
    return choose_scorer(*load_for_inference(folder, world, dtype, quantize=settings.quantize), folder.tokenizer, world)


def run_core(settings: EvalSettings, world: World, dtype: torch.dtype) -> tuple[Report, list[Report]]:
    folder = own_folder(settings, world)
    bundle = world.on_each(lambda: open_bundle(settings.dir, settings.bundle))
    world.on_each(lambda: bundle.select(settings.task_names))
    scorer = load_scorer(settings, folder, world, dtype)

    def score(label: str) -> tuple[TaskResult, list[CoreSample]]:
        result = evaluate_core(scorer, bundle, world, settings.max_per_task, [label])
        return result.tasks[label], result.samples

    tasks = {task.label: fingerprint(repr([task, task.examples()])) for task in bundle.select(settings.task_names)}
    conditions = folder and [folder.fingerprint, precision(settings, dtype), settings.max_per_task]
    results, samples = score_each(tasks, score, CoreSample, conditions, settings.dir, world)
    report = suite_report("CORE", [task.label for task in bundle.tasks], results, settings.max_per_task)
    return report, [vars(sample) for sample in samples]


def run_answers(settings: EvalSettings, world: World, dtype: torch.dtype) -> tuple[Report, list[Report]]:
    folder, cap = own_folder(settings, world), settings.max_per_task or ANSWERS_PER_TASK
    bundle = world.on_each(lambda: open_bundle(settings.dir, settings.bundle))
    answers = world.on_each(lambda: right_answers(bundle.select(settings.task_names), "reporting", cap))
    if left_out := [label for label in settings.task_names if label not in answers]:
        say(f"Left out, since their answers are labels or those of another task: {', '.join(left_out)}.")
    tasks = evaluate_answers(load_scorer(settings, folder, world, dtype), answers, world)
    whole = overall(tasks)
    require_finite(settings, whole.bpb)
    figures = {"answers_bpb": whole.bpb, "answers_bpb_stderr": whole.stderr, "max_per_task": cap}
    return figures | {"tasks": {label: asdict(task) for label, task in tasks.items()}}, []


def require_finite(settings: EvalSettings, bpb: float) -> None:
    if not math.isfinite(bpb):
        raise RunError(f"{settings.model} gives a loss of {bpb}: its training diverged. Use another --model.")


def run_chat(settings: EvalSettings, world: World, dtype: torch.dtype) -> tuple[Report, list[Report]]:
    folder = world.on_each(lambda: open_model(settings))
    with ExitStack() as stack:
        reward = world.on_each(lambda: stack.enter_context(open_reward(settings.reward, settings.reward_seconds)))
        reading = settings.task_data, reward, settings.encoding, settings.skip_bad
        tasks = world.on_each(lambda: open_chat_tasks(settings.task_names, *reading))
        if not reward:
            world.on_each(lambda: check_marking({label: tasks[label] for label in tasks if label in BASELINES}))
        model, kernels = load_for_inference(folder, world, dtype, quantize=settings.quantize)
        engine = fast_engine(model, folder.tokenizer, kernels, BATCH_PROBLEMS, fixed_shapes=world.device.type == "cuda")
        files = {each for name in settings.task_names if is_file_name(name) for each in (name, Path(name).name)}
        is_base = bool(files) and not world.on_main(lambda: can_chat(folder, engine.model))
        if is_base:
            say("This is a base model, so each question of a file follows a few others, with their answers.")

        def score(label: str) -> tuple[TaskResult, list[ChatSample]]:
            few_shot = is_base and label in files
            results, samples = evaluate_chat(engine, {label: tasks[label]}, world, settings.max_per_task, few_shot)
            return results[label], samples

        asked = {label: fingerprint([repr((p.question, p.solution)) for p in tasks[label]]) for label in tasks}
        conditions = None if reward else [folder.fingerprint, precision(settings, dtype), settings.max_per_task]
        results, samples = score_each(asked, score, ChatSample, conditions, settings.dir, world)
    seen = trained_prompts(folder.training, {})
    for label, problems in tasks.items():
        scored = [sample for sample in samples if sample.task == label]
        known = sum(question_hash(problems[sample.index].prompt) in seen for sample in scored)
        results[label] = replace(results[label], trained_on=known or None)
        if reward:
            results[label] = with_rewards(results[label], [sample.reward for sample in scored])
        if settings.samples:
            show_misses(label, scored, settings.samples_file)
    members = [] if reward else list(BASELINES)  # marked by another rule, they are not ChatCORE's tasks
    return suite_report("ChatCORE", members, results, settings.max_per_task), [vars(sample) for sample in samples]


def score_each(
    tasks: dict[str, Any],
    score: Callable[[str], tuple[TaskResult, list[Sample]]],
    kind: Callable[..., Sample],
    conditions: Any,
    workspace: Path,
    world: World,
) -> tuple[dict[str, TaskResult], list[Sample]]:
    """Each task's result is kept as it is finished, so that an evaluation that is killed goes on where it was.

    `tasks` has, by label, what identifies a task's data. `conditions` are all else that decides a score.
    With no `conditions`, nothing is kept: we could not tell whether it still held.
    """
    files = {
        label: workspace / FOLDER / f"{fingerprint([conditions, label, data])}.json" for label, data in tasks.items()
    }
    results, samples, had_workspace = {}, [], workspace.exists()

    def read(label: str) -> dict[str, Any] | None:
        with suppress(UserError, OSError):
            record = read_record(files[label], "eval", "")
            if record.get("checksum") == fingerprint(record.get("task")):
                say(f"{label} was finished by an earlier attempt.")
                return record["task"]
        return None

    def keep(label: str, task: dict[str, Any]) -> None:
        with suppress(OSError):  # a disk that is full or read-only costs only the chance to resume
            write_record(files[label], "eval", {"task": task, "checksum": fingerprint(task)})

    def tidy() -> None:
        with suppress(OSError):
            for file in files.values():
                file.unlink(missing_ok=True)
            (workspace / FOLDER).rmdir()
            if not had_workspace:
                workspace.rmdir()

    for label in tasks:
        if kept := world.on_main(lambda label=label: read(label)):  # type: ignore[misc]
            results[label], scored = TaskResult(**kept["result"]), [kind(**each) for each in kept["samples"]]
        else:
            results[label], scored = score(label)
            if world.is_main and conditions:
                keep(label, {"result": asdict(results[label]), "samples": [vars(each) for each in scored]})
        samples += scored
    world.on_main(tidy)
    return results, samples


def show_misses(label: str, samples: list[ChatSample], file: Path | None) -> None:
    misses = [sample for sample in samples if not sample.correct]
    for miss in misses[: MISSES_SHOWN if file else None]:
        say(f"\nquestion: {miss.question}\nexpected: {miss.answer}\n   reply: {said(miss.reply)}")
    say(f"\n{label}: {len(misses):,} misses in {len(samples):,}." + (f" Every reply is in {file}." if file else ""))


def suite_report(suite: str, members: list[str], tasks: dict[str, TaskResult], cap: int | None) -> Report:
    """Only the suite's `members` count towards its score."""
    counted = [task for label, task in tasks.items() if label in members]
    score, stderr = (suite_score(counted), suite_stderr(counted)) if counted else (None, None)
    return {
        suite.lower(): score,
        f"{suite.lower()}_stderr": stderr,
        "complete": 0 < len(counted) == len(members) and not is_capped(counted),
        "suite_tasks": members,
        "capped": is_capped(tasks.values()),
        "max_per_task": cap,
        "tasks": {label: figures_of(task) for label, task in tasks.items()},
    }


def figures_of(task: TaskResult) -> Report:
    """As JSON will hold them."""
    return {key: value for key, value in asdict(task).items() if value is not None} | {"interval": list(task.interval)}


def open_rows(workspace: Path, folder: ModelFolder) -> PackedCorpus:
    """If these rows do not suit the model, a forgotten --dir is likelier than a wish to replace them."""
    try:
        return PackedCorpus.open(workspace, folder.tokenizer, folder.path)
    except UserError as error:
        own = folder.path.resolve().parent.parent
        if own == workspace.resolve() or not (own / "rows").is_dir():
            raise
        remedy = f"To score the model on its own validation text, give --dir {shlex.quote(str(own))}."
        raise UserError(f"{remedy} The rows of {workspace} cannot be used: {error}") from error


def run_bpb(settings: EvalSettings, world: World, dtype: torch.dtype) -> tuple[Report, list[Report]]:
    folder = world.on_each(lambda: open_model(settings))
    world.on_main(lambda: mend_rows(settings.dir / "rows", folder.path))
    packed = world.on_each(lambda: open_rows(settings.dir, folder))
    world.on_each(lambda: packed.check_val_source(settings.val_source))
    rows = packed.val
    model, kernels = load_for_inference(folder, world, dtype, quantize=settings.quantize)
    batch_size = max(1, min(len(rows), batch_tokens(model) // rows.context))
    say(f"Measuring on the validation rows of {settings.dir}.")
    measure = partial(
        bits_per_byte, accelerate(model, kernels), folder.tokenizer, world=world, device_batch_size=batch_size
    )
    figures = validate_sources(measure, packed, settings.eval_tokens, settings.val_source)
    require_finite(settings, figures["val_bpb"])
    capped = max(1, settings.eval_tokens // rows.context) < len(rows)
    return figures | {"capped": capped}, []


SUITES = {"core": run_core, "bpb": run_bpb, "answers": run_answers, "chat": run_chat}


def save(settings: EvalSettings, report: Report, samples: list[Report]) -> None:
    if settings.json:
        write_record(settings.json.resolve(), "eval", report)
    if settings.samples_file:
        write_text(settings.samples_file.resolve(), "".join(json.dumps(sample) + "\n" for sample in samples))
