"""A prompt that continues what a row already holds is read only from where it differs."""

import random
import weakref

import pytest
import torch

from nanochat.inference.dialogue import Dialogue
from nanochat.inference.engine import Engine, Request, Scheduler
from nanochat.inference.load import fast_engine
from nanochat.kernels.onnx_model import in_onnx
from nanochat.model.cache import KVCache
from tests.inference.test_engine import BYTES
from tests.models import FAST, TUNED_SHAPE, random_model


@pytest.fixture(scope="module")
def model():
    return random_model(vocab_size=256, context=512, **TUNED_SHAPE).requires_grad_(False)


def count_reading(engine):
    """The sizes of the pieces of prompts that the engine reads from now on."""
    hidden, sizes = engine.model.hidden, []

    def counting(tokens, cache):
        sizes.extend([tokens.size(1)] * (tokens.size(1) > 1))
        return hidden(tokens, cache)

    engine.model.hidden = counting
    return sizes


@pytest.mark.parametrize("kind", ["plain", "fixed", "onnx"])
def test_prompts_that_share_their_beginnings_get_the_plain_models_odds(model, kind):
    engine = Engine(in_onnx(model), BYTES) if kind == "onnx" else fast_engine(model, BYTES, FAST, 3, kind == "fixed")
    engine.burst, rng = 3, random.Random(0)
    scheduler, read = Scheduler(engine, rows=3, capacity=256, piece=24), count_reading(engine)
    said, prompts, made = [rng.choices(range(256), k=50)], {}, {}
    for _ in range(24):
        earlier = rng.choice(said[-2:])
        prompt = earlier[: rng.choice([40, len(earlier) - 1, 999])] + rng.choices(range(256), k=rng.choice([0, 1, 30]))
        number = scheduler.add(Request(prompt[:200], rng.choice([1, 4, 9]), alternatives=0))
        prompts[number], made[number] = prompt[:200], []
        for _ in range(rng.choice([1, 9, 9])):
            for token in scheduler.step():
                made[token.request].append(token)
        if rng.random() < 0.3:
            scheduler.cancel(number)
        said.append(prompts[number] + [token.id for token in made[number]])
    assert sum(read) < 0.6 * sum(map(len, prompts.values()))
    for number, tokens in made.items():
        ids = torch.tensor([prompts[number] + [token.id for token in tokens]])
        truth = model(ids)[0, len(prompts[number]) - 1 : -1].log_softmax(-1).amax(-1).tolist()
        assert [token.odds.chosen for token in tokens] == pytest.approx(truth, abs=1e-4)


def test_a_replys_last_token_is_read_when_the_next_prompt_holds_it(model):
    engine, prompt = fast_engine(model, BYTES, FAST), list(range(60))
    scheduler, read = Scheduler(engine, rows=1, capacity=256), count_reading(engine)
    prompt += [token.id for token in scheduler.stream([Request(prompt[:], 4)])] + [7, 8]
    [token] = scheduler.stream([Request(prompt, 1, alternatives=0)])
    truth = model(torch.tensor([prompt]))[0, -1].log_softmax(-1).max()
    assert read == [59, 2] and token.odds.chosen == pytest.approx(float(truth), abs=1e-4)


def test_a_prompt_is_read_whole_to_be_scored_and_after_a_failure(model):
    engine, prompt = fast_engine(model, BYTES, FAST), list(range(60))
    scheduler, read = Scheduler(engine, rows=1, capacity=256), count_reading(engine)
    for scored in (False, False, True):
        [token] = scheduler.stream([Request(prompt, 1, score_prompt=scored)])
    assert read == [59, 59] and len(token.prompt_logprobs) == 59
    scheduler.empty_rows()
    assert list(scheduler.stream([Request(prompt, 1)])) and read == [59] * 3


def test_a_chat_reads_only_its_new_turn_and_says_the_same():
    engine = fast_engine(random_model(vocab_size=BYTES.vocab_size, context=512), BYTES, FAST)
    dialogue, read = Dialogue(engine, 5, 0, None, 0), count_reading(engine)
    list(dialogue.ask("A long first question. " * 4))
    anew = Dialogue(engine, 5, 0, None, 0, turns=list(dialogue.turns))
    assert list(dialogue.ask("And?")) == list(anew.ask("And?"))
    assert read[1] < 25 < read[0] < read[2]


def test_a_chat_goes_on_after_a_reply_that_was_broken_off():
    engine = fast_engine(random_model(vocab_size=BYTES.vocab_size, context=512), BYTES, FAST)
    dialogue = Dialogue(engine, 20, 0, None, 0)
    list(dialogue.ask("A long first question. " * 4))
    next(dialogue.ask("And?"))
    anew = Dialogue(engine, 20, 0, None, 0, turns=list(dialogue.turns))
    assert list(dialogue.ask("Go on.")) == list(anew.ask("Go on."))


def test_a_growing_chat_holds_one_cache_that_fits_the_context(monkeypatch):
    engine = fast_engine(random_model(vocab_size=BYTES.vocab_size, context=1024), BYTES, FAST)
    empty, caches, capacities = KVCache.empty, [], []

    def the_only_cache(*shape):
        assert not [earlier for earlier in caches if earlier() is not None]
        cache = empty(*shape)
        caches.append(weakref.ref(cache.keys[0]))
        capacities.append(cache.tokens.size(1))
        return cache

    monkeypatch.setattr(KVCache, "empty", the_only_cache)
    dialogue = Dialogue(engine, 2, 0, None, 0)
    for length in (50, 700, 100, 700, 1100):  # the last alone is longer than the context
        list(dialogue.ask("?" * length))
    assert capacities == [256, 1024, 1280]


@pytest.mark.parametrize(("piece", "wanted"), [(None, [40, 639]), (320, [40, 320, 279])])
def test_a_long_prompt_keeps_a_short_beginning_only_if_it_is_read_in_pieces(model, piece, wanted):
    engine, prompts = fast_engine(model, BYTES, FAST, max_rows=1), [list(range(41)), [*range(40), *[7] * 600]]
    engine.piece, read = piece, count_reading(engine)
    engine.generate([Request(prompt, 1) for prompt in prompts])
    assert read == wanted
