"""REHEARSE=1: the run's own model, kernels and software go through every stage, for a few steps each.

It works in DIR/.rehearsal and in REMOTE/.rehearsal, and deletes both. What stays is what the real run can use, the
downloads and the compiler's cache, and one file that says what happened.
"""

import json
import shutil
from contextlib import suppress
from statistics import median
from typing import Any

from nanochat.costs.job import stage_hours, traffic_cost
from nanochat.costs.quotes import load_prices
from nanochat.pipeline.dial import Dial, launch
from nanochat.pipeline.stages import Pipeline, words
from nanochat.remote.lease import as_record
from nanochat.remote.store import Store
from nanochat.runtime.console import RunError, dollars, positive_variable, print_section, say, span
from nanochat.runtime.files import remove, write_record
from nanochat.runtime.logbook import entry_files
from nanochat.runtime.workspace import CONFIG, METRICS, read_metrics
from nanochat.train.recipes import RECIPE_GPUS

FOLDER, DOWNLOADS, RESULT = ".rehearsal", ".downloads", "rehearsal.json"
STEPS, WARM_AFTER = 6, 2  # the first step of each of the two attempts compiles the optimizer
SHARDS, SFT_STEPS, EXAMPLES = 2, 2, 2
NO_WANDB = "--wandb="
CONVERSATIONS = "gsm8k", "identity"  # the whole mixture takes one process minutes to tokenize


