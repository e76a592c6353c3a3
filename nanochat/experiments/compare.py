"""Did the change help? Train a baseline A and a change B on the same seeds and the same budget, at one size or several.

The arms differ in their flags, or in their code: `revision.py` has another commit train A. `judging.py` judges.
"""

import json
import math
import os
import platform
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nanochat.evals.answers import right_answers
from nanochat.evals.bundle import FOLDER_NAME, open_bundle
from nanochat.experiments import judging, trial_runs
from nanochat.experiments.code import ROOT, Code
from nanochat.experiments.experiment_flags import NOT_GIVEN, CompareSettings
from nanochat.experiments.judging import Judgement
from nanochat.experiments.revision import Revision, check_out, find_commit, run_compare_of
from nanochat.experiments.trial_runs import Answers, TrialResult
from nanochat.model.attention import Attend
from nanochat.model.config import ModelConfig, build_model, count
from nanochat.model_flags import ANSWERS_PER_TASK
from nanochat.run.settings import PretrainSettings
from nanochat.run.timing import build_scratch, time_steps
from nanochat.run.trainer import deadline_of
from nanochat.runtime.console import counted, flag, require, say
from nanochat.runtime.files import FORMAT_VERSIONS, fingerprint, read_record, require_writable, write_record
from nanochat.runtime.workspace import METRICS, read_metrics
from nanochat.runtime.world import World
from nanochat.train.pretrain import Setup

PACE_SECONDS = 2.0
CURVE_POINTS = 5
LONGEST_DIFF = 100_000  # characters, in the log
BEFORE_THE_ROWS = "nanochat/tokenizer/", "nanochat/ingest/", "nanochat/data/pack.py", "nanochat/data/best_fit.py"
TITLES = {"a": "A", "b": "B", "half": "Half of A"}
FORMAT = "nanochat.experiment"
Arms = dict[str, dict[str, Any]]  # as the log holds them: a, b, and with --depths half


def compare(settings: CompareSettings, arm_a: PretrainSettings, arm_b: PretrainSettings, code: Code) -> dict[str, Any]:
    """Returns the entry that it adds to the comparison log."""
    require(arm_a.device_type == arm_b.device_type, "The arms share a machine. Give both one --device-type.")
    settings = replace(settings, bundle=settings.bundle or arm_a.bundle or arm_b.bundle)
    with ExitStack() as scratch, ExitStack() as machine:
        world = machine.enter_context(trial_runs.trial_machine(arm_a))
        commit = world.on_main(lambda: settings.a_rev and find_commit(settings.a_rev))
        pairs = prepare_pairs(settings, arm_a, arm_b, world)
        answers = world.on_main(lambda: answers_to_choose_by(settings))

        revision = None
        baselines: list[Arms] = [{} for _ in pairs]
        if commit:
            revision = world.on_main(lambda: open_revision(settings, commit, code, scratch))
            deadline = deadline_of(replace(arm_a, name=settings.home.name), world).at
            machine.close()
            baselines = [baseline_of(revision, settings, a, answers, deadline, world) for a, _ in pairs]
            started, world = world.started, machine.enter_context(trial_runs.trial_machine(arm_a))
            world.started = started  # a limit is for the whole command

        bench = Bench(settings, world, trial_runs.code_id(code, world), answers)
        sizes = [bench.train(a, b, baseline) for (a, b), baseline in zip(pairs, baselines, strict=True)]
        return world.on_main(lambda: conclude(settings, sizes, answers, describe_edit(code, revision)))


def prepare_pairs(
    settings: CompareSettings, arm_a: PretrainSettings, arm_b: PretrainSettings, world: World
) -> list[tuple[Setup, Setup]]:
    """For each size, checked before any is trained."""
    pairs = []
    for depth in sorted(set(settings.depths)) or [0]:
        a = trial_runs.prepare(replace(arm_a, depth=depth or arm_a.depth), world, "--a")
        b = trial_runs.prepare(replace(arm_b, depth=depth or arm_b.depth), world, "--b")
        require(not depth or a.plan.horizon.steps > 1, "--depths also trains A for half its steps. Give it 2 or more.")
        pairs.append((a, b))
    world.on_main(lambda: check(settings, *pairs[0]))
    return pairs


