import json
import random
import re
import shlex
import subprocess
import sys

import pytest
import torch

from nanochat.cli.verbs import parse_flags
from nanochat.costs.job import DEFAULT_VOCABULARY, make_job, text_minutes
from nanochat.costs.plan_flags import PlanSettings, read_count, read_gpu
from nanochat.costs.planner import make_estimate
from nanochat.costs.quotes import load_prices
from nanochat.ingest.sources import CLIMBMIX_SHARDS
from nanochat.kernels.assembly import Sizing
from nanochat.model.config import count
from nanochat.model.gpt import GPT, Block
from nanochat.model.layers import Linear
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.run import footprint, timing
from nanochat.run.footprint import gradient_bytes, resident_bytes, weight_bytes
from nanochat.run.settings import SizeSettings
from nanochat.runtime.console import UserError
from nanochat.runtime.hardware import known_gpus, recognise_gpu
from nanochat.runtime.world import World
from nanochat.train.hyperparams import LearningRates, Plan, parameter_groups
from nanochat.train.recipes import RECIPE_SHARDS
from tests.helpers import in_process

TOY = "--depth 1 --aspect-ratio 32 --head-dim 16 --vocab-size 300 --max-seq-len 16"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags):
        in_process("plan", *flags.split(), "--json", "plan.json")
        assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]  # it needs and makes no workspace
        return json.loads((tmp_path / "plan.json").read_text())

    return run


@pytest.mark.parametrize(
    ("model", "flops", "gpu_hours", "cost"),
    [
        ("--params 1B --tokens 1T", 6e21, 4200, 8400),
        ("--params 7e9 --tokens 2e12", 8.4e22, 59_000, 118_000),
        ("--params 70b --tokens 15t", 6.3e24, 4.4e6, 8.8e6),
        ("--params 405B --tokens 15.6T", 3.8e25, 26.6e6, 53e6),
    ],
)
def test_the_published_worked_examples(plan, model, flops, gpu_hours, cost):
    result = plan(f"{model} --gpu h100 --gpus 1000 --mfu 0.4 --price 2")
    figures = [result[key] for key in ("flops", "gpu_hours", "hours", "cost")]
    assert figures == pytest.approx([flops, gpu_hours, gpu_hours / 1000, cost], rel=0.02)


