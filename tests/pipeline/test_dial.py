"""The speedrun's settings, and the commands that they become."""

import json
import shlex

import pytest

from nanochat.cli.verbs import parse_flags
from nanochat.costs.job import make_job
from nanochat.pipeline.__main__ import command_of, gpu_seconds_spent, seconds_to_work
from nanochat.pipeline.dial import Dial
from nanochat.pipeline.stages import STAGES, is_scored
from nanochat.runtime.console import UserError
from tests.helpers import ROOT, in_process


def settings_by_stage(**environment):
    commands = {stage: command_of(Dial(environment), stage) for stage in STAGES}
    return {stage: parse_flags(verb, flags) for stage, (verb, *flags) in commands.items()}


def test_the_script_lists_every_stage_once_and_in_order():
    lines = [line.split() for line in (ROOT / "runs/speedrun.sh").read_text().splitlines()]
    assert tuple(line[1] for line in lines if line[:1] in (["stage"], ["beside"])) == STAGES and len(lines) <= 45


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--depth 18",
        "--depth 18 --gpus 3",
        "--budget 30",
        "--recipe d22-hour",
        "--recipe d22 --depth 12",
        "--recipe d24 --tokens 20B",
        "--depth 10 --architecture qwen3 --vocab-size 16384 --max-seq-len 1024 --target-param-data-ratio 40 --fp8",
    ],
)
def test_the_command_that_plan_prints_runs_what_it_priced(tmp_path, flags):
    in_process("plan", *flags.split(), "--json", tmp_path / "plan.json")
    plan = json.loads((tmp_path / "plan.json").read_text())
    (*variables, bash, script) = shlex.split(*plan["commands"])
    run = settings_by_stage(**dict(each.split("=", 1) for each in variables))
    job = make_job(run["pretrain"], run["tokenizer"].vocab_size, run["pack"].max_seq_len)
    assert (bash, script) == ("bash", "runs/speedrun.sh") and run["pretrain"].eval_every == 2000
    ran = job.parameters, job.horizon.steps, job.flops, job.disk(run["data"].shards).text
    assert ran == (plan["parameters"], plan["steps"], plan["flops"], plan["download"])
    assert (run["doctor"].recipe, run["doctor"].shards) == (plan["recipe"], run["data"].shards)


def test_the_default_is_d22_as_it_was_published():
    run = settings_by_stage()
    assert (run["data"].source, run["data"].shards, run["pretrain"].recipe) == (("climbmix",), 170, "d22")
    assert (run["tokenizer"].vocab_size, run["tokenizer"].split, run["pack"].max_seq_len) == (49152, "record", 2048)
    assert settings_by_stage(ARCHITECTURE="qwen3")["tokenizer"].split is None


def test_text_that_may_repeat_is_validated_more_often():
    runs = settings_by_stage(), settings_by_stage(SHARDS="8"), settings_by_stage(SOURCE="builtin")
    assert [run["pretrain"].eval_every for run in runs] == [2000, 1000, 1000]


def test_a_path_with_spaces_stays_whole_and_a_users_flag_wins(tmp_path):
    (book := tmp_path / "Ann's book.txt").touch()
    flags = "--eval_every=7 --bundle 'a b'"
    run = settings_by_stage(SOURCE=str(book), PRETRAIN_FLAGS=flags, LONGER="90", WANDB_RUN="w", NANOCHAT_DIR="my run")
    assert run["data"].source == (str(book),) and run["data"].shards is None
    assert (run["pretrain"].eval_every, str(run["pretrain"].bundle), run["pretrain"].wandb) == (7, "a b", "w-90")
    assert (run["pretrain"].branch, str(run["sft"].model)) == ("base", "my run/base-90/model")


@pytest.mark.parametrize(
    "setting", ["DEPTH=1.5", "RECIPE=d23", "LONGER=0", "SHARDS=all", "RANKS=two", "SFT_FLAGS=--name 'a"]
)
def test_a_bad_setting_is_named(setting):
    name, value = setting.split("=")
    with pytest.raises(UserError, match=f"^{name} "):
        settings_by_stage(**{"REHEARSE": "" if name != "RANKS" else "1", "DEVICE_TYPE": "cpu", name: value})


def test_a_rehearsal_on_gpus_keeps_the_runs_shape_and_batch():
    real, short = (settings_by_stage(RANKS="8", REHEARSE=each, SFT_FLAGS="--remote s3://a") for each in ("", "1"))
    jobs = [make_job(run["pretrain"], run["tokenizer"].vocab_size, run["pack"].max_seq_len) for run in (real, short)]
    assert len({(job.model, job.fp8, job.horizon.batch) for job in jobs}) == 1 and jobs[1].horizon.steps < 10
    assert {stage for stage in STAGES if short[stage].dir == real[stage].dir} == {"doctor", "fetch"}
    assert not short["sft"].remote and short["pretrain"].remote.endswith("/.rehearsal/remote")


def test_a_capped_score_does_not_pass_for_the_whole(tmp_path):
    record = {"format": "nanochat.eval", "version": 1, "suite_tasks": ["a", "b"], "tasks": {"a": 1, "b": 1}}
    (file := tmp_path / "core.json").write_text(json.dumps(record | {"complete": False, "max_per_task": 5}))
    assert [is_scored(file, cap, False) for cap in (5, 6, None)] == [True, False, False]
    file.write_text(json.dumps(record | {"complete": False, "max_per_task": None, "tasks": {"a": 1}}))
    assert [is_scored(file, None, is_part) for is_part in (True, False)] == [True, False]
    file.write_text(json.dumps(record | {"complete": True, "max_per_task": None}))
    assert is_scored(file, 5, False)


def test_the_budget_counts_every_attempt_once_and_a_buckets_traffic(tmp_path):
    (tmp_path / "logbook").mkdir()
    entries = [("base", 0, 600, 8), ("base", 100, 500, 8), ("base", 9000, 9300, 4), ("base-90", 700, 800, 8)]
    for number, entry in enumerate(entries):
        record = dict(zip(("run", "start", "end", "ranks"), entry, strict=True))
        (tmp_path / f"logbook/{number}.json").write_text(json.dumps(record))
    assert gpu_seconds_spent(tmp_path, "base") == 600 * 8 + 300 * 4
    settings = {"NANOCHAT_DIR": str(tmp_path), "RANKS": "8", "BUDGET": "64", "PRICE": "4"}
    alone, with_bucket = Dial(settings), Dial(settings | {"NANOCHAT_REMOTE": "s3://runs/a"})
    assert seconds_to_work(alone, alone.pipeline) == pytest.approx(7200 - 180 - 750)
    assert 5000 < seconds_to_work(with_bucket, alone.pipeline) < 6000
