"""`nanochat compare`: train two sets of flags on the same seeds and the same budget, and say whether B beats A."""

import platform
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch

import nanochat
from nanochat.cli import trials
from nanochat.cli.pretrain import Setup, scratch_run
from nanochat.cli.training import training_machine
from nanochat.cli.trials import ExperimentSettings, Outcome
from nanochat.experiments.comparison_log import append_to_ledger, read_ledger
from nanochat.experiments.paired import CONFIDENCE, judge
from nanochat.runtime.console import print_table, say
from nanochat.runtime.errors import require
from nanochat.runtime.files import file_sha256, fingerprint, read_record, require_writable, write_record
from nanochat.runtime.settings import require_positive
from nanochat.runtime.world import World
from nanochat.train.profile import seconds_per_step

TRAINING_CODE = "model/*.py", "optim/*.py", "train/*.py", "data/rows.py", "data/batches.py", "evals/bpb.py"


@dataclass(frozen=True, kw_only=True)
class CompareSettings(ExperimentSettings):
    a: str = ""
    """The baseline: flags of `pretrain`, in quotes."""
    b: str
    """The change. The verdict is on this one."""
    both: str = ""
    """Flags for both arms. An arm's own override them."""
    seeds: int = 5
    """How many pairs of runs."""
    equal: Literal["flops", "time", "nothing"] = "flops"
    """B gets as many steps as make this equal to A's. With `nothing`, each runs as long as its flags say."""
    margin: float = 0.001
    """The smallest difference that matters, in bits per byte."""
    json: Path | None = None
    """Also write the result to this file."""


def rewrite_flags(words: list[str]) -> list[str]:
    return trials.attach_values(words, "--a", "--b", "--both")


def main(settings: CompareSettings) -> None:
    require(settings.seeds >= 2, "--seeds must be at least 2: one pair says nothing about luck.")
    require(0 <= settings.seed <= 2**32 - settings.seeds, f"--seed must be from 0 to {2**32 - settings.seeds}.")
    require_positive(settings, "margin", or_zero=True)
    flags_a = trials.trial_flags(settings, {"--both": settings.both, "--a": settings.a})
    flags_b = trials.trial_flags(settings, {"--both": settings.both, "--b": settings.b})
    require(flags_a.device_type == flags_b.device_type, "The arms share a machine. Give both one --device-type.")

    with training_machine(flags_a) as (world, _):
        a, b = trials.prepare(flags_a, world, "--a"), trials.prepare(flags_b, world, "--b")
        world.on_main(lambda: check(settings, a, b))
        if (steps := matching_steps(settings, a, b, world)) != b.plan.horizon.steps:
            say(f"For equal {settings.equal}, B takes {steps:,} steps and not {b.plan.horizon.steps:,}.")
            b = trials.prepare(replace(flags_b, num_iterations=steps), world, "--b")
        if settings.equal == "flops" and abs(excess := trials.flops(b) / trials.flops(a) - 1) > 0.01:
            say(f"warning: whole steps leave B with {excess:+.1%} FLOPs. A longer run would match better.")
        if arm_id(a, world) == arm_id(b, world):
            say("warning: the arms are the same run. To compare two lengths, add --equal nothing.")

        arms, seeds = {"a": a, "b": b}, range(settings.seed, settings.seed + settings.seeds)
        outcomes: dict[str, list[Outcome]] = {"a": [], "b": []}
        for seed in seeds:  # in turns, so that a machine that grows hot or busy slows both
            for name, arm in arms.items():
                seeded, title = replace(arm, config=replace(arm.config, seed=seed)), f"{name.upper()}, seed {seed}"
                outcomes[name].append(trials.run_trial(settings, seeded, world, title, **conditions(arm, world)))
        world.on_main(lambda: report(settings, seeds, {n: describe(arms[n], outcomes[n], world) for n in arms}))


def check(settings: CompareSettings, a: Setup, b: Setup) -> None:
    same_rows = a.packed.fingerprint == b.packed.fingerprint
    require(same_rows, "The arms would be scored on different rows. Give --init models that share a tokenizer.")
    same_tokens = trials.validation_tokens(a) == trials.validation_tokens(b)
    require(same_tokens, "The arms would be scored on different tokens. Put --eval-tokens in --both.")
    if settings.json:
        path = settings.json.resolve()
        require(path != (settings.home / "ledger.jsonl").resolve(), "--json would replace the ledger. Choose another.")
        require_writable(path, "--json")


@cache
def code_fingerprint() -> str:
    """A baseline from before an edit of the model would pin that edit's effect on B's flags."""
    package = Path(nanochat.__file__).parent
    return fingerprint([file_sha256(file) for pattern in TRAINING_CODE for file in sorted(package.glob(pattern))])