def check(settings: CompareSettings, a: Setup, b: Setup) -> None:
    same_rows = a.packed.fingerprint == b.packed.fingerprint
    require(same_rows, "The arms would be scored on different rows. Give --init models that share a tokenizer.")
    same_tokens = trial_runs.validation_tokens(a) == trial_runs.validation_tokens(b)
    require(same_tokens, "The arms would be scored on different tokens. Put --eval-tokens in --both.")
    same_source = a.settings.val_source == b.settings.val_source or not a.packed.val_by_source
    require(same_source, "The arms would be scored on different sources. Put --val-source in --both.")
    if settings.json:
        path = settings.json.resolve()
        require(path != (settings.home / "ledger.jsonl").resolve(), "--json would replace the ledger. Choose another.")
        require_writable(path, "--json")


def answers_to_choose_by(settings: CompareSettings) -> Answers:
    """Nothing is downloaded unasked, so a comparison needs no network."""
    if settings.answers == 0:
        return {}
    if not (settings.answers or settings.bundle or (settings.dir / FOLDER_NAME).exists()):
        say(f"Judging by the validation text alone. `--answers {ANSWERS_PER_TASK}` also judges by CORE's answers.")
        return {}
    tasks = open_bundle(settings.dir, settings.bundle).tasks
    return right_answers(tasks, "choosing", settings.answers or ANSWERS_PER_TASK)


def eval_every(arm: Setup) -> int:
    given = arm.settings.eval_every
    return math.ceil(arm.plan.horizon.steps / CURVE_POINTS) if given == NOT_GIVEN else given


# The baseline of another commit.


def open_revision(settings: CompareSettings, commit: str, code: Code, scratch: ExitStack) -> Revision:
    settings.home.mkdir(exist_ok=True)
    # In the workspace, which every node sees.
    folder = scratch.enter_context(
        TemporaryDirectory(prefix=".revision-", dir=settings.home, ignore_cleanup_errors=True)
    )
    revision = check_out(settings, commit, Path(folder).absolute())
    changed = code.changed_from(revision.code)
    names = f": {', '.join(changed)}" if 0 < len(changed) <= 5 else ""
    say(f"A is {settings.a_rev}, commit {commit[:10]}.")
    say(f"B is {ROOT}, whose training code differs in {counted(len(changed), 'file')}{names}.")
    if any(name.startswith(BEFORE_THE_ROWS) for name in changed):
        say("warning: both arms read the rows that are packed already, so a change to their making is not tested.")
    if "nanochat/evals/bpb.py" in changed:
        say("warning: each arm is scored by its own evals/bpb.py. Make sure that they measure the same thing.")
    return revision


def baseline_of(
    revision: Revision, settings: CompareSettings, a: Setup, answers: Answers, deadline: float, world: World
) -> Arms:
    """`a` is what today's code makes of A's flags. The revision may make another model and another length of them."""
    shared = {name: getattr(settings, name) for name in ("both", "seed", "seeds", "bundle", "device_type", "dtype")}
    shared["answers"] = (settings.answers or ANSWERS_PER_TASK) if answers else 0
    words = [f"{flag(name)}={value}" for name, value in shared.items() if value is not None]
    words += ["--equal=nothing", "--keep-models"] if settings.keep_models else ["--equal=nothing"]
    own = f"{settings.a} --eval-tokens {trial_runs.validation_tokens(a)} --eval-every {eval_every(a)}"
    if settings.depths:
        own += f" --depth {a.plan.model.depth}"

    def train(second_arm: str) -> dict[str, Any]:
        minutes = max(1e-6, (deadline - time.monotonic()) / 60)
        flags = f"{own} --max-minutes {minutes}" if minutes < math.inf else own
        return run_compare_of(revision, settings, [*words, f"--a={flags}", f"--b={flags} {second_arm}"], world)

    say(f"\nDepth {a.plan.model.depth}, with the code of {settings.a_rev}.")
    if not settings.depths:
        return {"a": train("")["a"]}
    steps = a.settings.num_iterations or train("")["a"]["steps"]
    result = train(f"--num-iterations {max(1, steps // 2)}")
    return {"a": result["a"], "half": result["b"]}


