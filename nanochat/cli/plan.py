"""`nanochat plan`: what a run will take and cost, before anything is rented."""

from nanochat.cli.results import print_section
from nanochat.costs.settings import PlanSettings
from nanochat.runtime.console import is_main_process
from nanochat.runtime.files import write_record

LEFT_OUT = "storage, idle time and failed runs"
LEFT_OUT_OF_ANY = "attention over long contexts, experiments, failed runs, data, post-training, people and serving"


def main(settings: PlanSettings) -> None:
    from nanochat.costs.planner import make_estimate

    estimate = make_estimate(settings)
    if is_main_process():
        for title, rows in estimate.sections():
            print_section(title, rows)
        print(*estimate.remarks, f"Left out: {LEFT_OUT_OF_ANY if settings.params else LEFT_OUT}.", sep="\n")
        if settings.json:
            write_record(settings.json.resolve(), "plan", estimate.record())
