"""Head starts: work for a later stage, done on the part of a node that would be idle.

    compile          on the GPUs while the cores pack the text. It fills the compiler's cache for pretraining
    conversations    on one core while the GPUs pretrain. It packs SFT's rows

Nothing needs a head start, and nothing waits for one. It is ended when its time is up, and the stage then does what is
left, and names any fault. So a run comes to the same weights with or without.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nanochat.costs.plan_flags import SIZE_FLAGS
from nanochat.costs.planner import MACHINE_FLAGS
from nanochat.pipeline.dial import STOP_SIGNALS, Dial
from nanochat.pipeline.stages import words
from nanochat.run.finetune_settings import SFTSettings
from nanochat.runtime.console import say
from nanochat.runtime.files import atomic, require_space
from nanochat.runtime.workspace import OutputDir


@contextmanager
def head_start(name: str, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    """However the block ends, the process has ended too."""
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: sys.exit(3)))
        child = stack.enter_context(subprocess.Popen([sys.executable, "-m", "nanochat.pipeline", name], **streams))
        stack.callback(child.terminate)
        yield child


def compile_until_packed(dial: Dial, workspace: Path) -> None:
    run, rows = dial.pretraining, OutputDir(workspace / "rows", "rows")
    has_other_kernels = run.no_compile or run.no_triton or run.fp8_scaling  # than `plan` would try
    # A launcher may kill its ranks outright, and a kernel that was on trial would get the blame.
    if rows.finished or has_other_kernels or dial.text("LAUNCHER") or dial.text("RENDEZVOUS"):
        return
    say("Compiling the model while the text is packed.")
    with head_start("compile", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not rows.finished:
            time.sleep(0.1)


def compiling_command(dial: Dial) -> list[str]:
    """It builds the run's own model and optimizer, and takes a few steps on made-up rows."""
    given = words(**{name: getattr(dial.pretraining, name) for name in (*SIZE_FLAGS, *MACHINE_FLAGS)})
    rows = words(vocab_size=dial.vocab_size, max_seq_len=dial.context)
    device = words(device_type=dial.pretraining.device_type or dial.device_type)
    return ["plan", *given, *rows, *device, *words(measure=True, measure_seconds=1)]


def pack_conversations_ahead(dial: Dial, settings: SFTSettings) -> None:
    """Of the base model, which does not exist yet, the rows depend only on the tokenizer and the context."""
    import torch

    from nanochat.checkpoint import ModelFolder
    from nanochat.data.rows import workspace_tokenizer
    from nanochat.runtime.world import World
    from nanochat.tokenizer.bpe import Tokenizer
    from nanochat.train.sft_data import open_conversations, pack_conversations

    disk = dial.job.disk(0)
    require_space(settings.dir, disk.saves + disk.finetuning, "Packing conversations during pretraining")
    tokenizer, world = Tokenizer.load(workspace_tokenizer(settings.dir)), World(torch.device("cpu"))
    data = open_conversations(settings, ModelFolder(settings.model, dial.job.model, tokenizer, "", {}), {}, world)
    if not data.is_split:  # what is held out would depend on what the model has seen
        with atomic(data.packed_ahead(settings, tokenizer)) as partial:
            pack_conversations(data.training, tokenizer, data.sizes.context, settings.seed, partial, world)
