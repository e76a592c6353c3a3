"""Load a real `nanochat serve`: one client against many, long prompts beside a stream, then a soak with bad requests.

    .venv/bin/python dev/bench_serve.py --model out/base/model

The clients are plain sockets, since they share the machine with the server. Run nothing else meanwhile.
A base model writes on to the limit; a chat model ends early, and then reading prompts takes more of the time.
"""

import asyncio
import json
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import psutil
import tyro

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from nanochat.runtime.console import print_table  # noqa: E402
from nanochat.runtime.files import write_text  # noqa: E402

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
OPENINGS = "The value of the", "When a function is called, the", "If the object is not", "For example, a class"
MALFORMED = b'{"messages": [', b'{"messages": []}', b'{"messages": [{"role": 1}]}', b"\xff", b" " * (2**20 + 1)


@dataclass(frozen=True)
class Config:
    model: Path
    """A model folder."""
    clients: int = 16
    """How many are compared with one, and share the soak."""
    tokens: int = 64
    """The most in a reply."""
    seconds: float = 4
    """For each measurement of speed."""
    rounds: int = 3
    """One client and many take turns so many times, and the medians count."""
    long_prompts: tuple[int, int] = (31, 480)
    """How many prompts, and of how many tokens, the server reads while another client streams."""
    requests: int = 1000
    """In the soak."""
    flags: str = ""
    """For the server, as in --flags='--compile --rows 16'."""
    json: Path | None = None
    """Write the figures here too."""


@dataclass
class Load:
    config: Config
    port: int
    server: psutil.Process

    @asynccontextmanager
    async def request(self, path: str, body: bytes | None = None) -> AsyncIterator[asyncio.StreamReader]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            writer.write(f"{head}Content-Length: {len(body or b'')}\r\n\r\n".encode() + (body or b""))
            yield reader

    def ask(self, number: int, **fields: Any) -> bytes:
        """A body for either endpoint, which samples as the page does."""
        prompt = f"{number}. {OPENINGS[number % len(OPENINGS)]}"
        settings = {"max_tokens": self.config.tokens, "temperature": 0.6, "top_k": 50, "seed": number, "stream": True}
        both = {"prompt": prompt, "messages": [{"role": "user", "content": prompt}]}
        return json.dumps(both | settings | {"stream_options": {"include_usage": True}} | fields).encode()

    async def tokens_of(self, path: str, body: bytes) -> int:
        async with self.request(path, body) as reader:
            answer = await reader.read()
        assert answer.startswith(b"HTTP/1.1 200") and b'"completion_tokens": ' in answer, answer[-500:]
        return int(answer.rpartition(b'"completion_tokens": ')[2].partition(b",")[0])

    async def speed(self, clients: int) -> tuple[float, float]:
        """Streamed tokens a second, and tokens a reply. Each client asks again as soon as it has its answer."""
        began, counts, numbers = time.perf_counter(), [], iter(range(10**9))

        async def client() -> None:
            while time.perf_counter() < began + self.config.seconds:
                counts.append(await self.tokens_of(TEXT, self.ask(next(numbers))))

        await asyncio.gather(*(client() for _ in range(clients)))
        return sum(counts) / (time.perf_counter() - began), sum(counts) / len(counts)

    async def pause(self) -> tuple[float, float]:
        """Seconds: the longest gap in a stream while the server reads someone else's long prompts, and that reading."""
        count, length = self.config.long_prompts
        prompts = [Random(number).choices(range(256), k=length) for number in range(count)]
        async with self.request(TEXT, self.ask(0, max_tokens=1024, temperature=0)) as reader:
            await reader.readuntil(b"data: ")
            arrivals = [time.perf_counter()]
            reading = asyncio.create_task(self.tokens_of(TEXT, self.ask(0, prompt=prompts, max_tokens=1)))
            while not reading.done() and await reader.read(2**16):
                arrivals.append(time.perf_counter())
        await reading
        return max((b - a for a, b in pairwise(arrivals)), default=0), time.perf_counter() - arrivals[0]

    async def one_of_the_soak(self, number: int) -> str:
        random = Random(number)
        path, stream = random.choice((CHAT, TEXT)), random.random() < 0.5
        if number % 10 == 3:
            body = random.choice(MALFORMED)
            try:
                async with self.request(CHAT, body) as reader:
                    status = await reader.readline()
                assert status.startswith((b"HTTP/1.1 400", b"HTTP/1.1 413")), status
            except ConnectionError:  # it hung up on the rest of a body that was too large
                assert len(body) > 2**20
            return "refused"
        if number % 10 == 7:
            async with self.request(TEXT, self.ask(number, stream=stream, max_tokens=1024, n=2, temperature=0)):
                await asyncio.sleep(random.uniform(0, 0.05))
            return "abandoned"
        await self.tokens_of(path, self.ask(number, stream=stream))
        return "answered"

    async def soak(self) -> dict[str, Any]:
        total, outcomes, memory = self.config.requests, Counter[str](), {0: self.server.memory_info().rss / 1e6}
        numbers = iter(range(total))

        async def client() -> None:
            for number in numbers:
                outcomes.update([await self.one_of_the_soak(number)])
                if outcomes.total() % max(1, total // 10) == 0:
                    memory[outcomes.total()] = self.server.memory_info().rss / 1e6

        await asyncio.gather(*(client() for _ in range(self.config.clients)))
        await self.tokens_of(TEXT, self.ask(0, max_tokens=16))  # a few steps, in which the last to leave are noticed
        async with self.request("/health") as reader:
            health = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
        leaked, failed = health["running"] + health["waiting"], health["failed_steps"]
        return {"outcomes": outcomes, "leaked_places": leaked, "failed_steps": failed, "megabytes_after": memory}

    async def measure(self) -> dict[str, Any]:
        config = self.config
        await self.speed(config.clients)  # to warm up
        rounds = [(await self.speed(1), await self.speed(config.clients)) for _ in range(config.rounds)]
        speeds = {"one": [one[0] for one, _ in rounds], "many": [many[0] for _, many in rounds]}
        pauses = [await self.pause() for _ in range(config.rounds)]
        return speeds | {"tokens_a_reply": rounds[0][1][1], "pauses": pauses} | await self.soak()


def main(config: Config) -> None:
    flags = ["--model", str(config.model.resolve()), "--port", "0", *shlex.split(config.flags)]
    command = [sys.executable, "-m", "nanochat", "serve", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = (server.stdout and server.stdout.readline()) or sys.exit("The server did not start.")
            figures = asyncio.run(Load(config, int(url.rpartition(":")[2]), psutil.Process(server.pid)).measure())
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0, "The server did not end cleanly."
    one, many = median(figures["one"]), median(figures["many"])
    rows = [
        ("1 client, tokens/s", f"{one:,.0f}"),
        (f"{config.clients} clients, tokens/s", f"{many:,.0f}"),
        ("their ratio", f"{many / one:.1f}"),
        ("tokens a reply", f"{figures['tokens_a_reply']:.0f}"),
        ("reading the long prompts, s", f"{median(reading for _, reading in figures['pauses']):.2f}"),
        ("longest pause in a stream meanwhile, s", f"{max(pause for pause, _ in figures['pauses']):.3f}"),
        *((f"soak: {outcome}", str(count)) for outcome, count in figures["outcomes"].items()),
        ("leaked places", str(figures["leaked_places"])),
        ("failed steps", str(figures["failed_steps"])),
        *((f"memory after {count} requests, MB", f"{size:.1f}") for count, size in figures["megabytes_after"].items()),
    ]
    print_table(("", "figure"), rows)
    if config.json:
        write_text(config.json, json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
