import pytest
import torch
from torch._functorch import config as partitioner

from dev.h100_trace import recipe_plan, trace_step
from nanochat.cli.verbs import parse_flags
from nanochat.model.gpt import GPT
from nanochat.train.groups import Rates
from nanochat.train.hyperparams import Plan
from nanochat.train.schedule import FinetuneSchedule, PretrainSchedule


@pytest.mark.parametrize(
    ("recipe", "parameters", "steps", "batch"),
    [
        ("d22", 1_423_082_610, 5312, 2**20),
        ("d24", 1_384_122_122, 5568, 2**20),
        ("d22-fast", 1_375_503_474, 9841, 2**19),
    ],
)
def test_the_published_counts(recipe, parameters, steps, batch):
    plan = recipe_plan(recipe)
    with torch.device("meta"):
        weights = dict(GPT(plan.model).named_parameters())
    assert sum(weight.numel() for weight in weights.values()) == parameters
    assert (plan.horizon.steps, plan.horizon.batch) == (steps, batch)
    multiplied = sum(w.numel() for name, w in weights.items() if name.endswith((".weight", "smear_gate")))
    windows = 2048 * 6 + 512 * (plan.model.depth - 6)
    assert plan.model.flops_per_token == 6 * multiplied + 12 * plan.model.width * windows
    assert recipe != "d24" or plan.model.flops_per_token == 4_775_225_616


def horizon(*flags):
    config = parse_flags("pretrain", list(flags)).resolved()
    return Plan.derive(config, config.model_config(32_768, 2048), 2048).horizon


def test_what_is_given_beats_what_is_derived():
    assert (horizon("--depth=12").batch, horizon("--depth=12").decay_scale) == (2**19, 1)
    assert horizon("--recipe=d24", "--target-flops=1e19").steps == round(1e19 / 4_775_225_616 / 2**20)
    assert horizon("--recipe=d24", "--target-flops=1e19", "--num-iterations=7").steps == 7
    assert horizon("--depth=24", "--target-param-data-ratio=8", "--num-iterations=-1").steps == 5568


def test_the_finetuning_schedule():
    schedule = FinetuneSchedule(1000)
    assert [schedule(t).rate_scale for t in (0, 500, 750, 999)] == pytest.approx([0.8, 0.8, 0.4, 0.0016])
    assert [schedule(t).momentum for t in (0, 150, 300, 999)] == pytest.approx([0.85, 0.9, 0.95, 0.95])
    assert schedule(0).decay_scale == 0


def test_a_schedule_without_warmup_or_warmdown():
    assert {PretrainSchedule(5, 0, 0.0)(t).rate_scale for t in range(5)} == {1}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_d22_step_traces_as_on_eight_h100s(compiled):
    with partitioner.patch(aggressive_recomputation=True):  # as a run on the CPU leaves it
        trace = trace_step("d22", compiled)
    micro_batches, layers, loss_chunks = 2, 22, 8
    assert trace.calls["_flash_attention_forward"] == trace.calls["_flash_attention_backward"] == micro_batches * layers
    assert trace.calls["_scaled_mm"] == micro_batches * 3 * (6 * layers + loss_chunks)
    assert trace.calls["amax"] == (6 * layers + 1) + micro_batches * 2 * (6 * layers + loss_chunks) or compiled
    assert not trace.calls["_local_scalar_dense"] and not trace.calls["nonzero"]  # nothing waits for the GPU
    assert len(trace.traffic) == 2
    assert not compiled or 75e9 < trace.peak_bytes < 79e9  # the docs say 77.0


@pytest.mark.slow
@pytest.mark.parametrize(("reduce_in_bf16", "share"), [(False, 0.85), (True, 0.66)])
def test_d24_moves_fewer_bytes_than_upstreams(reduce_in_bf16, share):
    assert 0.95 * share < sum(trace_step("d24", False, reduce_in_bf16).traffic.values()) / 8.46e9 <= share


def test_only_small_batches_get_other_defaults_and_a_given_flag_keeps_its_meaning():
    def plan(batch, *flags):
        config = parse_flags(
            "pretrain", [f"--total-batch-size={batch}", "--depth=4", "--num-iterations=400", *flags]
        ).resolved()
        return Plan.derive(config, config.model_config(8192, 512), 512)

    for batch in (2**17, 2**20):
        assert (plan(batch).rates, plan(batch).schedule.warmup_steps) == (Rates(0.008, 0.3, 0.5, 0.02, 0.28), 40)
    assert plan(2**17 - 512).rates.matrix_lr == pytest.approx(0.02, rel=0.01)
    small, given = plan(4096), plan(4096, "--matrix-lr=0.02", "--weight-decay=0", "--warmup-steps=0")
    assert small.rates.matrix_lr * small.horizon.batch_scale == pytest.approx(0.025)
    assert plan(4096, "--num-iterations=1600").rates.matrix_lr == pytest.approx(small.rates.matrix_lr / 2)
    assert (given.rates.matrix_lr, given.rates.weight_decay, given.schedule.warmup_steps) == (0.02, 0, 0)
    assert given.horizon == small.horizon and given.rates.embedding_lr == small.rates.embedding_lr > 0.3
