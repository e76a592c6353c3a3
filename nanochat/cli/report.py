"""`nanochat report`: sum up a workspace, finished or not, in `DIR/report.html`."""

from dataclasses import dataclass

from nanochat.report.cost_breakdown import break_down_costs
from nanochat.report.figures import dollars
from nanochat.report.leaderboard import judge
from nanochat.report.workspace import read_workspace
from nanochat.runtime.console import duration, is_main_process, printable, say
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.files import write_text
from nanochat.runtime.settings import RemoteSettings, require_positive

HIGHEST_PRICE = 10**6


@dataclass(frozen=True, kw_only=True)
class ReportSettings(RemoteSettings):
    price: float | None = None
    """Dollars a GPU-hour. By default a listed price for the GPUs on record, marked as assumed; none for a CPU."""


def main(settings: ReportSettings) -> None:
    require_positive(settings, "price", or_zero=True)
    require((settings.price or 0) <= HIGHEST_PRICE, f"--price is dollars a GPU-hour, at most {HIGHEST_PRICE:,}.")
    require(settings.dir.is_dir(), f"There is no workspace at {settings.dir}. Name yours with --dir.")
    path = settings.dir / "report.html"
    require(not path.is_dir(), f"{path} is a folder. Move it away.")
    if not is_main_process():
        return
    from nanochat.report.page import render  # matplotlib takes a while

    workspace = read_workspace(settings.dir)
    bill = break_down_costs(workspace, settings.price)
    verdicts = [verdict for run in workspace.runs if (verdict := judge(run, bill))]
    page = render(workspace, bill, verdicts)
    try:
        if not (path.exists() and path.read_text(encoding="utf-8", errors="replace") == page):
            write_text(path, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Mend that, or report on a copy.") from None

    for problem in workspace.problems:
        say(f"warning: {printable(problem)}")
    if bill.items:
        cost = dollars(bill.dollars(bill.gpu_seconds))
        say(f"{duration(bill.seconds)} in all, {'not priced:' if bill.price is None else f'{cost} at'} {bill.basis}.")
    print(path)
    for verdict in verdicts:
        if verdict.row:
            say(f"{verdict.run} qualifies for dev/LEADERBOARD.md, with this row:")
            print(printable(verdict.row))
        else:
            say(printable("\n  ".join([f"{verdict.run} has no leaderboard row yet.", *verdict.lacking])))
