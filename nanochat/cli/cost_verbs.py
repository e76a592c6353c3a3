"""The verbs around the bill: `plan` gives the price before a run, `doctor` checks the machine before it is paid for,
and `report` is the receipt."""

from __future__ import annotations

import shlex
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nanochat.remote.mirror import mirrored
from nanochat.remote.store import StoreFailed
from nanochat.run.settings import SizeSettings
from nanochat.runtime.console import (
    RunError,
    UserError,
    dollars,
    duration,
    is_main_process,
    print_section,
    printable,
    require,
    require_positive,
    say,
)
from nanochat.runtime.files import record_kind, require_writable, write_record
from nanochat.runtime.workspace import RemoteSettings, WorkspaceSettings
from nanochat.train.recipes import RECIPES, UNTRIED, RecipeName

if TYPE_CHECKING:
    from nanochat.costs.plan_flags import PlanSettings
    from nanochat.costs.quotes import KnownScore

LEFT_OUT = "storage, tax, idle time and failed runs"
LEFT_OUT_OF_ANY = "attention over long contexts, experiments, failed runs, data, post-training, people and serving"
DOCTOR_SECONDS = 100.0  # which leaves torchrun time to start and end within two minutes
HIGHEST_PRICE = 10**6
WATCH_SECONDS, REMOTE_WATCH_SECONDS = 5, 60


def run_plan(settings: PlanSettings) -> None:
    from nanochat.costs.planner import make_estimate, published_scores

    if settings.model:
        from nanochat.costs.finetuning import plan_finetuning  # here, since it loads torch
    estimate = plan_finetuning(settings, settings.model) if settings.model else make_estimate(settings)
    if not is_main_process():
        return
    record = estimate.record()
    for title, rows in estimate.sections():
        print_section(title, rows)
    if not (settings.params or settings.model):
        scores = published_scores(record["depth"], record["flops"])
        record["published_scores"] = [asdict(score) for score in scores]
        print_scores(scores)
        print_section("To run it", [[command] for command in record["commands"]])
    if not settings.model:
        estimate.remarks.append(f"Left out: {LEFT_OUT_OF_ANY if settings.params else LEFT_OUT}.")
    print(*estimate.remarks, sep="\n")
    if settings.json:
        write_record(settings.json.resolve(), "plan", record)


def print_scores(scores: list[KnownScore]) -> None:
    from nanochat.costs.quotes import gpt2

    if not scores:
        return print("We know of no published score for a run of about this size and length.\n")
    rows = [("", "CORE", "after fine-tuning", "text", "date", "published by")]
    for score in scores:
        name = f"recipe {score.recipe}" if score.recipe else f"depth {score.depth}"
        chat = ", ".join(f"{task} {value:g}" for task, value in score.chat.items())
        rows.append((name, f"{score.core:g}", chat, score.text, score.date, score.source))
    for model, core in zip(gpt2()["models"], gpt2()["core"], strict=True):
        rows.append((f"GPT-2 {model}", f"{core:.4f}", "", "WebText", "2019", "karpathy/nanochat's eval_bundle"))
    print_section("What other people's code scored near this size, and GPT-2", rows)


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(WorkspaceSettings):
    recipe: RecipeName | None = None
    """The run to check the machine for: d22, unless --depth is given."""
    depth: int | None = None
    """Check for the run that `plan --depth` prices, or with --recipe for the recipe at this depth."""
    architecture: Literal["gpt", "qwen3", "llama"] | None = None
    """As for `pretrain`."""
    vocab_size: int | None = None
    """The tokenizer's: the recipe's, or 32768."""
    max_seq_len: int | None = None
    """The context: 2048."""
    no_compile: bool = False
    """The run will not compile, so it needs no compiler."""
    source: tuple[str, ...] = ()
    """Its text, as for `nanochat data`. By default the recipe's."""
    shards: int | None = None
    """How many of ClimbMix's shards. By default the recipe's."""
    device_type: Literal["cuda", "mps", "cpu"] | None = None
    """What to check. By default the best device present."""
    price: float | None = None
    """Dollars a GPU-hour. By default the listed price of an H100."""
    json: Path | None = None
    """Write the facts and the verdict to this file as well."""


