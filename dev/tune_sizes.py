"""Fine-tune one model many times on small tasks, to tune the rule in `nanochat/run/sizes.py`.

    python dev/tune_sizes.py MODEL DATA orders:150:lora:4:3:2 subjects:500:full:8:2:1

A trial is TASK:EXAMPLES:lora|full:EXAMPLES_A_STEP:PASSES:RATE, where RATE multiplies the usual learning rates. With
`dpo-` before lora or full, it prefers each answer to another example's. It prints a line of JSON, with the loss on 256
unseen examples and the share of them whose every token is the model's first choice, and the loss on a page of
other text. No passes give the figures from before training.

The model, optimizer, packing and schedule are `sft`'s. To save time, nothing is stored or replayed, a template's
system message gives way to a word, and the head skips the tokens that are not learned.
`orders` and `dates` are generated. `subjects` asks which of MMLU's subjects a question is from, and `facts` is
BIG-bench's questions from Wikidata. DATA holds a folder for `--task-data`, named tasks, and CORE's eval_bundle.
"""

import calendar
import json
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.checkpoint import ModelFolder
from nanochat.data.best_fit import pack_whole
from nanochat.data.rows import Batch, permutation
from nanochat.kernels.accelerate import accelerate
from nanochat.kernels.assembly import make_optimizer
from nanochat.kernels.choose import choose_kernels
from nanochat.model.config import round_up
from nanochat.model.layers import Transformer
from nanochat.model.lora import add_adapters
from nanochat.optim.plain import StepSettings
from nanochat.run.forgetting import GENERAL_TEXT
from nanochat.runtime.world import World
from nanochat.tasks.task import exchange
from nanochat.tokenizer.chat import Conversation, chat_tokens, render
from nanochat.train import dpo
from nanochat.train.hyperparams import POLICY_LRS, FinetuneSchedule, LearningRates, PolicySchedule, parameter_groups
from nanochat.train.loop import Loss, StepBatch, train

Example = tuple[str, str]  # a question and its answer
UNSEEN = 256
WORLD = World(torch.device("cpu"))
COUNTS = {"a pair of": 2, "three": 3, "four": 4, "five": 5, "half a dozen": 6, "eight": 8, "ten": 10, "a dozen": 12}
ITEMS = "lamp mug chair towel pen bowl rug vase plate candle pillow basket mirror clock spoon jar hat sock kite drum"
CITIES = {"Paris": "FR", "Lyon": "FR", "Berlin": "DE", "Munich": "DE", "Rome": "IT", "Milan": "IT", "Madrid": "ES"}
CITIES |= {"Tokyo": "JP", "Osaka": "JP", "Boston": "US", "Dallas": "US", "Toronto": "CA", "Delhi": "IN", "Oslo": "NO"}
ORDERS = "Send {} {}s to {}.", "{2} needs {0} {1}s", "Can you ship {} {}s? I live in {}.", "order: {} {}s, {}"


def order(random: Random, unseen: bool) -> Example:
    item = random.choice(ITEMS.split()[14:] if unseen else ITEMS.split()[:14])
    count, city = random.choice(list(COUNTS)), random.choice(list(CITIES))
    answer = {"item": item, "n": COUNTS[count], "to": CITIES[city]}
    return random.choice(ORDERS).format(count, item, city), json.dumps(answer)


def date(random: Random, unseen: bool) -> Example:
    year, month, day = random.randint(1950, 2030), random.randint(1, 12), random.randint(1, 28)
    name = random.choice((calendar.month_name, calendar.month_abbr))[month]
    forms = f"{name} {day}, {year}", f"{day} {name} {year}", f"{day}.{month}.{year}", f"{month}/{day}/{year}"
    return random.choice(forms), f"{year}-{month:02}-{day:02}"


def examples(task: str, count: int, data: Path) -> tuple[list[Example], list[Example]]:
    """Those to learn, and the unseen ones."""
    random = Random(task)
    if make := {"orders": order, "dates": date}.get(task):
        unseen = [make(random, True) for _ in range(UNSEEN)]
        return [make(random, False) for _ in range(count)], unseen
    if task == "facts":
        lines = (data / "eval_bundle/eval_data/world_knowledge/bigbench_qa_wikidata.jsonl").read_bytes().splitlines()
        pairs = {row["context"]: row["continuation"] for row in map(json.loads, lines)}
    else:
        rows = pq.read_table(data / "tasks/cais/mmlu/all/test-00000-of-00001.parquet").to_pylist()
        pairs = {row["question"]: row["subject"].replace("_", " ") for row in rows}
    short = sorted(pairs.items(), key=lambda pair: len(pair[0] + pair[1]))[: 5000 + UNSEEN]
    random.shuffle(short)
    return short[UNSEEN : UNSEEN + count], short[:UNSEEN]


