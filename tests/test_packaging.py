"""The wheel, used outside the checkout."""

import re
import shutil
import subprocess
import sys
import time
import urllib.request
import zipfile

import pytest

from tests.helpers import ROOT
from tests.toy import started


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_works_on_its_own(tmp_path, trained_workspace, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "nanochat", source / "nanochat", ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == wanted
        wheel.extractall(site)

    monkeypatch.chdir(site)
    code = f"from nanochat import cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    python = [sys.executable, "-c", code]
    assert "$" in subprocess.run([*python, "plan"], check=True, capture_output=True, text=True).stdout
    log = tmp_path / "log"
    with started([*python, "serve", "--model", trained_workspace / "base/model", "--port", "0"], log) as server:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        assert b"<textarea" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address[0]).read()
