"""What a run shows of its insides, the alarms that it raises, and the way back that they give."""

import json
import math
import random
import re
import shlex
import signal
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nanochat.cli.verbs import parse_flags
from nanochat.kernels import inspection
from nanochat.kernels.accelerate import accelerate
from nanochat.kernels.assembly import make_optimizer
from nanochat.kernels.inspection import LayerGauge
from nanochat.model.config import build_model
from nanochat.model.lora import add_adapters
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.run import pretrain_inputs
from nanochat.run.branch import running_command_with
from nanochat.run.pretrain_inputs import Yardstick, yardstick_for
from nanochat.run.step_log import LossWatch, RewardWatch
from nanochat.runtime.console import RunError, Stopped
from nanochat.runtime.logbook import open_entry
from nanochat.runtime.world import World
from nanochat.train.hyperparams import LearningRates, PretrainSchedule, parameter_groups
from nanochat.train.loop import train
from nanochat.train.pretrain import Setup
from nanochat.train.recipes import REFERENCE
from tests import helpers
from tests.helpers import in_process, metrics
from tests.kernels.fp8_models import delayed
from tests.models import FAST, alone, batch_of, random_model
from tests.toy import before_step, fresh, onward, saves, weights_bytes
from tests.train.test_recipes import recipe_plan

ROWS = np.random.RandomState(0).randint(120, size=(4, 17))
EXAMPLE = ROWS[0].tolist()


def steps_of(model, count, kernels=FAST, measured=True, dtype=torch.float32, world=None):
    """Yields the optimizer, the gauge and the update, after each step."""
    world = world or alone()
    optimizer = make_optimizer(parameter_groups(model, LearningRates()), world, dtype, kernels, False)
    gauge, fast = LayerGauge(model, optimizer, lambda: EXAMPLE), accelerate(model, kernels)
    for step in range(count):
        if measured:
            gauge.begin(step + 1)
        *_, update = train(fast, optimizer, lambda _: batch_of(ROWS), PretrainSchedule(9, 0), [step], world, 2)
        if measured:
            gauge.end(step + 1)
        yield optimizer, gauge, update


def total(tensors):
    return math.sqrt(sum(float(each.double().square().sum()) for each in tensors))


@pytest.mark.parametrize(("architecture", "rank"), [("gpt", 0), ("llama", 0), ("llama", 2)])
def test_the_figures_are_those_of_plain_autograd_and_hooks(architecture, rank):
    model, twin = (random_model(3, 120, architecture=architecture) for _ in range(2))
    for each in (model, twin) if rank else ():
        add_adapters(each, rank, 0, tokens=[5])
    rows = torch.from_numpy(ROWS)
    (twin.loss(rows[:, :-1], rows[:, 1:]) / 64).backward()
    outputs, scores = [], []
    for block in twin.blocks:
        block.register_forward_hook(lambda _, __, x: outputs.append(float(x.square().mean().sqrt())))
        block.attend.register_forward_hook(lambda _, given, __: scores.append(given[:2]))
    with torch.no_grad():
        twin(rows[:1])

    ((_, gauge, update),) = steps_of(model, 1)
    sizes, after = gauge.read(1), dict(model.named_parameters())
    before = {name: weight for name, weight in twin.named_parameters() if weight.requires_grad}
    gradients = {name: weight.grad for name, weight in before.items() if weight.grad is not None}
    assert float(update.figures["grad_norm"]) == pytest.approx(total(gradients.values()), rel=1e-5)
    assert math.hypot(*sizes["gradient"].values()) == pytest.approx(total(gradients.values()), rel=1e-3)
    for layer in range(3):
        names = [name for name in before if name.startswith(f"blocks.{layer}.") and "table" not in name]
        (q, k), window = scores[layer], model.config.window(layer)
        k = k.repeat_interleave(q.size(2) // k.size(2), dim=2)
        pairs = [(i, j) for i in range(17) for j in range(max(0, i - window), i + 1)]
        expected = {
            "residual": outputs[layer],
            "attention_logit": max(float((q[0, i] * k[0, j]).sum(dim=1).max()) for i, j in pairs) / 4,
            "gradient": total(gradients[name] for name in names),
            "update": total((after[n] - before[n]).detach() for n in names) / total(after[n].detach() for n in names),
        }
        assert {measure: sizes[measure][str(layer)] for measure in sizes} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_measuring_changes_no_bit_of_the_weights_the_moments_or_fp8s_history(precision):
    def state(measured):
        model = random_model(1, 120, aspect_ratio=128, head_dim=32)
        kernels, dtype = (delayed(model, FAST), torch.float32) if precision == "fp8" else (FAST, torch.bfloat16)
        *_, (optimizer, gauge, _) = steps_of(model, 5, kernels, measured, dtype)
        assert bool(gauge.read(4)) == measured
        return {piece[:3]: piece.tensor for piece in optimizer.pieces()}

    plain = state(measured=False)
    assert any(slot == "amax" for _, slot, _ in plain) == (precision == "fp8")
    torch.testing.assert_close(state(measured=True), plain, rtol=0, atol=0)


@pytest.mark.slow
def test_measuring_compiles_nothing():
    graphs = []

    compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)

    torch._dynamo.reset()
    model, kernels = random_model(1, 120, architecture="llama"), replace(FAST, compile=compile, small_parts_pay=False)
    fast, optimizer = (
        accelerate(model, kernels),
        ShardedOptimizer(parameter_groups(model, LearningRates()), alone(), torch.float32),
    )
    gauge, counts = LayerGauge(model, optimizer, lambda: EXAMPLE), []
    for step in (3, 4, 5):  # the second is measured
        gauge.begin(step)
        list(train(fast, optimizer, lambda _: batch_of(ROWS), PretrainSchedule(9), [step], alone(), 4))
        gauge.end(step)
        counts.append(len(graphs))
    torch._dynamo.reset()
    assert counts[0] == counts[2] > 0 and gauge.read(4)["residual"]