def as_batch(rows: list[Any]) -> Batch:
    length = max(len(ids) for ids, _ in rows)
    ids, mask = (np.array([np.pad(row[side], (0, length - len(row[side]))) for row in rows]) for side in (0, 1))
    return Batch(ids[:, :-1], ids[:, 1:], mask[:, 1:])


def learned_logits(model: Transformer, batch: Batch) -> tuple[Tensor, Tensor]:
    logits = model.logits(model.hidden(torch.from_numpy(batch.inputs))[torch.from_numpy(batch.mask)])
    return logits, torch.from_numpy(batch.targets[batch.mask])


def summed_loss(model: Transformer, batch: Batch, world: World) -> Tensor:
    return F.cross_entropy(*learned_logits(model, batch), reduction="sum")


def trial(start: ModelFolder, data: Path, spec: str) -> dict[str, Any]:
    task, size, kind, *sizes = spec.split(":")
    count, per_step, passes, rate = int(size), int(sizes[0]), float(sizes[1]), float(sizes[2])
    began = time.process_time()
    seen, unseen = examples(task, count, data)
    is_dpo, dtype = kind.startswith("dpo"), torch.bfloat16 if start.config.width >= 256 else torch.float32

    def row(question: str, answer: str) -> Any:
        system: Conversation = [{"role": "system", "content": "Help."}] if start.tokenizer.template else []
        return tuple(map(np.array, render(start.tokenizer, system + exchange(question, answer))))

    model = start.load(WORLD.device, torch.float32)
    if kind.endswith("lora"):
        add_adapters(model, 16, 42, () if is_dpo else chat_tokens(start.tokenizer))
    usual = POLICY_LRS if is_dpo else LearningRates(weight_decay=0.0)
    kernels = choose_kernels(WORLD, dtype, start.config.head_dim, for_training=True)
    optimizer = make_optimizer(parameter_groups(model, usual.times(rate)), WORLD, dtype, kernels, False)
    optimizer.publish_weights()
    fast, figures = accelerate(model, kernels), {}

    @torch.no_grad()
    def paired(pairs: list[Example]) -> list[dpo.Pair]:
        made = [dpo.Pair(row(*pair), row(pair[0], pairs[at - 1][1])) for at, pair in enumerate(pairs)]
        odds = torch.cat([dpo.log_odds(fast, made[at : at + 16], WORLD) for at in range(0, len(made), 16)])
        return [pair._replace(start_log_odds=each) for pair, each in zip(made, odds.tolist(), strict=True)]

    schedule: Callable[[int], StepSettings]
    loss: Loss
    batches: Callable[[int], StepBatch]
    if is_dpo:
        steps, held_out = math.ceil(passes * count / per_step), paired(unseen)
        schedule, loss = PolicySchedule(steps), partial(dpo.dpo_loss, beta=0.1)
        batches = dpo.DPOSteps(paired(seen), per_step, 0.1, steps, schedule, 42, 0).batch_at
    else:
        singles = [row(*pair) for pair in seen]
        groups = pack_whole(((len(each[0]), each) for each in singles), round_up(max(len(i) for i, _ in singles), 16))
        rows = [tuple(map(np.concatenate, zip(*group, strict=True))) for group in groups]
        per_step = max(1, round(per_step * len(rows) / count))
        steps = math.ceil(passes * len(rows) / per_step)
        schedule, loss = FinetuneSchedule(steps), summed_loss

        def batch_at(step: int) -> Batch:
            places = range(step * per_step, (step + 1) * per_step)
            return as_batch([rows[permutation(len(rows), 42, at // len(rows))[at % len(rows)]] for at in places])

        batches = batch_at

    for _ in train(fast, optimizer, batches, schedule, range(steps), WORLD, per_step, loss):
        pass
    with torch.no_grad():
        batch = as_batch([row(*pair) for pair in unseen])
        logits, targets = learned_logits(fast, batch)
        hits = (logits.argmax(dim=1) == targets).split(batch.mask.sum(axis=1).tolist())
        figures["loss"] = float(F.cross_entropy(logits, targets))
        figures["right"] = float(np.mean([bool(each.all()) for each in hits]))
        if is_dpo:
            margins = 0.1 * (dpo.log_odds(fast, held_out, WORLD) - torch.tensor([each[2] for each in held_out]))
            figures["dpo_loss"] = float(-F.logsigmoid(margins).mean())
            figures["preferred"] = float((margins > 0).float().mean())
        text = torch.tensor([start.tokenizer.encode(GENERAL_TEXT)[: min(512, start.config.context)]])
        figures["general_loss"] = float(fast.loss(text[:, :-1], text[:, 1:])) / text[:, 1:].numel()
    figures = {name: round(value, 4) for name, value in figures.items()}
    return {"trial": spec, "steps": steps, **figures, "cpu_seconds": round(time.process_time() - began)}


if __name__ == "__main__":
    start = ModelFolder.open(Path(sys.argv[1])).for_chat()
    for spec in sys.argv[3:]:
        print(json.dumps(trial(start, Path(sys.argv[2]), spec)), flush=True)