def conditions(arm: Setup, world: World) -> dict[str, Any]:
    """What a run may change when it resumes, since it alters only speed and rounding. Here those are on trial too."""
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else world.device.type
    return {
        "--device-batch-size": arm.config.device_batch_size,
        "--no-compile": arm.config.no_compile,
        "--recipe": arm.config.recipe,
        "machine": f"{world.size} x {device}, {platform.machine()}, torch {torch.__version__}",
        "code": code_fingerprint(),
    }


def arm_id(arm: Setup, world: World) -> str:
    return fingerprint(trials.identity(arm) | conditions(arm, world) | {"--seed": None})


def matching_steps(settings: CompareSettings, a: Setup, b: Setup, world: World) -> int:
    """The schedule must know B's length in advance, so equal time goes by a measured pace, not by a stopwatch."""
    if settings.equal == "nothing":
        return b.plan.horizon.steps
    if settings.equal == "flops":
        cost_a, cost_b = (trials.flops(arm) / arm.plan.horizon.steps for arm in (a, b))
    else:
        cost_a, cost_b = paces(settings, a, b, world)
    return max(1, round(a.plan.horizon.steps * cost_a / cost_b))


def paces(settings: CompareSettings, a: Setup, b: Setup, world: World) -> list[float]:
    """Seconds a step. They are stored: measured again, they would make other trials of a resumed comparison."""
    path = settings.home / "trials" / f"pace-{fingerprint([arm_id(a, world), arm_id(b, world)])}.json"
    with trials.our_turn(path, world):
        if not world.on_main(path.exists):
            seconds = []
            for name, arm in (("A", a), ("B", b)):
                say(f"\nTiming {name}'s steps.")
                trials.clear_the_bench(arm, world)
                seconds.append(seconds_per_step(scratch_run(arm, world)))
            world.on_main(lambda: write_record(path, "experiment", {"seconds": seconds}))
        return world.on_main(lambda: read_record(path, "experiment", "Delete it to time the arms again."))["seconds"]


def describe(arm: Setup, outcomes: list[Outcome], world: World) -> dict[str, Any]:
    if arm.config.fp8 and not all(outcome.fp8 for outcome in outcomes):
        say("warning: --fp8 was not used in every run that asked for it: it failed here, or was slower.")
    return {
        "id": arm_id(arm, world),
        "steps": arm.plan.horizon.steps,
        "tokens": arm.plan.horizon.tokens,
        "flops": trials.flops(arm),
        "runs": [asdict(outcome) for outcome in outcomes],
    }


def report(settings: CompareSettings, seeds: range, arms: dict[str, dict[str, Any]]) -> None:
    a, b = ([run["val_bpb"] for run in arm["runs"]] for arm in arms.values())
    judgement = judge(a, b, settings.margin)
    result = asdict(judgement) | {
        "confidence": CONFIDENCE,
        "margin": settings.margin,
        "equal": settings.equal,
        "seeds": list(seeds),
        "both": settings.both,
        **{name: {"flags": getattr(settings, name), **arm} for name, arm in arms.items()},
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    ledger = settings.home / "ledger.jsonl"
    append_to_ledger(ledger, result)
    if settings.json:
        write_record(settings.json.resolve(), "experiment", result)

    def seconds(arm: dict[str, Any]) -> str:
        times = [run["training_seconds"] for run in arm["runs"] if run["training_seconds"]]
        return f"{sum(times) / len(times):,.1f}" if times else ""

    rows = [
        [f"seed {seed}", *("diverged" if s is None else f"{s:.5f}" for s in (x, y)), f"{y - x:+.5f}" if x and y else ""]
        for seed, x, y in zip(seeds, a, b, strict=True)
    ]
    rows.append(["steps", *(f"{arm['steps']:,}" for arm in arms.values())])
    rows.append(["FLOPs", *(f"{arm['flops']:.3e}" for arm in arms.values())])
    rows.append(["seconds", *map(seconds, arms.values())])
    print_table(["", "A", "B", "B - A"], rows)
    if judgement.interval:
        low, high = judgement.interval
        print(f"difference: {judgement.difference:+.5f} bits per byte")
        print(f"interval: {low:+.5f} to {high:+.5f} ({CONFIDENCE:.0%})")
    print(f"verdict: {judgement.verdict} ({judgement.reason})")
    rivals = {entry["b"]["id"] for entry in read_ledger(ledger) if entry["a"]["id"] == arms["a"]["id"]}
    if len(rivals) > 1:
        say(
            f"{len(rivals)} changes have met this baseline. The best of many is partly luck: retest it on a new --seed."
        )
