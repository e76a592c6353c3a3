"""Trials that really end their process, which takes itself for a lone GPU's."""

import os
import re
import subprocess
import sys

import pytest

from nanochat.kernels import crashes
from nanochat.kernels.choose import works
from nanochat.kernels.tuner import fastest
from nanochat.runtime.world import World
from tests.helpers import ROOT
from tests.models import alone

SCRIPT = """
import ctypes, os, signal, sys, time, torch
from nanochat.kernels.choose import works
from nanochat.runtime.world import World, join_world

def think(seconds):
    end = time.monotonic() + seconds
    for depth in range(10**6):
        nested(depth % 7)
        if time.monotonic() > end:
            return

def nested(depth):
    nested(depth - 1) if depth else time.sleep(0.013)

def stop_through_a_librarys_thread():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # as Python does while it starts the assembler
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
World.on_gpu = True
with join_world(torch.device("cpu"), stall_seconds=None if "thread" in sys.argv[1] else 0.5) as world:
    works(world, "the sound one", lambda: None)
    works(world, "the kernel", lambda: eval(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def a_gpu_with_no_past(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(World, "on_gpu", True)


def attempt(kernel):
    env = os.environ | {"WORLD_SIZE": "1"}
    return subprocess.run([sys.executable, "-c", SCRIPT, kernel], cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("ctypes.string_at(0)", ""),
        ("os._exit(1)", ""),
        ("time.sleep(600)", "rank 0 on .* stalled.* trying the kernel.* goes on without"),
        ("ctypes.PyDLL(None).sleep(600)", "Timeout"),  # with Python's lock held
    ],
)
def test_what_crashed_or_hung_is_not_tried_again(kernel, message, capsys):
    result = attempt(kernel)
    assert result.returncode and re.search(message, result.stderr), result.stderr
    assert works(alone(), "the sound one", lambda: None) and not works(alone(), "the kernel", sys.exit)
    assert f"crashed or hung on this machine. Delete {crashes.notes_folder()}" in capsys.readouterr().err
    assert fastest(alone(), "it", {"the kernel": sys.exit, "its twin": lambda: None}) == "its twin"


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    ["signal.raise_signal(signal.SIGTERM)", "signal.raise_signal(signal.SIGINT)", "stop_through_a_librarys_thread()"],
)
def test_a_stop_from_outside_is_not_held_against_the_kernel(stop):
    assert attempt(stop).returncode
    assert works(alone(), "the kernel", lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("work", ["think(4)", "world.on_each(lambda: time.sleep(8))"])
def test_long_work_that_moves_and_a_long_download_are_no_stall(work):
    result = attempt(work)
    assert result.returncode == 0, result.stderr


def test_a_trial_that_is_still_going_on_elsewhere_is_no_crash_and_a_failure_leaves_no_note():
    with crashes.on_trial(alone(), "the kernel"):
        assert works(alone(), "the kernel", lambda: None)
    assert not works(alone(), "the kernel", lambda: 1 / 0) and not list(crashes.notes_folder().iterdir())
