from dataclasses import replace

import numpy as np
import pytest
import torch

from nanochat.model.attention import sdpa_attention
from nanochat.model.kernels import uncompiled
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.errors import RunError
from nanochat.train import microbatch_size
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.loop import train
from nanochat.train.microbatch_size import Sizing
from nanochat.train.schedule import FinetuneSchedule
from tests.models import FAST, alone, batch_of, random_model

ROWS = np.random.RandomState(0).randint(1000, size=(6, 17))


def set_up(dtype=torch.float32, **options):
    model = random_model(**options)
    return model, ShardedOptimizer(parameter_groups(model, Rates(), 0.1), alone(), dtype)


def trained(batch, size, kernels=FAST, steps=3, **options):
    model, optimizer = set_up(**options)
    updates = train(model, optimizer, lambda t: batch, FinetuneSchedule(steps), range(steps), alone(), kernels, size)
    return [float(update.loss) for update in updates if update], model


def test_micro_batches_without_a_supervised_token_change_nothing():
    mask = np.zeros((6, 16), dtype=bool)
    mask[2, :3] = mask[3] = True
    losses, model = trained(batch_of(ROWS, mask), 1)
    wanted_losses, wanted = trained(batch_of(ROWS[2:4], mask[2:4]), 2)
    assert losses == pytest.approx(wanted_losses, abs=1e-4)
    torch.testing.assert_close(model.head.weight, wanted.head.weight, atol=1e-4, rtol=0)


def test_a_step_without_any_supervised_token_stays_finite():
    losses, model = trained(batch_of(ROWS, np.zeros((6, 16), dtype=bool)), 3)
    assert losses == [0, 0, 0] and all(weight.isfinite().all() for weight in model.parameters())


def test_bf16_and_fp8_learn_as_fp32_does():
    def curve(dtype, fp8):
        return trained(batch_of(ROWS[:2]), 2, replace(FAST, fp8=fp8), 8, dtype=dtype, aspect_ratio=64)[0]

    exact, rough = curve(torch.float32, False), curve(torch.bfloat16, True)
    assert exact[-1] < exact[0] - 2
    assert curve(torch.bfloat16, False) == pytest.approx(exact, abs=0.1) and rough == pytest.approx(exact, abs=0.2)


def small_gpu(rows):
    def attention(q, k, v, window):
        if len(q) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return sdpa_attention(q, k, v, window)

    return replace(FAST, attention=attention, compile=lambda function: function)


def test_the_largest_device_batch_that_fits_is_found_and_leaves_no_trace():
    model, optimizer = set_up()
    assert (
        microbatch_size.fit_device_batch(model, optimizer, small_gpu(99), alone(), Sizing(64, 16, ceiling=32))[0] == 32
    )
    assert microbatch_size.fit_device_batch(model, optimizer, small_gpu(5), alone(), Sizing(64, 16))[0] == 4
    assert not any(bucket.gradients.any() for bucket in optimizer.buckets)


def test_less_memory_means_fewer_rows(monkeypatch):
    model, optimizer = set_up()
    sizes = []
    for memory in (2**40, 2**22, 0):
        monkeypatch.setattr(microbatch_size, "usable_memory", lambda device, memory=memory: memory)
        sizes.append(microbatch_size.fit_device_batch(model, optimizer, FAST, alone(), Sizing(64, 16))[0])
    assert sizes[0] == 64 > sizes[1] > sizes[2] == 1


def test_out_of_memory_says_what_to_set():
    model, optimizer = set_up()
    with pytest.raises(RunError, match="Set --device-batch-size 4"):
        microbatch_size.fit_device_batch(model, optimizer, small_gpu(5), alone(), Sizing(64, 16, 8))
    with pytest.raises(RunError, match="Lower --depth"):
        microbatch_size.fit_device_batch(model, optimizer, small_gpu(0), alone(), Sizing(64, 16))


def test_a_compiler_that_fails_on_the_real_model_is_dropped(capsys):
    def broken(function):
        raise RuntimeError("cannot lower this")

    _, kernels = microbatch_size.fit_device_batch(*set_up(), replace(FAST, compile=broken), alone(), Sizing(4, 16))
    assert kernels.compile is uncompiled and "cannot lower this" in capsys.readouterr().err


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_backout_moves_only_where_it_has_an_effect(depth):
    """Elsewhere it would wander on rounding noise, and the loss would leap whenever it passed 1."""
    start, tokens = random_model(depth, aspect_ratio=32), torch.from_numpy(ROWS)
    _, model = trained(batch_of(ROWS), 6, depth=depth, aspect_ratio=32)
    moved = bool(model.backout_weight != start.backout_weight)
    with torch.no_grad():
        before = start(tokens)
        start.backout_weight.fill_(-1.0)
        assert moved == (not torch.allclose(start(tokens), before, atol=1e-3)) == (depth == 3)
