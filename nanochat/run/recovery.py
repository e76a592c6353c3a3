"""How a run goes on after something has gone wrong: its folder is damaged, its reward function has failed, or fp8's
delayed scales keep failing. A run that goes well needs none of this.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nanochat.checkpoint import ModelFolder
from nanochat.kernels.assembly import CompilerFailed, Sizing, fit, require_sound_gradients
from nanochat.kernels.choose import leave_out
from nanochat.kernels.fp8 import DynamicScaling
from nanochat.kernels.tuner import Tuner
from nanochat.remote.run_copy import RunCopy, is_one_nodes_share
from nanochat.run.saves import HAS_SAVED, verify_save
from nanochat.runtime.console import NewerFormat, UserError, require, say
from nanochat.runtime.files import publish, read_record, remove, write_record
from nanochat.runtime.workspace import (
    CONFIG,
    DONE,
    EARLIER_METRICS,
    OutputDir,
    prune_saves,
    read_metrics,
    save_name,
    saved_steps,
)

if TYPE_CHECKING:
    from nanochat.run.trainer import Trainer

FAILED_REWARD = "a function that failed"  # stored for --reward, so that the run may go on with the mended one


def recover(run: OutputDir, copy: RunCopy | None) -> None:
    """For a folder that is not as it was left: a save is damaged, or a part is gone.

    Afterwards a finished run has its model, and the latest save of any other is whole.
    """
    states = run.folder / "state"
    prune_saves(states, saved_steps(states))
    shares = [step for step in saved_steps(states) if is_one_nodes_share(states / save_name(step))]
    if copy and shares and not run.finished:
        copy.fetch()  # which makes them whole, unless the other nodes' parts never arrived
        prune_saves(states, copy.whole_steps_here())
        remove(run.folder / HAS_SAVED)
    logged = max((line["step"] for line in read_metrics(run.folder / "metrics.jsonl")), default=0)
    if run.finished:
        reopen_if_the_model_is_lost(run.folder, logged, copy)
    elif saved_steps(states):
        fall_back_to_a_whole_save(states, copy)
    elif logged:
        require(
            not (run.folder / HAS_SAVED).exists(),
            f"{states} is empty, but this run had saved, and reached step {logged}. "
            "Put the saves back, or add --overwrite to start afresh.",
        )
        shutil.copyfile(run.folder / "metrics.jsonl", run.folder / EARLIER_METRICS)
        say(f"Starting over: step {logged} was reached, but there is no save. {EARLIER_METRICS} keeps its figures.")


def verify_or_fetch(states: Path, step: int, copy: RunCopy | None) -> None:
    try:
        verify_save(states / save_name(step))
    except UserError as error:
        if not (copy and step in copy.steps()):
            raise
        say(f"warning: fetching step {step} from the remote again. {error}")
        copy.fetch_save(step)
        verify_save(states / save_name(step))


def fall_back_to_a_whole_save(states: Path, copy: RunCopy | None) -> None:
    """Damaged saves are set aside and not deleted: the fault may be the disk's, and pass."""
    damaged: dict[int, UserError] = {}
    for step in reversed(saved_steps(states)):
        try:
            verify_or_fetch(states, step, copy)
        except NewerFormat:
            raise
        except UserError as error:
            damaged[step] = error
            continue
        for later, damage in damaged.items():
            publish(states / save_name(later), states / f"damaged_{later:06}")
            say(f"warning: falling back to step {step}, since step {later} cannot be used. {damage}")
        return
    raise next(iter(damaged.values()))


def reopen_if_the_model_is_lost(folder: Path, last_step: int, copy: RunCopy | None) -> None:
    """The trainer then finds no step left to take, and writes the model from the final save."""
    model, final = folder / "model", folder / "state" / save_name(last_step)
    try:
        ModelFolder.open(model)
        return
    except NewerFormat:
        raise
    except UserError as error:
        damage = str(error) if model.exists() else f"{model} is gone."
    if copy and not final.exists() and last_step in copy.steps():
        copy.fetch_save(last_step)
    remedy = "Add --overwrite to train anew."
    if copy and model.exists():
        remedy = f"Move {model} away, and the remote's copy is fetched."
    require(final.exists(), f"{damage} So is the final save, from which it could be written. {remedy}")
    verify_save(final)
    if model.exists():  # someone may have changed it on purpose
        publish(model, folder / "model_damaged")
    remove(folder / DONE)
    say(f"{model} is missing or damaged. Writing it again from {final}.")


def store_reward(folder: Path, name: str) -> None:
    record = read_record(folder / CONFIG, "run", "")
    record["settings"]["--reward"] = name
    write_record(folder / CONFIG, "run", record)


def change_to_dynamic_scaling(trainer: "Trainer", row_length: int) -> None:
    """Or else to no fp8 at all. It keeps more for the backward pass, and is other compiled code. So it is rehearsed
    and checked again.

    The optimizer finds that its scales fail on all ranks at the same step, from a history that is saved with it. So a
    resumed run comes to the same verdict, and changes before its first step."""
    model, world, size = trainer.model, trainer.world, trainer.device_batch_size
    reason = f"values of {', '.join(trainer.unfit_layers)} keep saturating or underflowing."
    leave_out(world, "delayed scaling", f"{reason} From step {trainer.step} on, fp8 uses the slower dynamic scaling.")

    def change_to(fp8: DynamicScaling | None) -> None:
        trainer.kernels = replace(trainer.kernels, fp8=fp8)
        trainer.device_batch_size = fit(
            trainer.kernels, model, trainer.optimizer, world, Sizing(size, row_length), size
        )
        if world.on_gpu:
            require_sound_gradients(model, trainer.kernels, world, (trainer.device_batch_size, row_length))

    try:
        change_to(DynamicScaling())
    except CompilerFailed as failure:
        leave_out(world, "fp8", f"with dynamic scaling, {failure}")
        change_to(None)
    if world.on_gpu:
        Tuner(world, trainer.settings.folder / "kernels.json").save(trainer.kernels, trainer.device_batch_size)
