"""The real Ollama, with a home of its own. It reaches only this machine."""

import shutil
import time
from contextlib import contextmanager, suppress

import httpx

from dev.s3_server import free_ports
from tests.helpers import missing
from tests.toy import started


@contextmanager
def ollama_server(home):
    """Yields the environment in which the program `ollama` talks to it."""
    program, (port, closed) = shutil.which("ollama") or missing("needs Ollama"), free_ports(2)
    home.mkdir()
    client = {"OLLAMA_HOST": f"127.0.0.1:{port}"}
    env = client | {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://127.0.0.1:{closed}")
    with started([program, "serve"], home / "log", env) as process:
        deadline = time.monotonic() + 120
        while not ready(port):
            assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()[-3000:]
            time.sleep(0.05)
        yield client


def ready(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/api/version", trust_env=False).is_success
