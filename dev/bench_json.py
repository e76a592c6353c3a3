"""What a JSON schema costs: the time of a decoding step with one, and without.

.venv/bin/python dev/bench_json.py hf:HuggingFaceTB/SmolLM2-135M-Instruct [int8]
"""

import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanochat.runtime.hardware import settle_threads

settle_threads()  # as the command line does

from nanochat.inference.dialogue import chat_prompt  # noqa: E402
from nanochat.inference.engine import Engine, Request, Scheduler  # noqa: E402
from nanochat.inference.load import open_engine  # noqa: E402
from nanochat.model_flags import EngineSettings  # noqa: E402
from nanochat.runtime.console import print_table  # noqa: E402
from nanochat.schema import compile_schema  # noqa: E402

FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string", "maxLength": 40}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}
STEPS, ROUNDS = 64, 5


def step_seconds(engine: Engine, request: Request, count: int) -> float:
    """The mean for `count` replies, from when the prompt is read until one of them ends."""
    scheduler = Scheduler(engine, count, len(request.prompt) + request.max_tokens)
    for seed in range(count):
        scheduler.add(replace(request, seed=seed))
    scheduler.step()
    began, made = time.perf_counter(), 0
    while len(scheduler.running) == count:
        made += max(Counter(token.request for token in scheduler.step()).values())
    return (time.perf_counter() - began) / made


def main(model: Path, int8: bool) -> None:
    rows = []
    with open_engine(EngineSettings(model=model, quantize="int8" if int8 else None)) as engine:
        prompt, _ = chat_prompt(engine.tokenizer, [{"role": "user", "content": "Write a long story about ten people."}])
        free = Request(prompt, STEPS, temperature=0.6, top_k=50)
        bound = replace(free, constraint=compile_schema(SCHEMA, engine.tokenizer))
        for count in 1, 8:
            # In turns, so that noise hits both.
            rounds = [[step_seconds(engine, request, count) for request in (free, bound)] for _ in range(ROUNDS)]
            without, with_schema = (1000 * median(seconds) for seconds in zip(*rounds, strict=True))
            cost = median(second / first - 1 for first, second in rounds)
            rows.append([str(count), f"{without:.2f}", f"{with_schema:.2f}", f"{cost:+.1%}"])
    print_table(("replies", "ms a step", "with a schema", "cost"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["int8"])
