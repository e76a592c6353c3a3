"""What the model card says of a model's training."""

import shutil

from nanochat.report.facts import model_history
from tests.helpers import ROOT, in_process
from tests.report.made_up import write_scores
from tests.toy import onward


def test_the_card_follows_the_runs_that_led_to_the_model(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/release/out", tmp_path / "out")
    in_process(*onward(out, "more", 3, "--matrix-lr", 0.125))
    model = out / "more/model"
    write_scores(out / "more/core.json", core=0.125, capped=True, tasks={})
    in_process("export", "--model", model, "--to", tmp_path / "hf")
    _, first, second = (tmp_path / "hf/README.md").read_text().split("### Pretraining")
    assert "| steps | 40 |" in first and "| validation bits per byte | 0.3829 |" in first
    assert "| steps | 3 |" in second and "--matrix-lr `0.125`" in second and "CORE | 0.1250 (not a whole" in second
    assert (
        "| data | `text.jsonl` |" in first
        and "| cost | no bill, since no rented GPU" in first
        and str(tmp_path) not in second
    )

    (tmp_path / "other.txt").write_text("\n\n".join(f"Other text, part {n}." for n in range(500)))
    in_process("data", "--dir", out, "--source", tmp_path / "other.txt", "--overwrite")
    assert "| data | not on record |" in model_history(model) and "other.txt" not in model_history(model)
    assert model_history(shutil.copytree(model, tmp_path / "alone")) == ""
