"""The child process of `execution.py`: limit ourselves, run the program, and report how it ended.

It runs as a script that sees only the standard library.
"""

import json
import math
import os
import random
import signal
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

# Python announces what it is about to do (sys.addaudithook). These it may not do at all,
REFUSED = ("os.system", "os.exec", "os.fork", "os.posix_spawn", "subprocess.", "os.kill", "signal.", "socket.")
# and these only in the scratch folder. The number says how many of the event's first arguments are paths.
CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), 1),
    **dict.fromkeys(("shutil.rmtree", "sqlite3.connect"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def set_limits(orders: dict[str, Any]) -> None:
    """These hold even if our parent is killed."""
    import resource

    for kind, soft, hard in [
        (resource.RLIMIT_CPU, orders["cpu_seconds"], orders["cpu_seconds"] + 1),
        (resource.RLIMIT_AS, orders["memory_bytes"], orders["memory_bytes"]),
        (resource.RLIMIT_FSIZE, orders["output_bytes"], orders["output_bytes"]),
        (resource.RLIMIT_CORE, 0, 0),
    ]:
        with suppress(ValueError, OSError):  # the limit is lower already, or macOS declines; the parent still watches
            resource.setrlimit(kind, (soft, hard))
    signal.alarm(math.ceil(orders["wall_seconds"]) + 1)


def stay_in(scratch: str) -> None:
    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith(REFUSED):
            raise PermissionError(f"{event} is not allowed")
        count = bool(arguments[2] & WRITING) if event == "open" else CHANGES.get(event, 0)
        for path in arguments[:count]:
            if (
                not isinstance(path, int)
                and os.path.commonpath([scratch, os.path.realpath(os.fsdecode(path))]) != scratch
            ):
                raise PermissionError(f"{path} is outside the scratch folder")

    sys.addaudithook(check)


def main() -> None:
    orders = json.load(sys.stdin)  # which leaves nothing there for the program to wait on
    set_limits(orders)
    stay_in(os.path.realpath("."))
    random.seed(0)  # some tests draw their cases
    program = sys.modules["program"] = ModuleType("program")  # not __main__: a reply's demonstration is not run
    try:
        exec(compile(orders["source"], "program", "exec"), vars(program))
        sys.stdout.flush()
        verdict = orders["word"]
    except BaseException as error:  # SystemExit too
        verdict = f"{type(error).__name__}: {error}"
    os.write(orders["verdict"], verdict[:300].encode(errors="replace"))
    os._exit(0)  # without waiting for threads that the program left running


if __name__ == "__main__":
    main()