def run_doctor(settings: DoctorSettings) -> None:
    deadline = time.monotonic() + DOCTOR_SECONDS
    require_positive(settings, "shards", "price", "vocab_size", "max_seq_len")
    require_writable(settings.json, "--json")
    # These load torch, which counts against the deadline.
    from nanochat.costs.job import make_job
    from nanochat.doctor.examine import examine
    from nanochat.doctor.verdict import judge, show, title
    from nanochat.ingest.sources import canonical_name, is_on_hub

    name = settings.recipe or ("d22" if settings.depth is None else None)
    size = SizeSettings(recipe=name, depth=settings.depth, architecture=settings.architecture)
    job, compiles = make_job(size, settings.vocab_size, settings.max_seq_len), not settings.no_compile
    usual_sources = RECIPES[name].sources if name else ("climbmix",)
    sources = tuple(map(canonical_name, settings.source or usual_sources))
    for source in sources:
        known = source == "builtin" or is_on_hub(source) or Path(source).exists()
        require(known, f"--source {source} does not exist. Give builtin, climbmix, hf:REPO, or a file or folder.")
    shards = (settings.shards or job.shards) if sources in (usual_sources, ("climbmix",)) else None
    say("Examining this machine, for under two minutes.")
    node = examine(settings.dir, sources, shards, settings.device_type, job.model, deadline, compiles)
    if node is None:
        return  # if another rank failed first, torchrun would cut rank 0 short
    verdict = judge(node, job, settings.price, compiles, is_meant=settings.recipe is not None)
    if not any(finding.part == "driver" for finding in verdict.findings):
        for rank in node.ranks:
            require(not rank.refused, rank.error or "")
    show(node, job, verdict, settings.price)
    if name and not RECIPES[name].published:
        print(UNTRIED.format(name))
    if settings.json:
        expected = verdict.forecast
        record = {"verdict": verdict.word, "findings": [asdict(finding) for finding in verdict.findings]}
        figures = {key: expected and getattr(expected, key) for key in ("hours", "price", "cost")}
        run = {"recipe": name, "depth": job.model.depth}
        write_record(settings.json.resolve(), "doctor", {**record, **run, **figures, **asdict(node)})
    if broken := [finding.part for finding in verdict.findings if finding.level == "broken"]:
        raise RunError(f"This machine cannot run {title(job)} as it is. See above: {', '.join(sorted({*broken}))}.")


@dataclass(frozen=True, kw_only=True)
class ReportSettings(RemoteSettings):
    price: float | None = None
    """Dollars a GPU-hour. By default a listed price for the GPUs on record, marked as assumed; none for a CPU."""
    watch: bool = False
    """Keep the page current, also in a browser that has it open, until Ctrl-C."""

    def __post_init__(self) -> None:  # this early, or --remote would fill the folder first
        if kind := record_kind(self.dir / "config.json"):
            homes = (folder for folder in self.dir.resolve().parents if not record_kind(folder / "config.json"))
            remedy = f"Give --dir {shlex.quote(str(next(homes)))}."
            raise UserError(f"{self.dir} is the folder of one {kind}, and a report is on a whole workspace. {remedy}")


def watch_report(settings: ReportSettings, path: Path) -> None:
    from nanochat.report.page import write_report

    seconds = REMOTE_WATCH_SECONDS if settings.remote else WATCH_SECONDS
    say(f"Writing {path} every {seconds} seconds. Open it in a browser, and end this with Ctrl-C.")
    with suppress(KeyboardInterrupt):
        while True:
            write_report(path, settings.price, refresh=seconds)
            time.sleep(seconds)
            if settings.remote:
                try:
                    with mirrored("report", settings, nullcontext()):
                        pass  # which fetches what is new
                except StoreFailed as error:
                    say(f"warning: the page may be out of date. {error}")


def run_report(settings: ReportSettings) -> None:
    require_positive(settings, "price", or_zero=True)
    require((settings.price or 0) <= HIGHEST_PRICE, f"--price is dollars a GPU-hour, at most {HIGHEST_PRICE:,}.")
    require(settings.dir.is_dir(), f"There is no workspace at {settings.dir}. Name yours with --dir.")
    path = settings.dir / "report.html"
    require(not path.is_dir(), f"{path} is a folder. Move it away.")
    if not is_main_process():
        return
    from nanochat.report.bill import is_contender, leaderboard_row, what_is_lacking
    from nanochat.report.facts import headline, ruin
    from nanochat.report.page import write_report
    from nanochat.report.sharing import resume_command

    if settings.watch:
        watch_report(settings, path)
    workspace, bill = write_report(path, settings.price)
    for run in workspace.runs:
        if ruin(run) or not run.finished:
            say(f"{headline(run)}.")
        if run.commands and not (ruin(run) or run.finished):  # with the paths that the page leaves out
            say(f"  It goes on with: {resume_command(run, in_full=True)}")
    for problem in dict.fromkeys(workspace.problems):
        say(f"warning: {problem}")
    if workspace.commands:
        cost = "" if bill.price is None else f"{dollars(bill.gpu_hours() * bill.price)} "
        say(f"{duration(bill.seconds)} in all, {cost}{bill.basis}.")
    print(path)
    for run in filter(is_contender, workspace.runs):
        if lacking := what_is_lacking(run):
            say("\n  ".join([f"{run.name} has no leaderboard row yet.", *lacking]))
        else:
            say(f"{run.name} qualifies for dev/LEADERBOARD.md, with this row:")
            print(printable(leaderboard_row(run, bill)))