def test_a_model_that_is_only_a_number_is_planned_without_torch():
    code = (
        "import sys, nanochat.cli as c; c.main('plan --params 7B --tokens 2T'.split()); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_the_text_waits_for_the_download_on_a_node_and_for_the_cores_on_one_gpu():
    """By hand, for d22's 171 shards. One GPU's 12 cores pack them in 15 turns."""
    job = make_job(SizeSettings(recipe="d22"))
    assert 60 * text_minutes(job, 8) == pytest.approx(171 + 13.7)
    assert 60 * text_minutes(job, 1) == pytest.approx(60 + 8 * 11.2 / 12 + 8 * 1.8 + 15 * 13.7)


def test_a_sparse_model_pays_for_its_active_parameters(plan):
    assert plan("--params 671B --active-params 37B --tokens 14.8T")["flops"] == pytest.approx(3.2856e24)


@pytest.mark.parametrize(
    ("flags", "parameters", "steps", "batch", "minutes"),
    [
        ("", 1_423_082_610, 5312, 2**20, 81.8),
        ("--recipe d24", 1_384_122_122, 5568, 2**20, 99),
        ("--recipe d22-fast", 1_375_503_474, 9841, 2**19, 72.2),
    ],
)
def test_the_recipes_published_figures(plan, flags, parameters, steps, batch, minutes):
    result = plan(flags)
    assert [result[key] for key in ("parameters", "steps", "tokens")] == [parameters, steps, steps * batch]
    assert result["hours"] == pytest.approx(minutes / 60) and result["inputs"]["mfu"]["basis"] == "published"
    assert result["download"] == 17.1e9 and result["fits"]


def test_the_candidate_is_planned_as_an_estimate_on_its_mixture(plan, capsys):
    result = plan("--recipe d22-hour")
    assert result["hours"] == pytest.approx(56 / 60) and result["inputs"]["mfu"]["basis"] == "assumed"
    assert "Nobody has run d22-hour" in capsys.readouterr().out
    assert result["download"] == pytest.approx(137 * 100e6 + 8 * 1.17e9)
    assert plan("")["recipe"] == "d22" and "Nobody" not in capsys.readouterr().out


def test_each_listed_price_with_the_spot_margin_apart(plan, capsys):
    result = plan("--recipe d24")
    bills = {bill["name"]: bill for bill in result["prices"]}
    assert sorted(round(bill["cost"], 2) for bill in bills.values()) == [13.60, 15.71, 31.68, 35.51, 46.07, 52.67]
    assert bills["RunPod spot, July 2026"]["cost_on_spot"] == pytest.approx([17.28, 18.85], abs=0.01)
    assert result["cost"] == bills["Lambda on demand"]["cost"] and not bills["Lambda on demand"]["cost_on_spot"]
    output = capsys.readouterr().out
    assert all(
        words in output for words in ("4,775,225,616", "September 2026", "$17.28 to $18.85", "assumed", "Left out")
    )
    assert plan("--recipe d24 --price 3")["cost"] == pytest.approx(8 * 1.65 * 3)
    assert plan("--gpu a100")["cost"] is None and "Give --price" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--depth 12", "--no-fp8", "--gpu a100", "--gpus 4", "--mfu 0.5"])
def test_a_published_utilisation_is_claimed_only_for_the_published_run(plan, flags):
    assert plan(f"--recipe d22 {flags}")["inputs"]["mfu"]["basis"] == "assumed"


@pytest.mark.parametrize(
    "flags",
    [
        "--depth 3",
        "--depth 5 --head-dim 64 --aspect-ratio 48 --mlp-width 700 --norm-scales --window-pattern sl",
        "--recipe d22-fast --depth 4 --target-flops 1e17",
    ],
)
def test_the_counts_are_those_of_the_model_that_pretrain_builds(plan, flags):
    result = plan(f"{flags} --vocab-size 1000 --max-seq-len 768 --total-batch-size 76800")
    config = parse_flags("pretrain", [*flags.split(), "--total-batch-size=76800"]).resolved()
    real = Plan.derive(config, config.model_config(1000, 768), 768)
    with torch.device("meta"):
        assert result["parameters"] == sum(weight.numel() for weight in GPT(real.model).parameters())
    assert (result["steps"], result["flops"]) == (
        real.horizon.steps,
        real.horizon.tokens * count(real.model).flops_per_token,
    )


def test_a_length_in_tokens(plan):
    assert plan("--depth 12 --tokens 10B")["steps"] == round(1e10 / 2**19)


def test_memory_agrees_with_the_trace_of_a_real_step(plan):
    """The figures are `dev/h100_step.py`'s, from docs/benchmarks.md."""
    job, result = make_job(SizeSettings(recipe="d22")), plan("--recipe d22")
    assert result["device_batch_size"] == 32 and result["memory"] == pytest.approx(64.8e9, rel=0.02)
    ours = resident_bytes(job.model, 8), gradient_bytes(job.model, 8), weight_bytes(job.model, 8), job.save_bytes
    assert ours == pytest.approx((8.1e9, 4.16e9, 2.91e9, 10.0e9), rel=0.01)


@pytest.mark.parametrize("ranks", [1, 3])
def test_resident_memory_is_the_real_optimizers(ranks):
    job, world = make_job(SizeSettings(depth=7), 5000), World(torch.device("meta"), 0, ranks)
    with world.device:
        buckets = ShardedOptimizer(parameter_groups(GPT(job.model), LearningRates()), world, torch.bfloat16).buckets
    held = [t for b in buckets for t in (b.weights, b.gradients, *b.moments.values())]
    held += [b.master for b in buckets if b.master.dtype != b.weights.dtype]
    assert resident_bytes(job.model, ranks) == pytest.approx(sum(t.nbytes for t in held), rel=0.002)


def test_a_smaller_gpu_takes_fewer_rows_or_is_told_that_none_fit(plan, capsys):
    small = plan("--gpu rtx-4090 --gpus 1")
    assert small["fits"] and small["device_batch_size"] < 4 and "does not fit" not in capsys.readouterr().out
    assert not plan("--depth 40 --gpu 4090 --gpus 1")["fits"] and "does not fit" in capsys.readouterr().out


@pytest.mark.parametrize(("budget", "flags"), [(30, ""), (2, "--price 1 --gpus 1"), (900, "--gpu b200 --price 5")])
def test_a_budget_buys_the_deepest_model_that_it_can(plan, budget, flags):
    bought = plan(f"--budget {budget} {flags}")
    same, deeper = (plan(f"--depth {bought['depth'] + more} {flags}") for more in (0, 1))
    assert bought["whole_cost"] == same["whole_cost"] <= budget / 1.15 < deeper["whole_cost"]


@pytest.mark.parametrize("cases", [5, pytest.param(150, marks=pytest.mark.slow)])
def test_what_a_budget_buys_fits_it_and_the_gpus(cases):
    chance, bought = random.Random(0), 0
    for _ in range(cases):
        budget, price, gpus = 10 ** chance.uniform(0.5, 4), chance.uniform(0.2, 6), chance.choice([1, 2, 3, 8, 16])
        gpu = chance.choice(known_gpus())
        try:
            estimate = make_estimate(PlanSettings(budget=budget, price=price, gpus=gpus, gpu=gpu.name))
        except UserError as error:
            assert "buys nothing" in str(error) and budget < gpus * price  # the least run takes under an hour
            continue
        figures, bought = estimate.figures, bought + 1
        assert figures["whole_hours"] * gpus * price < figures["whole_cost"] <= budget / 1.15
        assert figures["memory"] < gpu.memory_bytes
        variables, _, job = as_the_speedrun_reads(figures["commands"])
        assert job.flops == figures["flops"]
        assert [float(variables[name]) for name in ("PRICE", "BUDGET")] == pytest.approx([price, budget], rel=1e-12)
    assert bought > cases / 2


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [("60", None), ("66", "d22-fast"), ("80", "d22"), ("100", "d24"), ("200", None), ("80 --architecture qwen3", None)],
)
def test_a_budget_buys_a_published_recipe_where_that_trains_more(plan, flags, recipe):
    assert plan(f"--budget {flags}")["recipe"] == recipe


