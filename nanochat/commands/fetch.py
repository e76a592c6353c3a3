"""`nanochat fetch`: download now what later stages would otherwise download while the GPUs wait."""

from dataclasses import dataclass
from pathlib import Path

from nanochat.commands.flags import DeviceFlags, WorkspaceFlags
from nanochat.commands.machine import open_machine
from nanochat.commands.sources import SourceFlags
from nanochat.evals.bundle import open_bundle
from nanochat.evals.chat import open_chat_tasks
from nanochat.kernels.choose import choose_kernels


@dataclass(frozen=True, kw_only=True)
class Config(WorkspaceFlags, SourceFlags, DeviceFlags):
    bundle: Path | None = None
    """Check this folder of CORE's data, and do not download it."""


def main(config: Config) -> None:
    bundle = open_bundle(config.dir, config.bundle)
    sources = config.sources()
    chat_tasks = open_chat_tasks((), config.task_data)
    with open_machine(config) as (world, dtype):
        choose_kernels(world, dtype, head_dim=128)  # trying FlashAttention 3 downloads it
    conversations = ", ".join(source.name for source in sources)
    print(f"Ready: CORE's {len(bundle.tasks)} tasks, ChatCORE's {len(chat_tasks)}, and {conversations}.")
