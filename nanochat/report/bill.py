"""Time and dollars by stage, and the row in dev/LEADERBOARD.md that they may have earned.

A node is paid for by the minute, whatever runs on it. So the bill walks along the clock and charges each stretch
once, sharing it among the commands that ran in it. Every attempt counts, the killed and the overwritten too.
"""

import time
from itertools import pairwise

from nanochat.costs.quotes import load_prices, target_core
from nanochat.report.sharing import as_typed, eval_command
from nanochat.report.stored import STAGES, Command, StoredRun
from nanochat.runtime.hardware import recognise_gpu
from nanochat.runtime.logbook import HEARTBEAT_SECONDS

COMPUTING = (*STAGES, "eval")  # the other verbs prepare for these, while the GPUs wait
GPUS = 8
NEAR = 0.02  # four standard deviations of CORE between identical runs


class CostBreakdown:
    def __init__(self, commands: list[Command], price: float | None) -> None:
        on_gpus = [command for command in commands if command.device == "cuda"]
        self.price, self.basis = choose_price(commands, price)
        self.assumed = price is None and self.price is not None
        self.stages: dict[str, list[Command]] = {}
        for command in commands:
            stage = command.verb if command.run in ("", command.verb) else f"{command.verb} {command.run}"
            self.stages.setdefault(stage, []).append(command)
        self.gpu_seconds = dict.fromkeys(commands, 0.0)
        self.seconds = 0.0  # during which some command ran
        held = {each: gpus_held(each, on_gpus) if on_gpus or price is None else each.ranks for each in commands}
        for start, end in pairwise(sorted({edge for command in commands for edge in (command.start, command.end)})):
            if not (active := [command for command in commands if command.start <= start and end <= command.end]):
                continue
            self.seconds += end - start
            # Two runs side by side each have GPUs of their own. Everything else shares the node.
            computing = sum(held[each] for each in active if each.verb in COMPUTING and each.device == "cuda")
            claims = [held[command] for command in active]
            for command in filter(held.get, active):
                self.gpu_seconds[command] += (end - start) * max(computing, *claims) * held[command] / sum(claims)

    def gpu_hours(self, commands: list[Command] | None = None) -> float:
        return sum(self.gpu_seconds[each] for each in (self.gpu_seconds if commands is None else commands)) / 3600


def choose_price(commands: list[Command], given: float | None) -> tuple[float | None, str]:
    """Dollars a GPU-hour, and where that comes from or why there is none. Nothing is invented for a laptop."""
    names = {command.gpu for command in commands if command.device == "cuda"}
    if given is not None:
        return given, f"at ${given:g} a GPU-hour, from --price{'' if names else ', with each rank as one GPU'}"
    prices, kinds = load_prices(), {recognise_gpu(name) for name in names}
    if len(kinds) == 1 and (kind := kinds.pop()) and (offers := prices.of(kind.name)):
        return offers[0].price, f"at an assumed ${offers[0].price:g} a GPU-hour ({offers[0].name}, {prices.date})"
    if names:
        return None, f"not priced: no price is listed for {' with '.join(sorted(names))}"
    return None, "no bill, since no rented GPU is on record"


def gpus_held(command: Command, on_gpus: list[Command]) -> int:
    """A command that only prepares, on a machine with GPUs, keeps waiting those that the next one uses."""
    computing = [other for other in on_gpus if other.verb in COMPUTING]
    if command in computing:
        return command.ranks
    if not (computing and (command.has_gpus or command.device == "cuda")):
        return command.ranks if command.device == "cuda" else 0
    return next((other for other in computing if other.start >= command.start), computing[-1]).ranks


def is_covered(run: StoredRun) -> bool:
    """Whether the logbook has all of its training. A kill loses up to a heartbeat."""
    logged = sum(command.seconds + HEARTBEAT_SECONDS for command in run.commands)
    return bool(run.commands) and logged >= run.last("training_seconds")


# The leaderboard's rules are the checks here.


def is_contender(run: StoredRun) -> bool:
    """Not a run that is nowhere near, such as a laptop's."""
    is_near = "core" in run.scores and run.scores["core"].value > target_core() - NEAR
    return run.stage == "pretrain" and (on_the_node(run) or is_near)


def on_the_node(run: StoredRun) -> bool:
    return bool(run.commands) and all(
        (command.device, command.ranks, command.nodes) == ("cuda", GPUS, 1) and "H100" in command.gpu.split()
        for command in run.commands
    )


def what_is_lacking(run: StoredRun) -> list[str]:
    core, lacking = run.scores.get("core"), []
    if not run.finished:
        lacking.append("It is not finished.")
    elif run.number("--num-iterations") not in dict(run.curve("training_seconds")):
        lacking.append("Its metrics do not give the time of its last step.")
    if run.start:
        lacking.append("It started from another model, and not from scratch.")
    if run.settings.get("--branch"):
        lacking.append("It is a branch, so its time leaves out the steps before it began.")
    if not (core and core.whole and core.step == run.step):
        lacking.append(f"It needs all of CORE, uncapped, on the final model: {eval_command(run, 'core')}")
    elif core.value <= target_core():
        lacking.append(f"Its CORE of {core.value:.6f} is not above {target_core()}.")
    if not is_covered(run):
        return [*lacking, "The logbook does not cover all of its training, so its hardware and commit are unknown."]
    if not on_the_node(run):
        used = " and ".join(sorted({command.hardware for command in run.commands}))
        lacking.append(f"It must train on one node of {GPUS} H100s throughout, and had {used}.")
    commits = {command.commit for command in run.commands}
    if "" in commits:
        lacking.append("It did not run from a git checkout, so no commit names its code.")
    elif len(commits) > 1:
        lacking.append("The commit changed between its restarts.")
    if any(command.dirty for command in run.commands):
        lacking.append("Its checkout had changes that were not committed.")
    return lacking


def leaderboard_row(run: StoredRun, bill: CostBreakdown) -> str:
    last, hours, assumed = run.commands[-1], run.last("training_seconds") / 3600, " (assumed)" if bill.assumed else ""
    command = " ".join(as_typed(last, run.folder.parent).splitlines())
    cells = [
        time.strftime("%Y-%m-%d", time.gmtime(last.end)),
        f"{hours:.2f}",
        f"{run.scores['core'].value:.4f}",
        "not priced" if bill.price is None else f"${hours * GPUS * bill.price:.2f} at ${bill.price:g}{assumed}",
        last.commit[:10],
        "`" + command.replace("|", "\\|").replace("`", "'") + "`",
    ]
    return f"| {' | '.join(cells)} |"