def test_the_bill_counts_the_saves_that_go_to_the_bucket_and_the_models_that_come_home(plan, capsys):
    """By hand, for d22: a save is 10.0 GB and a model 4.03. 82 minutes have 18 saves."""
    result, sent = plan(""), (18 + 3) * 10.0 + 2 * 4.03
    assert result["traffic_cost"] == pytest.approx(sent * 0.02 + 2 * 4.03 * 0.12, rel=0.005)
    assert result["whole_cost"] == pytest.approx(result["whole_hours"] * 8 * 3.99 + result["traffic_cost"])
    *rows, total = map(
        float, re.findall(r"\$([\d.]+)", capsys.readouterr().out.split("whole bill")[1].split("\n\n")[0])
    )
    assert len(rows) == 5 and sum(rows) == pytest.approx(total, abs=0.03)
    assert plan("--gpus 1")["traffic_cost"] > 4 * result["traffic_cost"]  # saves go by the clock


@pytest.mark.parametrize(
    ("flags", "depths"),
    [
        ("--depth 13", [12, 14]),
        ("", [20, 20, 22, 22, 24]),
        ("--depth 6", []),
        ("--depth 40", []),
        ("--num-iterations 100", []),
        ("--depth 12 --aspect-ratio 16", []),
    ],
)
def test_published_scores_are_shown_only_near_their_size_and_length(plan, capsys, flags, depths):
    scores, said = plan(flags)["published_scores"], capsys.readouterr().out
    assert [score["depth"] for score in scores] == depths and ("no published score" in said) == (not depths)
    for score in scores:
        row = (re.escape(str(score[key])) for key in ("core", "text", "date", "source"))
        assert re.search(".*".join(row), said) and "GPT-2 XL" in said


