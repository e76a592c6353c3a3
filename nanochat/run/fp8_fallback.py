"""What becomes of a run whose delayed fp8 scales keep failing: it goes on with dynamic scaling, or else without fp8.

The optimizer finds that out, on all ranks at the same step, from a history that is saved with it. So a resumed run
comes to the same verdict, and changes before its first step.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from nanochat.kernels.assembly import CompilerFailed, Sizing, fit, require_sound_gradients
from nanochat.kernels.choose import leave_out
from nanochat.kernels.fp8 import DynamicScaling
from nanochat.kernels.tuner import Tuner

if TYPE_CHECKING:
    from nanochat.run.trainer import Trainer


def change_to_dynamic_scaling(trainer: "Trainer", row_length: int) -> None:
    """It keeps more for the backward pass, and is other compiled code. So it is rehearsed and checked again."""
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