def describe_edit(code: Code, revision: Revision | None) -> dict[str, Any]:
    diff = code.diff_from(revision.code) if revision else ""
    return {
        "commit": revision and revision.commit,
        "diff": diff[:LONGEST_DIFF],
        "diff_is_cut": len(diff) > LONGEST_DIFF,
        "launcher": code.launcher,
    }


# The trials of this process.


@dataclass(frozen=True)
class Bench:
    settings: CompareSettings
    world: World
    code: str
    answers: Answers
    uncounted: dict[ModelConfig, int] = field(default_factory=dict)  # FLOPs, which take a forward pass to find

    def train(self, a: Setup, b: Setup, baseline: Arms) -> Arms:
        """At one size: all that `baseline` does not hold already."""
        settings, world, setups = self.settings, self.world, {}
        if settings.depths:
            say(f"\nDepth {b.plan.model.depth}.")
        first = baseline.get("a") or self.describe(a)
        if (steps := self.matching_steps(a, b, first)) != b.plan.horizon.steps:
            say(f"For equal {settings.equal}, B takes {steps:,} steps and not {b.plan.horizon.steps:,}.")
            b = trial_runs.prepare(replace(b.settings, num_iterations=steps), world, "--b")
        if not baseline:
            setups["a"] = a
            if settings.depths:
                setups["half"] = trial_runs.prepare(
                    replace(a.settings, num_iterations=first["steps"] // 2), world, "--a"
                )
        setups["b"] = b
        arms = baseline | {name: self.describe(setup) for name, setup in setups.items()}
        if settings.equal == "flops" and abs(excess := arms["b"]["flops"] / first["flops"] - 1) > 0.01:
            say(f"warning: whole steps leave B with {excess:+.1%} FLOPs. A longer run would match better.")
        if first["id"] == arms["b"]["id"]:
            remedy = "To compare two lengths, add --equal nothing. For an edit, give --a-rev a commit that lacks it."
            say(f"warning: the arms are the same run. {remedy}")

        for seed in settings.all_seeds:  # in turns, so that a machine that grows hot or busy slows both
            for name, setup in setups.items():
                arms[name]["runs"].append(asdict(self.trial(setup, seed, TITLES[name])))
        for name, setup in setups.items():
            if setup.settings.fp8 and not all(run["fp8"] for run in arms[name]["runs"]):
                say("warning: --fp8 was not used in every run that asked for it: it failed here, or was slower.")
        return arms

    def trial(self, arm: Setup, seed: int, title: str) -> TrialResult:
        seeded = replace(arm, settings=replace(arm.settings, seed=seed, eval_every=eval_every(arm)))
        title = f"{title}, seed {seed}"
        return trial_runs.run_trial(self.settings, seeded, self.world, title, self.answers, **self.conditions(arm))

    def conditions(self, arm: Setup) -> dict[str, Any]:
        """What a resumed run may change, since it alters only speed and rounding. Here those are on trial too."""
        world = self.world
        device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else world.device.type
        return {
            "--device-batch-size": arm.settings.device_batch_size,
            "--no-compile": arm.settings.no_compile,
            "--recipe": arm.settings.recipe,
            "machine": f"{world.size} x {device}, {platform.machine()}, torch {torch.__version__}",
            "code": self.code,
        }

    def arm_id(self, arm: Setup) -> str:
        return fingerprint(trial_runs.identity(arm) | self.conditions(arm) | {"--seed": None})

    def describe(self, arm: Setup) -> dict[str, Any]:
        world, model, horizon = self.world, arm.plan.model, arm.plan.horizon
        if model not in self.uncounted:
            self.uncounted[model] = world.on_main(lambda: uncounted_flops(model, horizon.row_length, world.device))
        flops = trial_runs.flops(arm) + horizon.tokens * self.uncounted[model]
        return {"id": self.arm_id(arm), "steps": horizon.steps, "tokens": horizon.tokens, "flops": flops, "runs": []}

    def matching_steps(self, a: Setup, b: Setup, first: dict[str, Any]) -> int:
        """The schedule must know B's length in advance, so equal time goes by a measured pace, not by a stopwatch."""
        if self.settings.equal == "nothing":
            return b.plan.horizon.steps
        if self.settings.equal == "flops":
            cost_a, cost_b = first["flops"], self.describe(b)["flops"]
        elif self.settings.a_rev:  # that code cannot be timed here, but its trials were. So we time one of B's
            cost_a = first["runs"][0]["training_seconds"]
            cost_b = self.trial(b, self.settings.seed, "To time it, B").training_seconds
        else:
            pace_a, pace_b = self.paces(a, b)
            cost_a, cost_b = pace_a * a.plan.horizon.steps, pace_b * b.plan.horizon.steps
        share = cost_a / cost_b if cost_a and cost_b else 1  # a run that diverged has no time
        return max(1, round(b.plan.horizon.steps * share))

    def paces(self, a: Setup, b: Setup) -> list[float]:
        """Seconds a step. They are stored: measured again, they would make other trials of a resumed comparison."""
        world = self.world
        path = self.settings.home / "trials" / f"pace-{fingerprint([self.arm_id(a), self.arm_id(b)])}.json"
        with trial_runs.our_turn(path, world):
            if not world.on_main(path.exists):
                seconds = []
                for name, arm in (("A", a), ("B", b)):
                    say(f"\nTiming {name}'s steps.")
                    trial_runs.free_device(arm, world)
                    seconds.append(time_steps(*build_scratch(arm, world), PACE_SECONDS).step_seconds)
                world.on_main(lambda: write_record(path, "experiment", {"seconds": seconds}))
            remedy = "Delete it to time the arms again."
            return world.on_main(lambda: read_record(path, "experiment", remedy))["seconds"]


@torch.no_grad()
def uncounted_flops(config: ModelConfig, row_length: int, device: torch.device) -> int:
    """Of a token in training. `count` takes each matrix and each layer's attention to be used once. An edit may use
    one twice, or for only some tokens. So we watch the products of one row, and this is what they add to the count."""
    counter, attention, masked = FlopCounterMode(display=False), 0, 0

    def before_attending(*_: object) -> None:
        nonlocal masked
        masked -= counter.get_total_flops()

    def after_attending(attend: Attend, _: object, attended: torch.Tensor) -> None:
        """Plain attention computes every score and masks most. A run pays only for the window."""
        nonlocal attention, masked
        masked += counter.get_total_flops()
        attention += 12 * attended.size(-1) * min(attend.window, row_length)

    with device:
        model, row = build_model(config).initialize(0), torch.arange(row_length)[None] % config.vocab_size
    for module in model.modules():
        if isinstance(module, Attend):
            module.register_forward_pre_hook(before_attending)
            module.register_forward_hook(after_attending)
    with counter, sdpa_kernel(SDPBackend.MATH):  # the counter cannot see into a CPU's fused attention
        model(row)
    seen = 3 * (counter.get_total_flops() - masked) // row_length + attention
    return seen - 6 * count(config).matrix_parameters - count(config).attention_flops(row_length)


# The result.


def scores(arm: dict[str, Any], measure: str = "val_bpb") -> list[float | None]:
    return [run[measure] for run in arm["runs"]]


def judge_size(settings: CompareSettings, arms: Arms, answers: Answers) -> tuple[Judgement, dict[str, Any]]:
    """And what the log holds of this size."""
    a, b, on_answers = arms["a"], arms["b"], None
    judgement = judging.judge(scores(a), scores(b), settings.margin)
    if answers:
        second = judging.judge(scores(a, "answers_bpb"), scores(b, "answers_bpb"), settings.margin)
        judgement = judging.heed_answers(judgement, second, settings.margin)
        on_answers = asdict(second) | {"examples": sum(map(len, answers.values()))}
    record = asdict(judgement) | {"answers": on_answers}
    for name, arm in arms.items():
        runs = [run | {"curve": curve_of(settings.dir / run["folder"])} for run in arm["runs"]]
        record[name] = arm | {"flags": (settings.b or "") if name == "b" else settings.a, "runs": runs}
    return judgement, record


def curve_of(trial: Path) -> list[tuple[int, float]]:
    points = [(line["step"], line["val_bpb"]) for line in read_metrics(trial / METRICS) if line.get("val_bpb")]
    return [(step, score) for step, score in points if math.isfinite(score)]


def multipliers_of(settings: CompareSettings, arms: Arms) -> list[float] | None:
    a, b, half = arms["a"], arms["b"], arms["half"]
    b_cost = 1 if settings.equal == "time" else b["flops"] / a["flops"]
    return judging.log_multipliers(scores(a), scores(b), scores(half), half["flops"] / a["flops"], b_cost)


def conclude(settings: CompareSettings, sizes: list[Arms], answers: Answers, edit: dict[str, Any]) -> dict[str, Any]:
    judgements, records = zip(*(judge_size(settings, arms, answers) for arms in sizes), strict=True)
    result: dict[str, Any] = {key: value for key, value in records[-1].items() if key != "half"}
    result |= {
        "confidence": judging.CONFIDENCE,
        "margin": settings.margin,
        "equal": settings.equal,
        "seeds": list(settings.all_seeds),
        "both": settings.both,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "code": {"rev": settings.a_rev, **edit},
        "depths": [],
        "trend": None,
    }
    if depths := sorted(set(settings.depths)):
        logs, trend = [multipliers_of(settings, arms) for arms in sizes], None
        for depth, record, of_depth in zip(depths, records, logs, strict=True):
            factor, interval = judging.as_factor(of_depth) if of_depth else (None, None)
            result["depths"].append({"depth": depth, "multiplier": factor, "multiplier_interval": interval, **record})
        if len(depths) > 1 and all(logs):
            trend = judging.fit_trend(depths, list(filter(None, logs)))
            result["trend"] = asdict(trend)
        result |= asdict(judging.judge_sizes(dict(zip(depths, judgements, strict=True)), trend))

    log = settings.home / "ledger.jsonl"
    append_comparison(log, result)
    if settings.json:
        write_record(settings.json.resolve(), "experiment", result)
    rivals = {entry["b"]["id"] for entry in read_comparisons(log) if entry["a"]["id"] == result["a"]["id"]}
    if len(rivals) > 1:
        say(
            f"{len(rivals)} changes have met this baseline. The best of many is partly luck: retest it on a new --seed."
        )
    return result


# The comparison log, `ledger.jsonl`: one JSON line for every comparison in a workspace, the disappointing ones too.
#
# Lines are only ever added. Writers take turns by a lock, and a line that a kill cut short costs only itself.


def append_comparison(path: Path, fields: dict[str, Any]) -> None:
    line = json.dumps({"format": FORMAT, "version": FORMAT_VERSIONS["experiment"], **fields}).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" + line if is_torn else line)
        file.flush()
        os.fsync(file.fileno())


def read_comparisons(path: Path) -> list[dict[str, Any]]:
    """Passes over torn lines, and those of a later version."""
    if not path.exists():
        return []
    entries, known = [], range(1, FORMAT_VERSIONS["experiment"] + 1)
    for line in path.read_bytes().splitlines():
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and entry.get("format") == FORMAT and entry.get("version") in known:
            entries.append(entry)
    return entries