def test_measuring_reads_nothing_back_from_the_device(capsys):
    """A tensor without data refuses to be read."""
    world, config = World(torch.device("meta")), random_model(2, 120).config
    with world.device:
        model = build_model(config)
    ((_, _, update),) = steps_of(model, 1, world=world)
    assert update.figures["grad_norm"].is_meta and "warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["observe", "length", "by_part"])
def test_a_failure_in_measuring_costs_only_the_figures(workspace, monkeypatch, capsys, broken):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    in_process(*fresh(workspace, "whole", 3))
    monkeypatch.setattr(inspection, broken, fail)
    in_process(*fresh(workspace, "run", 3))
    assert "OutOfMemoryError: no room" in capsys.readouterr().err
    assert weights_bytes(workspace / "run") == weights_bytes(workspace / "whole")
    assert "NaN" not in (workspace / "run/metrics.jsonl").read_text()


def lines_with(run, key):
    return [line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if key in line]


def advised(text):
    """The whole command, after `python -m nanochat`."""
    return shlex.split(re.search(r"The whole command: (.*)", text)[1])[3:]


def sabotage(patch, step, name, factor):
    def update(self, settings, real=ShardedOptimizer.step):
        real(self, settings)
        if self.updates == step:
            next(bucket.parameters[name] for bucket in self.buckets if name in bucket.parameters).data *= factor

    patch.setattr(ShardedOptimizer, "step", update)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight", "factor", "part"),
    [("blocks.0.down.weight", -300, "0"), ("blocks.1.down.weight", -300, "1"), ("head.weight", 12, "head")],
)
def test_trouble_is_named_with_its_layer_and_a_way_back_that_outlasts_a_stop(
    workspace, monkeypatch, capsys, weight, factor, part
):
    command = onward(workspace, "run", 24, "--save-every", 3, "--warmdown-ratio", 0.95)
    with monkeypatch.context() as patch:
        sabotage(patch, 10, weight, factor)
        for stop in (16, 20):  # as a user would after reading it, and once more after resuming
            before_step(patch, stop - 1, lambda: signal.raise_signal(signal.SIGINT))
            with pytest.raises(Stopped):
                in_process(*command)
    (alarm,), said = lines_with(workspace / "run", "alarm"), capsys.readouterr().err
    assert (alarm["step"], alarm["began"], alarm["part"]) == (13, 11, part)
    assert said.count(f"warning: {alarm['message']} {alarm['advice']}") == 1
    assert f"began in {'the head' if part == 'head' else f'layer {part}'}" in said
    assert saves(workspace / "run")[-2:] == ["step_000009", "step_000020"]

    in_process(*advised(said))
    assert "more than once" not in capsys.readouterr().err
    losses = metrics(workspace / "run-2")
    assert losses[:10] == metrics(workspace / "run")[:10] and max(loss for _, loss in losses) < losses[0][1] + 0.5
    assert not lines_with(workspace / "run-2", "alarm") and "step_000009" not in saves(workspace / "run-2")