class Rehearsal:
    def __init__(self, dial: Dial) -> None:
        self.dial, self.folder = dial, dial.workspace / FOLDER
        self.pipeline, self.log = Pipeline(self.folder / "workspace"), self.folder / "log"
        self.given = dial.text("NANOCHAT_REMOTE")
        self.remote = (
            f"{self.given.rstrip('/')}/{FOLDER}" if self.given else (self.folder.absolute() / "remote").as_uri()
        )

    @property
    def batch(self) -> int:
        return self.dial.job.horizon.batch if self.dial.device_type == "cuda" else self.dial.ranks * self.dial.context

    def command(self, stage: str, *flags: str) -> list[str]:
        """No flag of the user's can point it at the real run's folders. Only pretraining meets the remote."""
        if stage == "doctor":
            place = words(dir=self.dial.workspace)
        else:
            workspace = self.dial.workspace if stage == "fetch" else self.pipeline.workspace
            place = [*words(dir=workspace), f"--remote={self.remote if stage == 'pretrain' else ''}"]
        return self.pipeline.command(stage, *flags, *self.shortening(stage), *place)

    def shortening(self, stage: str) -> list[str]:
        dial = self.dial
        bundle = words(bundle=dial.text("BUNDLE") or dial.workspace / "eval_bundle")  # where `fetch` puts it
        match stage:
            case "doctor":
                return words(json=self.folder / "doctor.json")
            case "data":
                return words(shards=min(SHARDS, dial.corpus()["shards"] or SHARDS))
            case "pretrain":
                # With a decay from the first step on, no save is kept from before it, and one fewer is sent.
                length = words(num_iterations=STEPS, warmdown_ratio=1, total_batch_size=self.batch)
                return [*length, *bundle, *words(eval_tokens=self.batch, core_metric_max_per_task=1), NO_WANDB]
            case "core":
                return [*bundle, *words(max_per_task=EXAMPLES)]
            case "sft":
                length = words(num_iterations=SFT_STEPS, total_batch_size=self.batch, eval_tokens=self.batch)
                return [*length, *words(data=dial.words("SFT_DATA") or CONVERSATIONS), NO_WANDB]
            case "chatcore":
                return words(max_per_task=EXAMPLES)
        return []

    def begin(self) -> None:
        remove(self.folder)
        self.folder.mkdir(parents=True)
        say(f"This is a rehearsal: {STEPS} steps of the real model, through every stage. Its model is thrown away.")

    def clear_the_remote(self) -> None:
        store = Store(self.given) if self.given else None
        if store and store.folder:
            shutil.rmtree(store.folder / FOLDER, ignore_errors=True)
        elif store:
            for key in store.sizes(FOLDER):
                store.delete(f"{FOLDER}/{key}")

    def run(self, command: list[str]) -> int:
        if command[0] == "pretrain":
            return self.stop_and_resume(command)
        variables = {"NANOCHAT_KEEP_DOWNLOADS": str(self.dial.workspace / DOWNLOADS)}
        return launch(self.dial, command, variables, self.log)

    def stop_and_resume(self, command: list[str]) -> int:
        run, quietly = self.pipeline.base, {"NANOCHAT_QUIET_STOP": "1"}
        if (code := launch(self.dial, [*command, "--max-minutes", "1e-9"], quietly, self.log)) != 3:  # after one step
            return code or 1
        first_step = read_metrics(run / METRICS)[:1]
        say("\nThe run's work is deleted here, as if the node were lost. It must now resume from the remote.")
        for path in [path for path in run.iterdir() if path.name not in (CONFIG, "kernels.json")]:  # timing is slow
            remove(path)
        if code := launch(self.dial, command, log=self.log):
            return code
        lines = read_metrics(run / METRICS)
        if lines[:1] != first_step:
            raise RunError(f"The run began afresh: {self.remote} did not keep its save. See the warnings above.")
        asked = {"val_bpb": self.dial.pretraining.eval_every, "core": self.dial.pretraining.core_metric_every}
        for key, every in asked.items():
            if every > 0 and not any(key in line for line in lines):
                raise RunError(f"Pretraining could not measure {key}. See the warning above.")
        return 0

    def forecast(self) -> dict[str, Any]:
        dial, job = self.dial, self.dial.job
        lines = [line for line in read_metrics(self.pipeline.base / METRICS) if "loss" in line]
        speed = median(line["tokens_per_second"] for line in lines[WARM_AFTER:])
        on_gpus, training = dial.device_type == "cuda", job.horizon.tokens / speed / 3600
        price = positive_variable(dial.environment, "PRICE", load_prices().default.price if on_gpus else 0)
        stages = {name: hours for name, (hours, _) in stage_hours(job, training, dial.ranks).items()}
        return {
            "ranks": dial.ranks,
            "step_tokens": self.batch,
            "step_seconds": self.batch / speed,
            "tokens_per_second": speed,
            "stage_hours": stages,
            "whole_hours": sum(stages.values()),
            "price": price or None,
            "whole_cost": sum(stages.values()) * dial.ranks * price + traffic_cost(job, training) if price else None,
        }

    def end(self, code: int) -> None:
        """Also after a failure, which is when the file is worth most."""
        if not self.folder.exists():
            return
        forecast, path = self.forecast() if code == 0 else None, self.dial.workspace / RESULT
        pipeline = self.pipeline
        records = [*self.folder.glob("*.json"), *pipeline.base.glob("*.json"), *pipeline.chat.glob("*.json")]
        fields = {
            "exit_code": code,
            "forecast": forecast,
            "commands": [json.loads(entry.read_bytes()) for entry in entry_files(pipeline.workspace)],
            "records": {str(file.relative_to(self.folder)): json.loads(file.read_bytes()) for file in records},
            "metrics": {run.name: read_metrics(run / METRICS) for run in (pipeline.base, pipeline.chat)},
            "log": self.log.read_text(errors="replace").splitlines() if self.log.exists() else [],
        }
        write_record(path, "rehearsal", fields)
        remove(self.folder)
        with suppress(RunError):  # the next rehearsal deletes what is left
            self.clear_the_remote()
            if self.given and self.dial.text("ON_EXIT"):  # which may take the disk away
                store = Store(self.given)
                if not store.exists(RESULT) or as_record(store.read(RESULT), "rehearsal"):
                    store.write(RESULT, path.read_bytes())
        if forecast:
            self.show(forecast)
        print(f"The rehearsal {'failed' if code else 'passed'}. Please send us {path}. It holds no keys.")

    def show(self, forecast: dict[str, Any]) -> None:
        job, ranks, hours = self.dial.job, forecast["ranks"], forecast["stage_hours"]
        step = f"{forecast['step_tokens']:,} tokens on {ranks} x {self.dial.device_type}"
        speed = f"{step}: {forecast['tokens_per_second']:,.0f} tokens a second"
        print_section("\nMeasured", [("a step", f"{1000 * forecast['step_seconds']:,.0f} ms", speed)])
        reasons = {name: f"estimated: {reason}" for name, (_, reason) in stage_hours(job, 0, ranks).items()}
        reasons["pretraining"] = f"{job.horizon.steps:,} steps of {job.horizon.batch:,} tokens, at the measured speed"
        rows = [(name, span(hours[name]), reasons[name]) for name in hours]
        cost = forecast["whole_cost"]
        bill = f"{dollars(cost)} at {dollars(forecast['price'])} a GPU-hour, with a bucket's traffic" if cost else ""
        print_section(
            "Forecast for the whole run on this machine", [*rows, ("in all", span(sum(hours.values())), bill)]
        )
        if self.dial.device_type == "cuda" and ranks < RECIPE_GPUS:
            best = span(hours["pretraining"] * ranks / RECIPE_GPUS)
            print(f"On {RECIPE_GPUS} such GPUs, pretraining would take {best}, plus what their links add.")
