"""The verbs that answer a question: what a run would cost, whether this machine is sound, what the data looks like,
where the time of a step goes, what came out, and which code or flags train better.

A verb imports what it needs when it runs, so that none waits for the libraries of another.
"""

from __future__ import annotations

import shlex
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from nanochat.cli.verbs import parse_flags
from nanochat.experiments.code import pinned, read_own_code
from nanochat.experiments.experiment_flags import (
    AT_THE_END,
    NOT_GIVEN,
    CompareSettings,
    ExperimentSettings,
    SweepSettings,
)
from nanochat.remote.mirror import mirrored
from nanochat.remote.store import StoreFailed
from nanochat.run.finetune_settings import SourceSettings
from nanochat.run.settings import PretrainSettings, SizeSettings
from nanochat.runtime.console import (
    RunError,
    UserError,
    dollars,
    duration,
    flag,
    is_main_process,
    print_section,
    print_stream,
    print_table,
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
    from nanochat.experiments.sweep import PowerLaw, Valley

LEFT_OUT = "storage, tax, idle time and failed runs"
LEFT_OUT_OF_ANY = "attention over long contexts, experiments, failed runs, data, post-training, people and serving"
DOCTOR_SECONDS = 100.0  # which leaves torchrun time to start and end within two minutes
HIGHEST_PRICE = 10**6
WATCH_SECONDS, REMOTE_WATCH_SECONDS = 5, 60
TRIAL_DEFAULTS = f"--eval-every={NOT_GIVEN}", "--sample-every=-1", "--core-metric-every=-1"
NOT_FOR_TRIALS = "--dir", "--name", "--seed", "--overwrite", "--profile"
LENGTH_FLAGS = "--num-iterations", "--target-flops", "--target-param-data-ratio"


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


def run_profile(settings: PretrainSettings) -> None:
    """`pretrain --profile`."""
    from nanochat.run.timing import PHASES, profile_pretraining

    trace = settings.dir / "experiments" / f"{settings.name}.trace.json"
    splits, horizon = profile_pretraining(settings, trace)
    step = fmean(sum(split.values()) for split in splits)
    rows = []
    for phase in PHASES:
        times = [split[phase] for split in splits]
        row = {"phase": phase, "ms a step": f"{1000 * fmean(times):,.1f}", "share": f"{fmean(times) / step:.1%}"}
        if len(splits) > 1:
            row["over the ranks"] = f"{1000 * min(times):,.1f} to {1000 * max(times):,.1f}"
        rows.append(row)
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    if is_main_process():
        print(
            f"A step takes {1000 * step:,.1f} ms, at {horizon.batch / step:,.0f} tokens a second. "
            f"All {horizon.steps:,} would take {duration(step * horizon.steps)}.\n"
            f"Open {trace} at ui.perfetto.dev."
        )


def trial_flags(settings: ExperimentSettings, texts: dict[str, str], refused: tuple[str, ...] = ()) -> PretrainSettings:
    """`texts` are pretrain's flags, by the name of our flag that brought them. Later ones win."""
    words = [f"{flag(name)}={value}" for name in ("dir", "device_type", "dtype") if (value := getattr(settings, name))]
    words += [*TRIAL_DEFAULTS, f"--seed={settings.seed}"]
    for source, text in texts.items():
        try:
            given = shlex.split(text)
            for name in (word.partition("=")[0].replace("_", "-") for word in given):
                require(name not in NOT_FOR_TRIALS + refused, f"This command sets {name}. Leave it out of {source}.")
            flags = parse_flags("pretrain", words := words + given)
        except ValueError as error:
            raise UserError(f"{source} cannot be split into flags: {error}. Mend its quotes.") from None
        except SystemExit as exit:  # the parser has said what is wrong, but not where
            if not exit.code:
                raise
            raise UserError(f"That is in {source}, which takes the flags of `nanochat pretrain --help`.") from None
    return replace(flags, eval_every=flags.eval_every if flags.eval_every > 0 else AT_THE_END)


def run_compare(settings: CompareSettings) -> None:
    settings.check()
    refused = ("--depth", "--init") if settings.depths else ()
    a = trial_flags(settings, {"--both": settings.both, "--a": settings.a}, refused)
    b = trial_flags(settings, {"--both": settings.both, "--b": settings.b or ""}, refused)
    with pinned(read_own_code()) as code:
        from nanochat.experiments.compare import compare

        result = compare(settings, a, b, code)
    if is_main_process():
        (print_depths if settings.depths else print_comparison)(result)
        print(f"verdict: {result['verdict']} ({result['reason']})")


def print_depths(result: dict[str, Any]) -> None:
    def cell(value: float | None, interval: list[float], style: str) -> str:
        return "unknown" if value is None else f"{value:{style}} ({interval[0]:{style}} to {interval[1]:{style}})"

    rows = [["depth", "steps, A/B", "B - A, bits per byte", "compute multiplier", "B is"]]
    for size in result["depths"]:
        difference = cell(size["difference"], size["interval"], "+.4f") if size["interval"] else size["reason"]
        multiplier = cell(size["multiplier"], size["multiplier_interval"], ".2f")
        steps = f"{size['a']['steps']}/{size['b']['steps']}"
        rows.append([str(size["depth"]), steps, difference, multiplier, size["verdict"]])
        if (answers := size["answers"]) and answers["interval"]:
            difference = cell(answers["difference"], answers["interval"], "+.4f")
            rows.append(["", "right answers", difference, "", answers["verdict"]])
    print_section(f"Means over {len(result['seeds'])} seeds, with {result['confidence']:.0%} intervals", rows)
    if trend := result["trend"]:
        factor = cell(trend["factor"], trend["interval"], ".2f")
        print(f"trend: {trend['direction']} (each doubling of depth changes the multiplier by a factor of {factor})")
    elif len(result["depths"]) > 1:
        print("trend: can't tell (a multiplier is unknown; try more seeds, or longer runs)")


def print_comparison(result: dict[str, Any]) -> None:
    arms, seeds = (result["a"], result["b"]), result["seeds"]

    def by_seed(measure: str, title: str) -> list[list[str]]:
        rows = []
        for seed, x, y in zip(seeds, *([run[measure] for run in arm["runs"]] for arm in arms), strict=True):
            scores = ["diverged" if score is None else f"{score:.5f}" for score in (x, y)]
            rows.append([f"{title} {seed}", *scores, f"{y - x:+.5f}" if x and y else ""])
        return rows

    def seconds(arm: dict[str, Any]) -> str:
        times = [run["training_seconds"] for run in arm["runs"] if run["training_seconds"]]
        return f"{sum(times) / len(times):,.1f}" if times else ""

    answers = result["answers"]
    rows = by_seed("val_bpb", "seed") + (by_seed("answers_bpb", "answers, seed") if answers else [])
    rows.append(["steps", *(f"{arm['steps']:,}" for arm in arms)])
    rows.append(["FLOPs", *(f"{arm['flops']:.3e}" for arm in arms)])
    rows.append(["seconds", *map(seconds, arms)])
    print_table(["", "A", "B", "B - A"], rows)
    if result["interval"]:
        low, high = result["interval"]
        print(f"difference: {result['difference']:+.5f} bits per byte")
        print(f"interval: {low:+.5f} to {high:+.5f} ({result['confidence']:.0%})")
    if answers and answers["interval"]:
        interval = "{:+.5f} to {:+.5f}".format(*answers["interval"])
        print(f"right answers: {answers['difference']:+.5f} bits per byte, {interval}: {answers['verdict']}")


def run_sweep(settings: SweepSettings) -> None:
    settings.check()
    refused: tuple[str, ...] = "--init", "--depth" if settings.depths else "--aspect-ratio"
    if settings.budgets:
        refused += LENGTH_FLAGS
    flags = trial_flags(settings, {"--flags": settings.flags}, refused)
    require(settings.depths or flags.depth, "--widths needs a depth, as in --flags '--depth 2'.")
    if settings.core and flags.core_metric_every <= 0:
        flags = replace(flags, core_metric_every=AT_THE_END)

    with pinned(read_own_code()) as code:
        from nanochat.experiments.sweep import PowerLaw, Valley, sweep

        result = sweep(settings, flags, code)
    if not is_main_process():
        return
    print_runs(result["runs"])
    if settings.budgets:
        laws = {name: PowerLaw(**law) for name, law in result["laws"].items()}
        print_laws([Valley(**valley) for valley in result["minima"]], laws)
    print(f"{settings.folder}: plot.png, results.json, results.csv")


def print_runs(rows: list[dict[str, Any]]) -> None:
    with_core = any(row["core"] is not None for row in rows)

    def cells(row: dict[str, Any]) -> list[str]:
        size = [f"{row['flops']:.2e}", f"{row['depth']} x {row['width']}", *(f"{row[k]:,}" for k in counts)]
        if row["val_bpb"] is None:
            return [*size, "", "diverged"]
        return [*size, duration(row["training_seconds"]), *(f"{row[key]:.4f}" for key in scores)]

    counts, scores = ["parameters", "tokens"], ["val_bpb", "core"] if with_core else ["val_bpb"]
    print_table(["FLOPs", "size", *counts, "time", *scores], map(cells, rows))


def print_laws(valleys: list[Valley], laws: dict[str, PowerLaw]) -> None:
    from nanochat.experiments.judging import CONFIDENCE

    for v in valleys:
        if v.parameters and v.tokens:
            best = f"{v.parameters:,.0f} parameters, {v.tokens / v.parameters:.1f} tokens each, val_bpb {v.val_bpb:.4f}"
            print(f"{v.budget:.3g} FLOPs: best at {best}")
        else:
            print(f"{v.budget:.3g} FLOPs: no minimum ({v.problem})")
    for name, law in laws.items():
        doubt = f" ({CONFIDENCE:.0%} interval {law.interval[0]:.2f} to {law.interval[1]:.2f})" if law.interval else ""
        print(f"The best number of {name} grows as FLOPs^{law.exponent:.2f}{doubt}.")
    if not laws:
        print("No exponents: they need two budgets with a minimum.")