@pytest.mark.slow
def test_the_save_before_an_alarm_does_not_take_the_room_of_later_ones(workspace, monkeypatch, capsys):
    sabotage(monkeypatch, 4, "head.weight", 12)
    monkeypatch.setattr("nanochat.run.saves.shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000)))
    before_step(monkeypatch, 7, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped):
        in_process(*onward(workspace, "run", 24, "--save-every", 3, "--warmdown-ratio", 1))
    assert saves(workspace / "run") == ["step_000008"] and "no room to go on keeping" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_blows_up_at_once_is_named_then_stopped_and_told_to_start_again(workspace, capsys):
    command = fresh(workspace, "bad", 40, "--matrix-lr", 3000, "--unembedding-lr", 200)
    with pytest.raises(RunError, match=r"began in layer 0.*No save is from before it") as end:
        in_process(*command)
    first, last = lines_with(workspace / "bad", "alarm")
    assert (first["step"], first["began"], last["alarm"], last["part"]) == (4, 2, "ruin", "0")
    assert first["message"] in capsys.readouterr().err and last["advice"] in str(end.value)
    with pytest.raises(Stopped, match="at step 1 of 40"):
        in_process(*advised(str(end.value)), "--max-minutes", 1e-9)


@pytest.mark.parametrize(("ranks", "nodes"), [(None, 1), (8, 1), (8, 2)])
def test_the_whole_command_is_the_running_one_with_other_flags(tmp_path, monkeypatch, ranks, nodes):
    monkeypatch.setenv("WORLD_SIZE", str(ranks or 1))
    monkeypatch.setenv("GROUP_WORLD_SIZE", str(nodes))
    flags = ["--matrix_lr=3", "--data", "my chats", "$(b)", "--overwrite", "--name", "a", "--num-iterations", "9"]
    with open_entry(tmp_path, "sft", flags, 0, "cpu"):
        whole = running_command_with(["--name", "a-2", "--matrix-lr", "1.5"])
    words = "sft", "--data", "my chats", "$(b)", "--num-iterations", 9, "--name", "a-2", "--matrix-lr", 1.5
    assert shlex.split(whole) == (helpers.command(*words, ranks=ranks) if nodes == 1 else [])


@pytest.mark.parametrize(("best_step", "part"), [(20, "head"), (69, None)])
def test_trouble_that_built_up_is_traced_to_when_the_loss_stopped_falling(best_step, part):
    ((_, gauge, _),) = steps_of(random_model(2, 120), 1)
    gauge._model.head.weight.data *= 50
    gauge.begin(64)
    gauge.end(64)
    assert gauge.read(1) and gauge.read(64)
    watch = LossWatch(chance=7.6)
    alarms([7 - min(step, best_step - 4) / 100 + (step > best_step) / 10 for step in range(1, 70)], watch)
    assert watch.best_step == best_step and gauge.origin(70, watch.best_step)[0] == part


def alarms(lines, watch):
    found = []
    for line in lines:
        watch.add(line if isinstance(line, dict) else {"loss": line})
        if watch.alarm and watch.alarm.named == watch.step:
            found.append(watch.alarm[:3])
    return found


def falling(steps, noise=0.03):
    draw = random.Random(0)
    return [2.8 + 8 / (1 + step / 20) + draw.gauss(0, noise) for step in range(steps)]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([*falling(600), 3.9, 4.2, 3.9, 3.4, *[3.1] * 50], [("spike", 601, 603)]),
        ([*falling(600), 3.3, 3.4, 3.6, 3.9, 4.2, 4.6, 4.0, *[3.1] * 50], [("spike", 601, 606)]),  # it builds up
        ([*falling(600), 9.0, *[3.1] * 50], []),  # one bad batch
        ([*falling(600), *[10.8] * 15], [("collapse", 601, 603)]),
        ([*falling(600), *[5.0] * 3, *[3.1] * 200, *[5.0] * 3], [("spike", 601, 603), ("spike", 804, 806)]),
        ([1.5, 7.0, 8.0, 7.5], [("spike", 2, 4)]),  # a good model, wrecked at once
        ([{"loss": loss, "classes": 512} for loss in falling(600)] + [4.0] * 50, []),  # the whole softmax takes over
        ([*falling(300), *[1.5 + step / 100 for step in range(150)], *[0.5] * 50], []),  # each epoch starts low
    ],
)
def test_what_raises_an_alarm(losses, expected):
    assert alarms(losses, LossWatch(chance=10.8)) == expected


