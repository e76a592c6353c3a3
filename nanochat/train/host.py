"""What training changes in the process that runs it. All is put back afterwards, since that may be a notebook."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nanochat.runtime.world import World


@contextmanager
def catch_stop_signals(world: World) -> Iterator[None]:
    """SIGTERM and Ctrl-C only leave a note. They often come twice, and a second must not spoil the save."""

    def note(number: int, frame: object) -> None:
        world.stop_signal = signal.Signals(number).name

    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a dropped SSH connection, without nohup
    with ExitStack() as restore:
        # Python lets only the main thread handle signals, and cannot put back a handler that C code installed.
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not None:
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector pauses one rank at a random step, and all wait for it. We collect at saves."""
    with ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        if not gc.get_freeze_count():  # so that collecting passes over all that exists by now
            gc.freeze()
            restore.callback(gc.unfreeze)
        yield
