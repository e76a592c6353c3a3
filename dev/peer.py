"""Measuring a checkout of karpathy/nanochat through its public functions.

Its package has our name, so this file runs again as a script, in a process where `nanochat` is the peer's.
"""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

Report = dict[str, Any]


def peer_environment(peer: Path, extra: dict[str, str]) -> dict[str, str]:
    if not (peer / "nanochat" / "gpt.py").exists():
        raise FileNotFoundError(f"--peer {peer} is not a checkout of karpathy/nanochat")
    return os.environ | {"PYTHONPATH": str(peer.resolve())} | extra


def ask_peer(peer: Path, what: str, given: Report, env: dict[str, str] | None = None, timeout: float = 3600) -> Report:
    arguments = [sys.executable, str(Path(__file__).resolve()), what, json.dumps(given)]
    environment = peer_environment(peer, env or {})
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=timeout)
    if result.returncode:
        raise RuntimeError(f"the peer's {what} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def theirs(module: str) -> Any:
    return import_module(f"nanochat.{module}")


def their_model(shape: Report, device: str, weights: str | None = None) -> Any:
    import torch
    from safetensors.torch import load_file

    with torch.device("meta"):
        model = theirs("gpt").GPT(theirs("gpt").GPTConfig(**shape))
    model.to_empty(device=device).init_weights()
    if weights:
        model.load_state_dict(load_file(weights))
    return model


def pack(device: str, tokens: int) -> Report:
    tokenizer, began, kept = theirs("tokenizer").get_tokenizer(), time.perf_counter(), 0
    loader = theirs("dataloader").tokenizing_distributed_data_loader_bos_bestfit(
        tokenizer, 32, 2048, "train", device=device
    )
    while kept < tokens:
        kept += next(loader)[0].numel()
    return {"pack": kept / (time.perf_counter() - began)}


def core(device: str, shape: Report, weights: str, tasks: str, examples: int) -> Report:
    """One example at a time from the whole shuffled list, so that it draws the shots that we do."""
    model, tokenizer = their_model(shape, device, weights).eval(), theirs("tokenizer").get_tokenizer()
    began, verdicts = time.perf_counter(), []
    for meta, data in json.loads(Path(tasks).read_text()):
        for index in range(min(examples, len(data))):
            verdicts.append(bool(theirs("core_eval").evaluate_example(index, model, tokenizer, data, device, meta)))
    return {"core": time.perf_counter() - began, "verdicts": verdicts}


def decode(device: str, shape: Report, weights: str, prompts: list[list[int]], tokens: int) -> Report:
    """It has no batch of different prompts, so they go one after another."""
    engine = theirs("engine").Engine(their_model(shape, device, weights).eval(), theirs("tokenizer").get_tokenizer())
    list(engine.generate(prompts[0], max_tokens=4, temperature=0))
    began = time.perf_counter()
    count = sum(1 for prompt in prompts for _ in engine.generate(prompt, max_tokens=tokens, temperature=0))
    return {"speed": count / (time.perf_counter() - began)}


def recipe_step(toy: bool) -> Report:
    """One rank's share of a d24 step. Alone it updates every weight, so an eighth of that time counts."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    depth, heads, context, vocab_size, rows = (2, 1, 32, 128, 1) if toy else (24, 12, 2048, 32_768, 16)
    shape = {"sequence_len": context, "vocab_size": vocab_size, "n_layer": depth, "n_embd": 128 * heads}
    model = their_model(shape | {"n_head": heads, "n_kv_head": heads}, device)

    def suits_fp8(module: Any, name: str) -> bool:
        return isinstance(module, torch.nn.Linear) and all(n % 16 == 0 and n >= 128 for n in module.weight.shape)

    if not toy:
        theirs("fp8").convert_to_float8_training(model, module_filter_fn=suits_fp8)
    optimizer, forward = model.setup_optimizer(), model if toy else torch.compile(model, dynamic=False)
    inputs, targets = torch.randint(vocab_size, (2, rows, context), device=device)

    def now() -> float:
        torch.zeros((), device=device).item()
        return time.perf_counter()

    steps = []
    for _ in range(6):
        began = now()
        for _ in range(4):
            (forward(inputs, targets) / 4).backward()
        updating = now()
        optimizer.step()
        model.zero_grad()
        steps.append(updating - began + (now() - updating) / 8)
    seconds = median(steps[2:])
    speed = 4 * rows * context / seconds
    return {"step_seconds": seconds, "tokens_per_second": speed, "projected_minutes_on_eight": 5568 * seconds / 60}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