@pytest.mark.parametrize("hard_share", [0.03, 0.2, 0.5])
def test_small_batches_of_easy_and_hard_conversations_raise_none(hard_share):
    draw = random.Random(1)
    losses = [draw.lognormvariate(0.8 if draw.random() < hard_share else -1.5, 0.3) for _ in range(2000)]
    assert not alarms(losses, LossWatch(chance=10.8))


def test_rl_raises_one_when_its_reward_collapses_and_none_on_a_hard_task():
    def lines(chance, steps):
        draw = random.Random(0)
        solved = (sum(draw.random() < chance for _ in range(16)) for _ in range(steps))
        return [{"loss": draw.gauss(0, 5), "reward": count / 32, "tied": 1 - count / 16} for count in solved]

    assert not any(alarms(lines(chance, 1000), RewardWatch(16)) for chance in (0.01, 0.05, 0.2))
    assert alarms(lines(0.5, 50) + lines(0, 9), RewardWatch(16)) == [("collapse", 51, 53)]


@pytest.mark.parametrize(
    ("recipe", "source", "told"),
    [
        ("d22-fast", "climbmix", "The settings and the text are the same"),
        ("d22-fast", "books", "here the text is not ClimbMix alone."),
        ("d22", "climbmix", "here --mlp-width is 5632, not 4864, --total-batch-size is 1048576, not 524288 and --num"),
        ("d22-hour", ["climbmix", "more"], "--key-offset is True, not off, --sampled-softmax is 0.33, not off"),
        ("d24", "climbmix", "no published loss curve"),
    ],
)
def test_a_recipe_says_how_it_differs_from_the_published_run(tmp_path, capsys, recipe, source, told):
    settings, plan = (
        parse_flags("pretrain", ["--recipe", recipe, "--dir", str(tmp_path)]).resolved(),
        recipe_plan(recipe),
    )
    stored = Setup(settings, None, None, SimpleNamespace(fingerprint=""), plan, torch.bfloat16).stored()
    for name, kind, record in ("base", "run", stored), ("corpus", "corpus", {"--source": source}):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(
            json.dumps({"format": f"nanochat.{kind}", "version": 1, "settings": record})
        )
    assert bool(yardstick_for(settings, plan.model, plan.horizon.batch)) == (recipe != "d24")
    assert told in capsys.readouterr().err


@pytest.mark.parametrize(
    ("differences", "loss", "verdict"), [([], 3.0, "No sign"), ([], 3.2, "stopping"), (["text"], 3.2, "No sign")]
)
def test_the_published_loss_is_that_after_as_many_tokens(capsys, differences, loss, verdict):
    odd = Yardstick(REFERENCE, 3 * 2**18, differences)
    odd.add({"loss": loss})
    assert [step for step in range(1, 700) if odd.compare(step)] == [167, 334, 667]
    yardstick = Yardstick(REFERENCE, 2**20, differences)
    yardstick.add({"loss": loss})
    assert [step for step in range(1, 501) if yardstick.compare(step)] == [125, 250, 500]
    assert re.search(rf"step 500: loss {loss:.2f}, .* had 2.96 .*7.3 minutes.*{verdict}", capsys.readouterr().err)


@pytest.mark.slow
def test_a_resumed_recipe_logs_its_smoothed_loss_beside_the_published_one(workspace, monkeypatch):
    toy = replace(REFERENCE, shape=(2, 1000, 64), flags={"--total-batch-size": 256}, curve={8: (1.0, 0.1)})
    monkeypatch.setattr(pretrain_inputs, "REFERENCE", toy)
    command = fresh(workspace, "run", 5, "--recipe", "d22")
    with pytest.raises(Stopped):
        in_process(*command, "--max-minutes", 1e-9)
    in_process(*command)
    smooth = 0
    for _, loss in metrics(workspace / "run")[:4]:
        smooth = 0.9 * smooth + 0.1 * loss
    ((step, line),) = metrics(workspace / "run", "reference")
    assert (step, line["loss"], line["ours"]) == (4, 1.0, pytest.approx(smooth / (1 - 0.9**4)))
