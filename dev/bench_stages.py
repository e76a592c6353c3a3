"""One measurement of each stage, for us and for the peer. `bench.py` repeats and compares them."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file, save_file

from dev.peer import Report, ask_peer, peer_environment
from nanochat.checkpoint import WEIGHTS, ModelFolder, save_model
from nanochat.cli.verbs import run_verb
from nanochat.data.pack import pack_corpus
from nanochat.data.rows import PackedCorpus
from nanochat.evals.bundle import open_bundle
from nanochat.evals.core import evaluate_core
from nanochat.evals.fast_scoring import choose_scorer
from nanochat.export.importer import BLOCK_NAMES, NAMES
from nanochat.inference.engine import Engine, Request
from nanochat.inference.load import load_engine, load_for_inference
from nanochat.ingest.corpus import Corpus, read_documents
from nanochat.model.config import ModelConfig, build_model
from nanochat.model_flags import EngineSettings
from nanochat.runtime.hardware import cpu_is_fast_at_bf16
from nanochat.runtime.workspace import read_metrics
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer

D4 = "--depth 4 --head-dim 64 --max-seq-len 512 --device-batch-size 8 --total-batch-size 4096"
QUIET = "--core-metric-every -1 --sample-every -1"
STEPS, WARM_STEPS = 10, 3
PROMPT_TOKENS, NEW_TOKENS = 32, 128
# A process inherits its parent's peak memory, and ours is large. So a small one starts it, and prints its peak.
WEIGH = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""

Lines = list[tuple[float, str]]  # each with the time of its arrival


def watch(arguments: list[str], env: dict[str, str], cache: Path, cwd: Path | None = None) -> tuple[Lines, int]:
    """Run with this compile cache. Returns the output and the peak memory."""
    cache.mkdir(parents=True, exist_ok=True)
    env = env | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TMPDIR": str(cache), "PYTHONUNBUFFERED": "1"}
    began, weighed = time.perf_counter(), [sys.executable, "-c", WEIGH, *arguments]
    process = subprocess.Popen(weighed, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout is not None
    lines = [(time.perf_counter() - began, line.decode()) for line in process.stdout]
    if process.wait():
        raise RuntimeError(f"{arguments} failed:\n{''.join(line for _, line in lines[-30:])}")
    return lines, int(lines[-1][1]) * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def tokens_per_second(metrics: list[Report]) -> float:
    return median(line["tokens_per_second"] for line in metrics[WARM_STEPS:])


@dataclass
class Bench:
    folder: Path
    text: Path
    bundle: Path | None
    peer: Path | None
    world: World
    dtype: str
    core_examples: int

    def prepare(self) -> None:
        """Both sides get the same text, tokenizer and weights."""
        with redirect_stdout(sys.stderr):
            run_verb("data", ["--source", str(self.text), f"--dir={self.folder}"])
            run_verb("tokenizer", ["--vocab-size=8192", "--split=record", f"--dir={self.folder}"])
            run_verb("pack", ["--max-seq-len=512", "--crop", f"--dir={self.folder}"])
        self.tokenizer = Tokenizer.load(self.folder / "tokenizer")
        home = self.folder / "peer"
        self.peer_env = {"NANOCHAT_BASE_DIR": str(home), "NANOCHAT_DTYPE": self.dtype}
        if not home.exists():
            (home / "tokenizer").mkdir(parents=True)
            (home / "base_data_climbmix").symlink_to(self.text.resolve())
            (home / "tokenizer/tokenizer.pkl").write_bytes(pickle.dumps(self.tokenizer._encoding))
            torch.save(
                torch.tensor(self.tokenizer.byte_lengths(), dtype=torch.int32), home / "tokenizer/token_bytes.pt"
            )

    def model(self, depth: int, architecture: str = "gpt") -> ModelFolder:
        """The trained d4 if `quality` has made it; else random weights, which take as long to run."""
        path = self.folder / "quality" / "model"
        if depth != 4 or not path.exists():
            path = self.folder / f"random_{architecture}{depth}"
        if not path.exists():
            shape: Report = {"head_dim": 64 if depth == 4 else 128, "architecture": architecture, "queries_per_key": 1}
            config = ModelConfig.from_depth(depth, vocab_size=8192, context=512, **shape)
            weights = build_model(config).initialize(0).state_dict()
            weights = {name: weight + 0.02 * torch.randn_like(weight) for name, weight in weights.items()}
            weights["head.weight"][self.tokenizer.bos :] = 0  # so that it never ends a reply
            tokenizer = self.tokenizer if architecture == "gpt" else Tokenizer(self.tokenizer.tokens)  # for llama.cpp
            save_model(path, config, weights, tokenizer, {})
        return ModelFolder.open(path)

    def ask_with_model(self, what: str, folder: ModelFolder, **given: object) -> Report:
        config, ours, theirs = folder.config, load_file(folder.path / WEIGHTS), {}
        for name, key in NAMES.items():
            theirs[key] = ours[name].view({"smear_gate": (1, -1)}.get(name, ours[name].shape or (1,)))
        for part, key in BLOCK_NAMES.items():
            found = {i: ours[f"blocks.{i}.{part}"] for i in range(config.depth) if f"blocks.{i}.{part}" in ours}
            theirs |= (
                {key.format(i): w for i, w in found.items()} if "{}" in key else {key: torch.stack([*found.values()])}
            )
        save_file(theirs, weights := self.folder / "peer" / "weights.safetensors")
        shape = {"sequence_len": config.context, "vocab_size": config.vocab_size, "n_layer": config.depth}
        shape |= {"n_head": config.heads, "n_kv_head": config.heads, "n_embd": config.width}
        return self.ask(what, shape=shape, weights=str(weights), **given)

    def ask(self, what: str, **given: object) -> Report:
        assert self.peer is not None
        return ask_peer(self.peer, what, {"device": self.world.device.type, **given}, self.peer_env)

    def pretrain(self, name: str, flags: str, **env: str) -> tuple[Lines, int, list[Report]]:
        words = f"-m nanochat pretrain --name {name} --overwrite {D4} {QUIET} {flags}".split()
        arguments, cache = [sys.executable, *words, f"--dir={self.folder}"], self.folder / "compiled" / name
        lines, memory = watch(arguments, os.environ | env, cache)
        return lines, memory, read_metrics(self.folder / name / "metrics.jsonl")

    def timed(self, flags: str = "", **env: str) -> tuple[Lines, int, list[Report]]:
        return self.pretrain("timed", f"--num-iterations {STEPS} --eval-every -1 {flags}", **env)

    def train(self) -> Report:
        """Only the first round finds the compile cache empty, so only it tells the start and the compiler's memory."""

        def started(lines: Lines) -> float:
            return next(at for at, line in lines if line.startswith("step 1/"))

        is_first, dtype = not (self.folder / "compiled/timed").exists(), f"--dtype {self.dtype}"
        lines, memory, metrics = self.timed(dtype)
        speed = tokens_per_second(metrics)
        report = {"train": speed}
        if self.world.device.type == "cpu":
            report["default_train"] = tokens_per_second(self.timed()[2]) if cpu_is_fast_at_bf16() else speed
            report["spinning"] = speed / tokens_per_second(self.timed(dtype, GOMP_SPINCOUNT="300000")[2])
            with busy_programs(torch.get_num_threads()):
                report["busy"] = tokens_per_second(self.timed(dtype)[2]) / speed
        if not is_first:
            return report
        late = 4096 / metrics[1]["tokens_per_second"]  # we report a step when the next has ended
        plain_lines, _, _ = self.pretrain("timed", f"--num-iterations 1 --eval-every -1 --no-compile {dtype}")
        rows, began = (
            PackedCorpus.open(self.folder, self.tokenizer, self.folder / "tokenizer").train,
            time.perf_counter(),
        )
        for step in range(100):
            list(rows.shuffled(8 * step, 8 * step + 8, 0).micro_batches(0, 1, 8))
        data_share = (time.perf_counter() - began) / 100 / (4096 / speed)
        starts = {"start": started(lines) - late, "plain_start": started(plain_lines)}
        return report | {"memory": memory / 1e9, "data_share": 100 * data_share, **starts}

    def peer_train(self) -> Report:
        assert self.peer is not None
        words = f"-m scripts.base_train {D4} {QUIET} --num-iterations {STEPS} --eval-every -1".split()
        is_first = not (cache := self.folder / "compiled/peer").exists()
        lines, memory = watch([sys.executable, *words], peer_environment(self.peer, self.peer_env), cache, self.peer)
        steps = [(at, float(match[1])) for at, line in lines if (match := re.match(r"step .*\| dt: ([\d.]+)ms", line))]
        speed = median(4096_000 / milliseconds for _, milliseconds in steps[WARM_STEPS:])
        once = {"memory": memory / 1e9, "start": steps[0][0]} if is_first else {}
        return {"train": speed, "default_train": speed, **once}  # on a CPU its default is fp32

    def quality(self) -> Report:
        _, _, metrics = self.pretrain("quality", f"--num-iterations 400 --eval-every 400 --dtype {self.dtype}")
        return {"bpb": metrics[-1]["val_bpb"]}

    def pack(self) -> Report:
        corpus, began = Corpus.open(self.folder), time.perf_counter()
        with redirect_stdout(sys.stderr):
            pack_corpus(corpus, self.folder / "long", self.folder / "tokenizer", 2048, crop=True, overwrite=True)
        seconds, rows = time.perf_counter() - began, json.loads((self.folder / "long/done.json").read_text())["rows"]
        self.packed_tokens = 2048 * sum(rows.values())
        return {"pack": self.packed_tokens / seconds}

    def peer_pack(self) -> Report:
        return self.ask("pack", tokens=self.packed_tokens)

    def core(self) -> Report:
        folder, bundle = self.model(4), open_bundle(self.folder, self.bundle)
        model, kernels = load_for_inference(folder, self.world, getattr(torch, self.dtype))
        began = time.perf_counter()
        scorer = choose_scorer(model, kernels, folder.tokenizer, self.world)
        samples = evaluate_core(scorer, bundle, self.world, self.core_examples).samples
        return {"core": time.perf_counter() - began, "verdicts": [sample.correct for sample in samples]}

    def peer_core(self) -> Report:
        tasks = [
            (
                {"task_type": task.kind, "num_fewshot": task.shots, "continuation_delimiter": task.delimiter},
                task.examples(),
            )
            for task in open_bundle(self.folder, self.bundle).tasks
        ]
        (file := self.folder / "peer" / "tasks.json").write_text(json.dumps(tasks))
        return self.ask_with_model("core", self.model(4), tasks=str(file), examples=self.core_examples)

    def prompts(self, count: int) -> list[list[int]]:
        texts = read_documents(Corpus.open(self.folder).shards("val")[0])
        return [[self.tokenizer.bos, *self.tokenizer.encode(next(texts))[: PROMPT_TOKENS - n]] for n in range(count)]

    def decode(self) -> Report:
        def speed(engine: Engine, count: int) -> float:
            prompts = self.prompts(count)
            engine.generate([Request(prompt, 4) for prompt in prompts])
            began = time.perf_counter()
            replies = engine.generate([Request(prompt, NEW_TOKENS) for prompt in prompts])
            return sum(map(len, replies)) / (time.perf_counter() - began)

        report: Report = {}
        for depth in (4, 12):
            folder = self.model(depth)
            settings = EngineSettings(model=folder.path, compile=True)
            engine = load_engine(settings, folder, self.world, getattr(torch, self.dtype))
            report[f"decode{depth}"] = speed(engine, 1)
        return report | {"decode16": speed(engine, 16)}

    def peer_decode(self) -> Report:
        report: Report = {}
        for depth in (4, 12):
            given = {"prompts": self.prompts(1), "tokens": NEW_TOKENS}
            report[f"decode{depth}"] = self.ask_with_model("decode", self.model(depth), **given)["speed"]
        return report | {"decode16": report["decode12"]}  # it takes different prompts one after another
