"""The real llama.cpp, on a file that a test exported."""

import re
import shutil
import time
from contextlib import contextmanager, suppress

import httpx

from tests.helpers import missing
from tests.toy import started


def program(name):
    return shutil.which(name) or missing("needs llama.cpp")


@contextmanager
def llama_server(file, context=512):
    """Yields a function that posts to it. All of its arithmetic is fp32 where the file's weights are."""
    log = file.with_suffix(".log")
    flags = f"--host 127.0.0.1 --port 0 --offline -t 1 -np 1 -c {context} -ctk f32 -ctv f32 -fa off --no-warmup"
    with started([program("llama-server"), "--model", file, *flags.split()], log) as process:
        deadline = time.monotonic() + 120
        while not (address := ready(log)):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-3000:]
            time.sleep(0.05)

        def post(route, **body):
            response = httpx.post(address + route, json=body, timeout=300, trust_env=False)
            assert response.status_code == 200, response.text
            return response.json()

        yield post


def ready(log):
    address = re.search(r"http://127\.0\.0\.1:[1-9]\d*", log.read_text(errors="replace"))
    with suppress(httpx.TransportError):
        return address and httpx.get(f"{address[0]}/health", trust_env=False).is_success and address[0]
