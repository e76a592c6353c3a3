"""What lies behind `open_run`: agreement between ranks, and how little of the package a plain run needs."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nanochat.kernels.cpu_products import PREFER_ONEDNN
from nanochat.runtime.console import UserError
from nanochat.runtime.world import World
from tests.helpers import ROOT, in_process
from tests.models import CPU
from tests.toy import fresh


def ranks_in_threads(size):
    """A rank that is left waiting gets a BrokenBarrierError."""
    barrier, values = threading.Barrier(size, timeout=10), [None] * size

    class Rank(World):
        def gather(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

    return [Rank(CPU, rank, size) for rank in range(size)]


@pytest.mark.parametrize("error", [UserError, KeyError])
@pytest.mark.parametrize("place", ["first", "on its disk", "between", "last"])
def test_a_rank_that_fails_anywhere_in_the_set_up_takes_all_with_it(place, error):
    worlds = ranks_in_threads(4)
    for world, disk in zip(worlds, ranks_in_threads(2) + ranks_in_threads(2), strict=True):
        world.same_disk = disk

    def set_up(world):
        def reach(now):
            if world.rank == 2 and now == place:
                raise error("no such file")

        with pytest.raises(Exception, match="no such file"), world.agreement():
            reach("first")
            world.on_each_disk(lambda: reach("on its disk"))
            reach("between")
            world.on_main(lambda: None)
            reach("last")
        return world.gather(world.rank)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(set_up, worlds)) == [[0, 1, 2, 3]] * 4  # they are still in step


def test_a_plain_run_runs_no_code_of_what_it_does_not_use(workspace):
    in_process(*fresh(workspace, "warm", 1))  # so that nothing is imported below
    called = set()

    def note(frame, event, argument):
        called.add(frame.f_code.co_filename)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        in_process(*fresh(workspace, "run", 2))
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    package = ROOT / "nanochat"
    files = sorted(path.relative_to(package).as_posix() for path in map(Path, called) if package in path.parents)
    unused = "remote/", "run/uploader", "run/branch", "run/migrate", "run/timing", "kernels/fp8", "model/lora"
    unused += "run/recovery", "run/pretrain_inputs", "data/pack.py"
    assert "train/loop.py" in files and not [file for file in files if file.startswith(unused)]
    assert len(files) <= 35 + PREFER_ONEDNN, " ".join(files)  # whose products have a file of their own
