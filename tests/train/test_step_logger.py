"""What counts as training time."""

import itertools
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from nanochat.optim.plain import StepSettings
from nanochat.run import step_log
from nanochat.run.step_log import LossWatch
from nanochat.train.loop import Update
from tests.models import alone


def test_compiling_inside_a_step_is_reported_apart(tmp_path, monkeypatch):
    compiled = itertools.chain([2], itertools.repeat(9))  # seven seconds in the first step
    monkeypatch.setattr(step_log, "seconds_compiling", lambda: next(compiled))
    monkeypatch.setattr(step_log, "Instant", lambda device: SimpleNamespace(seconds_since=lambda earlier: 10))
    times = {"training_seconds": 0, "compile_seconds": 2}
    watch, gauge = LossWatch(9.0), MagicMock(**{"read.return_value": None})
    logger = step_log.StepLogger(tmp_path, alone(), 2, lambda _: 1, lambda *_: None, times, watch, gauge, None, list)
    for step in (1, 2):
        logger.record(Update(step, torch.ones(()), StepSettings(1, 0, 0), 8, {}))
    logger.catch_up()
    assert logger.times == {"training_seconds": 13, "compile_seconds": 9}


def test_the_compilers_clock_runs_only_while_it_compiles():
    function, before = torch.compile(lambda x: x + 1, backend="eager"), step_log.seconds_compiling()
    function(torch.ones(1))
    after = step_log.seconds_compiling()
    function(torch.ones(1))
    assert before < after == step_log.seconds_compiling()
