"""The dress rehearsal, with the real vocabulary, context, compiler and S3 server."""

import json
from collections import Counter

import pytest

from dev import s3_server
from nanochat.remote.store import Store
from tests.fake_hub import FakeHub
from tests.helpers import ROOT, missing, shared
from tests.test_scripts import SPEEDRUN, run


@pytest.mark.slow
def test_the_speedrun_at_depth_4_is_rehearsed_on_two_ranks(tmp_path, monkeypatch):
    if not s3_server.is_installed():
        missing("needs SeaweedFS's `weed` on PATH")
    out, shards = tmp_path / "my run", sorted(shared("data/text").glob("*.parquet"))[:4]
    with FakeHub(tmp_path / "hf") as hub, s3_server.s3_server(tmp_path / "s3") as s3:
        hub.add("karpathy/climbmix-400b-shuffle", {shard.name: shard.read_bytes() for shard in shards})
        env = hub.env | s3 | {"NANOCHAT_DIR": str(out), "NANOCHAT_REMOTE": "s3://runs/first", "PRICE": "2"}
        env |= {"DEPTH": "4", "DEVICE_TYPE": "cpu", "RANKS": "2", "SFT_DATA": "identity"}
        env |= {"BUNDLE": str(shared("data/eval_bundle")), "TASK_DATA": str(shared("data/tasks"))}
        result = run(SPEEDRUN, env | {"REHEARSE": "1", "BUDGET": "100"})
        assert result.returncode == 0, result.stderr
        assert "Resuming from step 1." in result.stderr and result.stderr.count(", compiled.") >= 3
        assert "Traceback" not in result.stderr
        assert "Forecast for the whole run" in result.stdout and "The rehearsal passed" in result.stdout

        text = (out / "rehearsal.json").read_text()
        record = json.loads(text)
        model = record["records"]["workspace/base/config.json"]["model"]
        assert (model["depth"], model["vocab_size"], model["context"]) == (4, 32768, 2048)
        assert len(record["records"]["workspace/base/core.json"]["tasks"]) == 22 and s3_server.SECRET not in text
        assert len(record["records"]["workspace/sft/chat.json"]["tasks"]) == 5 and "doctor.json" in record["records"]
        forecast, speeds = record["forecast"], [line.get("tokens_per_second", 0) for line in record["metrics"]["base"]]
        assert forecast["step_tokens"] == 2 * 2048 and 0 < forecast["tokens_per_second"] <= max(speeds)
        assert forecast["whole_cost"] > 2 * 2 * forecast["whole_hours"] > 4 * forecast["stage_hours"]["pretraining"]

        # Nothing is left that could pass for the run, and the run does not download again what the rehearsal did.
        assert sorted(path.name for path in out.glob("[!.]*")) == ["logbook", "rehearsal.json"]
        assert not list(out.rglob("*.safetensors"))
        for name, value in s3.items():
            monkeypatch.setenv(name, value)
        assert Store("s3://runs").sizes("first") == {}
        assert (
            run(["bash", "-c", f"source {ROOT}/runs/stages.sh; set -e; stage data"], env | {"SHARDS": "3"}).returncode
            == 0
        )
        assert Counter(hub.downloads) == Counter(shard.name for shard in shards) and not (out / ".downloads").exists()