def test_before_renting_one_learns_of_llama_cpp_and_the_licence(plan, capsys):
    plan("")
    said = capsys.readouterr().out
    assert all(words in said for words in ("llama.cpp", "ARCHITECTURE=qwen3", "CC BY-NC 4.0", "SOURCE"))
    plan("--architecture qwen3")
    said = capsys.readouterr().out
    assert "llama.cpp" not in said and "CC BY-NC 4.0" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--params 7B", "needs --tokens"),
        ("--params 1,5B --tokens 1T", "--params takes a count"),
        ("--params 7B --tokens 1e999", "--tokens takes a count"),
        ("--params 7B --tokens 1T --active-params 8B", "more than --params"),
        ("--params 7B --tokens 1T --depth 4", "do not go together"),
        ("--budget 20 --recipe d22", "do not go together"),
        ("--measure --gpus 8", "do not go together"),
        ("--budget 1e-9", "buys nothing"),
        ("--budget 6", "try --gpus 1"),
        ("--budget 99 --vocab-size 100000000", "does not fit"),
        ("--hours 0.1", "too short"),
        ("--budget 20 --gpu a100", "needs --price"),
        ("--mfu 40", "fraction"),
        ("--price nan", "--price must be"),
        ("--depth 0", "--depth must be"),
        ("--depth 1000000000", "at most"),
        ("--gpu voodoo", "none of H100, H100 NVL"),
        ("--no-compile", "Add --measure"),
        ("--json .", "takes a file's name"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        in_process("plan", *flags.split())


def test_counts_and_gpus_as_people_write_them():
    assert {read_count(text, "") for text in ("7B", "7 b", "7e9", "7000M", "7,000,000,000", "7_000_000_000")} == {7e9}
    spellings = {"h100-sxm": 989, "H100_PCIE": 756, "NVIDIA H100 NVL": 835, "NVIDIA A100-SXM4-80GB": 312, "5090": 209.5}
    assert {text: read_gpu(text).tflops for text in spellings} == spellings
    assert not any(map(recognise_gpu, ["NVIDIA RTX A1000", "RTX 4090 Laptop GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"]))
    assert {offer.gpu for offer in load_prices().offers} <= {gpu.name for gpu in known_gpus()}


def test_what_the_planner_repeats_is_still_true():
    assert (parse_flags("tokenizer", []).vocab_size, CLIMBMIX_SHARDS) == (DEFAULT_VOCABULARY, RECIPE_SHARDS)


def test_a_layer_added_to_the_model_is_counted_without_another_edit(plan, monkeypatch):
    before, build = plan("--depth 4"), Block.__init__

    def with_gate(block, config, layer):
        build(block, config, layer)
        block.gate = Linear(config.width, config.mlp_width)

    monkeypatch.setattr(Block, "__init__", with_gate)
    count.cache_clear()
    try:
        after = plan("--depth 4")
    finally:
        count.cache_clear()
    assert after["parameters"] - before["parameters"] == 4 * 256 * 1024
    assert after["flops_per_token"] - before["flops_per_token"] == 6 * 4 * 256 * 1024


@pytest.mark.parametrize(("rows", "turns"), [(2, 1), (4, 2), (6, 3), (41, 21)])
def test_a_measurement_predicts_the_run_on_a_clock_that_counts_real_work(plan, monkeypatch, rows, turns):
    """A micro-batch of the real model ticks one second, an update ten, and the first update compiles."""
    clock, shapes, loss, step = [0], set(), GPT.loss, ShardedOptimizer.step

    def timed_loss(model, tokens, *rest):
        clock[0] += 1
        shapes.add((*tokens.shape, model.config.vocab_size, model.dtype))
        return loss(model, tokens, *rest)

    def timed_step(optimizer, settings):
        clock[0] += 10 if optimizer.updates else 1000
        step(optimizer, settings)

    monkeypatch.setattr(GPT, "loss", timed_loss)
    monkeypatch.setattr(ShardedOptimizer, "step", timed_step)
    monkeypatch.setattr(timing.Instant, "__init__", lambda self, device: setattr(self, "at", clock[0]))
    monkeypatch.setattr(timing.Instant, "seconds_since", lambda self, earlier: self.at - earlier.at)
    batch = f"--total-batch-size {rows * 16} --device-batch-size 2 --num-iterations 500"
    how = "--measure --measure-seconds 1e-9 --no-compile --device-type cpu --dtype bfloat16 --price 3600"
    result = plan(f"{TOY} {batch} {how}")
    assert result["hours"] * 3600 == pytest.approx(500 * (turns + 10)) == result["cost"]
    assert result["inputs"]["step_seconds"]["basis"] == "measured" and shapes == {(2, 16, 300, torch.bfloat16)}


def test_a_run_shorter_than_the_measurement_and_a_cpu_without_a_price(plan):
    result = plan(f"{TOY} --total-batch-size 32 --num-iterations 1 --measure --no-compile --device-type cpu")
    assert result["hours"] > 0 and result["cost"] is None and "mean of 3" in result["inputs"]["step_seconds"]["reason"]


def test_a_laptops_bill_is_what_was_measured(plan, capsys):
    result = plan(f"{TOY} --total-batch-size 32 --num-iterations 1 --measure --no-compile --device-type cpu")
    assert result["whole_hours"] == result["hours"] and "SFT" not in capsys.readouterr().out


def test_a_flag_that_says_nothing_of_the_shape_keeps_the_speedruns_model(plan):
    assert plan("--num-iterations 100")["parameters"] == plan("--recipe d22")["parameters"]


def test_hours_buy_the_deepest_model_whose_whole_run_fits_them(tmp_path):
    def planned(*flags):
        in_process("plan", "--gpu", "RTX-4090", "--gpus", 1, "--price", 0.5, *flags, "--json", tmp_path / "plan.json")
        return json.loads((tmp_path / "plan.json").read_text())

    night = planned("--hours", 10)
    assert night["hours"] < night["whole_hours"] <= 10 < planned("--depth", night["depth"] + 1)["whole_hours"]
    assert night["whole_cost"] == pytest.approx(night["whole_hours"] * 0.5 + night["traffic_cost"])
    assert planned("--hours", 1e5)["fits"]


def as_the_speedrun_reads(commands):
    """The variables, the program and the run, by the table of settings in docs/speedrun.md."""
    (command,) = commands
    words = shlex.split(command)
    variables = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
    chosen = variables if {"DEPTH", "RECIPE"} & set(variables) else variables | {"RECIPE": "d22"}
    flags = [f"--{name.lower()}={chosen[name]}" for name in ("RECIPE", "DEPTH", "ARCHITECTURE") if name in chosen]
    settings = parse_flags("pretrain", [*flags, *variables.get("PRETRAIN_FLAGS", "").split()])
    job = make_job(settings, int(variables.get("VOCAB_SIZE", 0)), int(variables.get("SEQ_LEN", 0)))
    return variables, words[len(variables) :], job


@pytest.mark.parametrize(
    ("flags", "before"),
    [
        ("", ""),
        ("--recipe d22 --architecture gpt --vocab-size 49152 --max-seq-len 2048 --gpus 8", ""),
        ("--depth 18", "DEPTH=18"),
        ("--depth 22", "DEPTH=22"),
        ("--recipe d22 --depth 18", "RECIPE=d22 DEPTH=18"),
        ("--recipe d22-hour", "RECIPE=d22-hour"),
        ("--architecture qwen3 --vocab-size 32768", "ARCHITECTURE=qwen3 VOCAB_SIZE=32768"),
        ("--norm-scales", "DEPTH=20 PRETRAIN_FLAGS=--norm-scales"),
        ("--no-fp8 --device-batch-size 8", "PRETRAIN_FLAGS='--no-fp8 --device-batch-size 8'"),
        ("--depth 12 --tokens 1B --max-seq-len 64", "DEPTH=12 SEQ_LEN=64 PRETRAIN_FLAGS='--num-iterations 1907'"),
        ("--gpus 4 --price 2", "RANKS=4 PRICE=2"),
        ("--budget 30", "DEPTH=16 PRICE=3.99 BUDGET=30"),
        ("--hours 1 --tuned", "DEPTH=18 PRETRAIN_FLAGS=--tuned"),
    ],
)
def test_the_one_command_runs_exactly_the_plan(plan, capsys, flags, before):
    result = plan(flags)
    assert result["commands"] == [f"{before} bash runs/speedrun.sh".strip()]
    assert f"  {result['commands'][0]}\n" in capsys.readouterr().out
    job = as_the_speedrun_reads(result["commands"])[2]
    assert (job.recipe, job.parameters, job.flops) == (result["recipe"], result["parameters"], result["flops"])


@pytest.mark.parametrize(("gpus", "nodes", "each"), [(16, 2, 8), (12, 3, 4)])
def test_more_gpus_than_a_node_has_go_through_slurm(plan, gpus, nodes, each):
    result = plan(f"--gpus {gpus}")
    variables, program, _ = as_the_speedrun_reads(result["commands"])
    hours = re.fullmatch(
        rf"sbatch --nodes {nodes} --gpus-per-node {each} --time (\d+):00:00 runs/slurm.sh", " ".join(program)
    )
    assert int(hours[1]) > result["whole_hours"] and int(variables.get("RANKS", 8)) == each


def test_a_measured_plan_runs_on_the_device_and_in_the_precision_that_were_measured(plan):
    result = plan(
        f"{TOY} --total-batch-size 32 --num-iterations 1 --measure --no-compile --dtype float32 --device-type cpu"
    )
    tokenizer, pack, run = (parse_flags(words[1], words[2:]) for words in map(str.split, result["commands"]))
    assert (run.device_type, run.dtype, run.no_compile) == ("cpu", "float32", True)
    assert make_job(run, tokenizer.vocab_size, pack.max_seq_len).flops == result["flops"]


@pytest.mark.parametrize("gpu", ["H100", "A100", "RTX-4090"])
@pytest.mark.parametrize("flags", ["--recipe d22", "--depth 20 --total-batch-size 589824"])
def test_plan_names_the_device_batch_that_training_tries_first(monkeypatch, flags, gpu):
    settings, card = parse_flags("plan", [*flags.split(), "--gpu", gpu]), read_gpu(gpu)
    job, world = make_job(settings), World(torch.device("cuda"), 0, 8)
    world.gather = lambda value: [value]
    monkeypatch.setattr(footprint, "usable_memory", lambda device: card.memory_bytes)
    scaling, sizing = "delayed" if job.fp8 and card.fp8 else None, Sizing(job.horizon.batch // 2048 // 8, 2048)
    first = footprint.first_size(job.model, world, torch.bfloat16, scaling, sizing)
    assert make_estimate(settings).figures["device_batch_size"] == first
