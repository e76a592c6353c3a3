import json

from tests.helpers import in_process


def test_a_repeated_flag_is_never_dropped_in_silence(capsys, tmp_path):
    in_process("plan", "--depth", 5, "--depth=7", "--json", tmp_path / "plan.json")
    assert capsys.readouterr().err.count("warning: --depth is given more than once") == 1
    assert json.loads((tmp_path / "plan.json").read_text())["depth"] == 7
