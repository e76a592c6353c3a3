"""`nanochat doctor`: is this machine sound, and what will the recipe cost on it? Only a broken one exits non-zero."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from nanochat.cli.results import print_section
from nanochat.costs.job import Job, make_job
from nanochat.costs.prices import load_prices
from nanochat.costs.units import dollars, rounded
from nanochat.data.sources import canonical_name, is_on_hub
from nanochat.doctor.facts import DONE, Node, Rank
from nanochat.doctor.forecast import wire_bytes
from nanochat.doctor.speed import nvlink_pairs
from nanochat.doctor.verdict import Verdict, judge
from nanochat.runtime.console import printable, say, size
from nanochat.runtime.errors import RunError, require
from nanochat.runtime.files import require_writable, write_record
from nanochat.runtime.peaks import recognise_gpu
from nanochat.runtime.settings import WorkspaceSettings, require_positive
from nanochat.train.size_settings import SizeSettings

SECONDS = 100.0  # which leaves torchrun time to start and end within two minutes


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(WorkspaceSettings):
    recipe: Literal["d22", "d24", "d22-fast"] = "d22"
    """The run to check the machine for."""
    source: str = "climbmix"
    """Its text, as for `nanochat data`."""
    shards: int | None = None
    """How many of ClimbMix's shards: 170."""
    device_type: Literal["cuda", "mps", "cpu"] | None = None
    """What to check. By default the best device present."""
    price: float | None = None
    """Dollars a GPU-hour. By default the listed price of an H100."""
    json: Path | None = None
    """Write the facts and the verdict to this file as well."""


def main(settings: DoctorSettings) -> None:
    deadline = time.monotonic() + SECONDS
    require_positive(settings, "shards", "price")
    require_writable(settings.json, "--json")
    job, source = make_job(SizeSettings(recipe=settings.recipe)), canonical_name(settings.source)
    known = source == "builtin" or is_on_hub(source) or Path(source).exists()
    require(known, f"--source {settings.source} does not exist. Give builtin, climbmix, hf:REPO, or a file or folder.")
    say("Examining this machine, for under two minutes.")
    from nanochat.doctor.examine import examine  # it loads torch, which counts against the deadline

    node = examine(settings.dir, source, settings.shards or job.shards, settings.device_type, job.model, deadline)
    if node is None:
        return  # if another rank failed first, torchrun would cut rank 0 short
    verdict = judge(node, job, settings.price)
    if not any(finding.part == "driver" for finding in verdict.findings):
        for rank in node.ranks:
            require(not rank.refused, rank.error or "")
    show(node, job, verdict, settings.price)
    if settings.json:
        expected = verdict.forecast
        record = {"verdict": verdict.word, "findings": [asdict(finding) for finding in verdict.findings]}
        figures = {key: expected and getattr(expected, key) for key in ("hours", "price", "cost")}
        write_record(
            settings.json.resolve(), "doctor", {**record, "recipe": settings.recipe, **figures, **asdict(node)}
        )
    if broken := [finding.part for finding in verdict.findings if finding.level == "broken"]:
        raise RunError(
            f"This machine cannot run {settings.recipe} as it is. See above: {', '.join(sorted({*broken}))}."
        )


def show(node: Node, job: Job, verdict: Verdict, price: float | None) -> None:
    print_section("Machine", [*machine_rows(node)])
    print_section("Devices", [("rank", "device", "memory", "NUMA", "products", "numbers"), *map(rank_row, node.ranks)])
    if links := [*link_rows(node.ranks, job)]:
        print_section("Links", links)
    for finding in verdict.findings:
        print(printable(f"{finding.level}, {finding.part}: {finding.problem}\n  {finding.remedy}"))
    print(f"Verdict: {verdict.word}.")
    if expected := verdict.forecast:
        listed = "" if price else f" (an H100's price in {load_prices().date}; give --price)"
        at = f", at {dollars(expected.price)} a GPU-hour{listed}" if expected.price else ""
        print(f"By estimate, {job.recipe}'s training steps take {expected.told()} here{at}.")


def machine_rows(node: Node) -> Iterator[tuple[str, str]]:
    host, space = node.host, node.workspace
    build = "ROCm" if host.rocm else f"CUDA {host.torch_cuda}" if host.torch_cuda else "no CUDA"
    yield "torch", f"{host.torch}, built with {build}"
    if host.driver:
        yield "driver", f"{host.driver}, for CUDA up to {host.driver_cuda}, with {host.gpus} GPUs"
    elif node.ranks[0].device_type == "cuda":
        yield "driver", "unknown: without NVML, the GPUs are judged by measurement alone"
    yield "compiler", host.compiler_fault or "works"
    shared = "" if host.shared_memory is None else f", {size(host.shared_memory)} free in /dev/shm"
    yield "host", f"{host.cores} cores, {size(host.memory)} of memory{shared}"
    yield "disk", f"{size(space.free)} free for {space.folder}, which holds {size(space.used)}"
    yield "data", f"{space.source}: {space.data}"


def rank_row(rank: Rank) -> tuple[str, ...]:
    gpu = recognise_gpu(rank.name)
    name = rank.name + (" (SXM)" if gpu and gpu.name == "H100" else "")
    speed = f"{rounded(rank.flops / 1e12)} TFLOP/s" if rank.flops else "-"
    speed += f", {rank.flops / gpu.peak_flops:.0%} of the peak" if gpu and rank.flops else ""
    numbers = {True: "right", False: "WRONG", None: "-"}[rank.products_right]
    numbers += "" if rank.stage == DONE else f" (stopped while {rank.stage})"
    numa = "-" if rank.numa_node is None else str(rank.numa_node)
    return str(rank.rank), name or "-", size(rank.memory) if rank.memory else "-", numa, speed, numbers


def link_rows(ranks: list[Rank], job: Job) -> Iterator[tuple[str, str]]:
    if pairs := nvlink_pairs(ranks):
        yield "NVLink", "{} of {} pairs".format(*pairs)
    first, count = ranks[0], len(ranks)
    scaled = f", scaled up from 1/{1 / first.traffic_share:.0f} of that" if first.traffic_share < 1 else ""
    for name, total, seconds in (
        ("reduce-scatter", job.gradient_bytes(count), first.reduce_scatter_seconds),
        ("all-gather", job.weight_bytes(count), first.all_gather_seconds),
    ):
        if seconds:
            speed = f"{size(wire_bytes(total, count) / seconds)}/s a rank"
            yield name, f"{seconds * 1000:,.0f} ms ({speed}) for a step's {size(total)}{scaled}"
