"""Sending saves to the remote while training goes on.

One save is under way at a time, in two phases: each rank's thread sends its own file, and then rank 0's sends
`state.json`, which makes it count. The trainer's vote after each micro-batch tells all ranks when a phase is over,
so no step waits for the store. Saves that come and go meanwhile are skipped.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nanochat.remote.lease import Lease, LeaseLost
from nanochat.remote.run_copy import RunCopy
from nanochat.remote.store import Store
from nanochat.runtime.console import say
from nanochat.runtime.errors import RunError
from nanochat.runtime.saves import read_save, save_record
from nanochat.runtime.world import World
from nanochat.train.saver import Saver

RETRY_SECONDS = 10
QUIET_SECONDS = 300  # between two warnings


def open_copy(url: str, folder: Path, world: World) -> RunCopy:
    store = world.on_each(lambda: Store(url))
    return RunCopy(store, folder, world.on_main(lambda: Lease.last_held(store, folder)))


class Uploader:
    """Every rank must make the same calls. With no `copy` it has nothing to do."""

    def __init__(self, copy: RunCopy | None, world: World, saver: Saver) -> None:
        self._copy, self._world, self._saver = copy, world, saver
        self._resumable = saver.steps  # any later save that the remote holds was found damaged
        self._sent: list[int] = []  # the steps that the remote holds
        self.in_use: list[int] = []  # the step that is under way
        self._work: Future[Any] | None = None
        self._then: Callable[[list[Any]], None] = lambda results: None
        self._known = False  # whether we have asked what the remote holds
        self._failures, self._retry_at, self._quiet_until = 0, 0.0, 0.0

    @property
    def busy(self) -> bool:
        """On this rank."""
        return not (self._work is None or self._work.done()) or time.monotonic() < self._retry_at

    @property
    def failing(self) -> bool:
        return self._failures > 0

    def advance(self) -> bool:
        """Call it when no rank is busy. Returns whether anything is left to do."""
        if self._copy is None:
            return False
        if self._work is not None:
            work, self._work = self._work, None
            outcomes = self._world.gather(describe(work))
            if error := next((each for each in outcomes if isinstance(each, RunError)), None):
                self._fail(error)
                return True
            self._then(outcomes)
        if self._work is None:
            self._begin(self._copy)
        return self._work is not None

    def _begin(self, copy: RunCopy) -> None:
        unsent = [step for step in self._saver.steps if step not in self._sent]
        if not self._known:
            self._start(lambda: self._ask(copy) if self._world.is_main else None, self._learn)
        elif unsent:
            # The newest matters most. But the one from before the decay would never get its turn on a slow store.
            lasting = [step for step in unsent if step == self._saver.decay_start]
            self.in_use = [step := (lasting or unsent)[-1]]
            self._start(lambda: self._send_parts(copy, step), lambda records: self._commit(copy, step, records))

    def _ask(self, copy: RunCopy) -> list[int]:
        copy.send_settings()
        return copy.steps()

    def _learn(self, results: list[Any]) -> None:
        self._known, self._sent = True, [step for step in results[0] if step in self._resumable]

    def _send_parts(self, copy: RunCopy, step: int) -> dict[str, Any]:
        record, world = read_save(copy.save(step)), self._world
        if world.is_main:
            copy.send_best()
        copy.send_parts(step, range(world.rank, record["ranks"], world.size))
        return record

    def _commit(self, copy: RunCopy, step: int, records: list[dict[str, Any]]) -> None:
        record = records[0]
        if "checksums" in record:  # each disk knows those of its own files
            record["checksums"] = {name: value for each in records for name, value in each["checksums"].items()}
        data, newest = json.dumps(save_record(record), indent=1).encode() + b"\n", max(self._saver.steps)

        def kept(steps: list[int]) -> list[int]:
            return self._saver.kept(each for each in steps if each <= newest)  # a later one was found damaged

        def note(_: object) -> None:
            self._sent, self.in_use = self._saver.kept([*self._sent, step]), []
            if self._failures:
                say(f"The remote answers again, and holds step {step}.")
            self._failures = 0

        self._start(lambda: copy.commit(step, data, kept) if self._world.is_main else None, note)

    def _start(self, work: Callable[[], Any], then: Callable[[list[Any]], None]) -> None:
        """In a thread that cannot keep a failed process from ending."""
        self._work, self._then = (future := Future[Any]()), then

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    def _fail(self, error: RunError) -> None:
        if isinstance(error, LeaseLost):
            error.echo = not self._world.is_main
            raise error
        self.in_use, self._failures, self._retry_at = [], self._failures + 1, time.monotonic() + RETRY_SECONDS
        self._warn(f"{error} It holds {self._held()}, and we keep trying.")

    def _held(self) -> str:
        return f"step {self._sent[-1]}" if self._sent else "no save that we know of"

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            say(f"warning: {message}")
            self._quiet_until = time.monotonic() + QUIET_SECONDS

    def note_lag(self, step: int) -> None:
        """As the save of `step` begins."""
        if self.in_use and not self._failures:
            behind = step - max(self._sent, default=0)
            self._warn(f"the remote is slow, and skips saves. It holds {self._held()}, {behind:,} steps behind.")

    def finish(self) -> None:
        """Waits until the remote has every kept save. After a signal, a failure ends the wait."""
        if (copy := self._copy) is None:
            return
        say(f"Sending the results to {copy.store.url}.")
        self._failures, self._retry_at, self._quiet_until = 0, 0.0, 0.0
        while True:
            busy, signalled = self._world.any(self.busy, self._world.stop_signal is not None)
            if self._failures and signalled:
                return say("warning: the last save is only on this machine. Run the same command here to send it.")
            if busy:
                time.sleep(0.02)
            elif not self.advance():
                break
        self._failures = 0
        self._saver.prune()

    def send_models(self) -> None:
        """After a stop. They can be written again from the save, so a failure is not worth a wait."""
        if (copy := self._copy) is not None and not self._failures:
            try:
                self._world.on_main(copy.send)
            except RunError as error:
                say(f"warning: the unfinished model was not sent: {error}")


def describe(work: Future[Any]) -> Any:
    """Its result, or its failure in a form that other ranks can be told."""
    error = work.exception()
    return work.result() if error is None else error if isinstance(error, RunError) else RunError(f"{error}.")
