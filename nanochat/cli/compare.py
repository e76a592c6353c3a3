"""`nanochat compare`: train two sets of flags on the same seeds and the same budget, and say whether B beats A."""

from typing import Any

from nanochat.cli.trial_flags import attach_values, trial_flags
from nanochat.experiments.settings import CompareSettings
from nanochat.runtime.console import is_main_process, print_table


def rewrite_flags(words: list[str]) -> list[str]:
    return attach_values(words, "--a", "--b", "--both")


def main(settings: CompareSettings) -> None:
    settings.check()
    a = trial_flags(settings, {"--both": settings.both, "--a": settings.a})
    b = trial_flags(settings, {"--both": settings.both, "--b": settings.b})
    from nanochat.experiments.compare import compare

    result = compare(settings, a, b)
    if is_main_process():
        print_comparison(result)


def print_comparison(result: dict[str, Any]) -> None:
    arms, seeds = (result["a"], result["b"]), result["seeds"]
    a, b = ([run["val_bpb"] for run in arm["runs"]] for arm in arms)

    def seconds(arm: dict[str, Any]) -> str:
        times = [run["training_seconds"] for run in arm["runs"] if run["training_seconds"]]
        return f"{sum(times) / len(times):,.1f}" if times else ""

    rows = [
        [f"seed {seed}", *("diverged" if s is None else f"{s:.5f}" for s in (x, y)), f"{y - x:+.5f}" if x and y else ""]
        for seed, x, y in zip(seeds, a, b, strict=True)
    ]
    rows.append(["steps", *(f"{arm['steps']:,}" for arm in arms)])
    rows.append(["FLOPs", *(f"{arm['flops']:.3e}" for arm in arms)])
    rows.append(["seconds", *map(seconds, arms)])
    print_table(["", "A", "B", "B - A"], rows)
    if result["interval"]:
        low, high = result["interval"]
        print(f"difference: {result['difference']:+.5f} bits per byte")
        print(f"interval: {low:+.5f} to {high:+.5f} ({result['confidence']:.0%})")
    print(f"verdict: {result['verdict']} ({result['reason']})")
