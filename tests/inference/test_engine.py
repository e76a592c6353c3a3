import io
import itertools
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from nanochat.inference.dialogue import Dialogue, readable
from nanochat.inference.engine import Request, Scheduler, plain_greedy
from nanochat.inference.load import fast_engine
from nanochat.inference.sampling import Penalties, Sampler, plain_sample
from nanochat.kernels.choose import make_compiler
from nanochat.runtime.console import print_stream
from nanochat.tokenizer.bpe import Tokenizer
from tests.models import CPU, FAST, TUNED_SHAPE, random_model

BYTES = Tokenizer([bytes([byte]) for byte in range(256)])


@pytest.fixture(scope="module")
def model():
    return random_model(vocab_size=256, context=64, **TUNED_SHAPE)  # it cannot write a special token, so it never stops


def scripted(script, burst=1):
    """An engine whose model writes `script[i]` as a reply's token i, wherever it is free to."""
    engine = fast_engine(random_model(vocab_size=BYTES.vocab_size, context=64), BYTES, FAST)
    hidden, engine.burst, starts = engine.model.hidden, burst, []

    def prefill(tokens, cache):
        starts.append(cache.span[1] + tokens.size(1))
        return hidden(tokens, cache)

    def decode(tokens, cache):
        hidden(tokens, cache)
        return F.one_hot(torch.tensor([[[*script, *b"never" * 9][int(cache.lengths) - 1 - starts[-1]]]]), 265).float()

    engine.model.hidden, engine.model.forward = prefill, decode
    return engine


@pytest.mark.parametrize("burst", [1, 5])
@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_different_prompts_share_a_batch_and_each_gets_its_own_reply(model, burst, fixed_shapes):
    lengths = [(1, 30), (140, 3), (7, 1), (20, 150), (3, 0), (5, 12), (2, 9)]
    requests = [Request(list(range(n, 2 * n))[:n] if n < 128 else list(range(n)), count) for n, count in lengths]
    wanted = [plain_greedy(model, request.prompt, request.max_tokens) for request in requests]
    engine = fast_engine(model, BYTES, FAST, max_rows=3, fixed_shapes=fixed_shapes)
    engine.burst = burst
    assert engine.generate(requests) == wanted and getattr(engine, "sound", False) == fixed_shapes


def test_the_fixed_step_compiles_once_and_a_broken_one_gives_way(model, capsys):
    graphs, requests = [], [Request([1, 2, 3], 9), Request([4], 4), Request([5, 6], 20)]
    wanted = fast_engine(model, BYTES, FAST).generate(requests)
    counting = make_compiler(lambda graph, inputs: graphs.append(graph) or graph.forward)
    for compiler in (counting, lambda function: lambda *inputs: -function(*inputs)):
        assert (
            fast_engine(model, BYTES, replace(FAST, compile=compiler), 2, fixed_shapes=True).generate(requests)
            == wanted
        )
    assert len(graphs) == 1 and capsys.readouterr().err.count("Not using the fixed-shape") == 1


def test_the_host_looks_at_the_tokens_once_a_burst(model, monkeypatch):
    engine, looks = fast_engine(model, BYTES, FAST, fixed_shapes=True), []
    engine.burst = 8
    for name in ("tolist", "item", "__int__", "__bool__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, real=real: looks.append(1) or real(self))
    assert len(engine.generate([Request([1, 2], 32, 1.0, 5)])[0]) == 32 and len(looks) == 4


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(model):
    engine = fast_engine(model, BYTES, FAST)
    requests = [Request([1, 2], 20, 1.0, None, 0), Request([1, 2], 20, 1.0, 5, 1), Request([3], 9)]
    assert engine.generate(requests) == [engine.generate([request])[0] for request in requests]
    singly, engine.burst = engine.generate(requests), 7
    assert engine.generate(requests) == singly
    assert engine.generate([Request([1, 2], 20, 1.0, None, 7)]) != engine.generate(requests[:1])


def test_requests_come_and_go_between_steps(model):
    scheduler, heard = Scheduler(fast_engine(model, BYTES, FAST), rows=2, capacity=40), {0: [], 1: [], 2: [], 3: []}

    def step():
        for token in scheduler.step():
            heard[token.request].append((token.id, token.last))

    prompts = [1, 2, 3], [9, 8], [5], [9, 8]  # the last is prefilled from the second's row
    scheduler.add(Request(prompts[0], 30))
    step()
    assert [scheduler.add(Request(prompt, 6)) for prompt in prompts[1:]] == [1, 2, 3]
    step()
    scheduler.cancel(0)
    scheduler.cancel(2)
    assert len(scheduler.running) == len(scheduler.waiting) == 1
    while scheduler.busy:
        step()
    assert heard[1] == heard[3] == list(zip(plain_greedy(model, [9, 8], 6), [False] * 5 + [True], strict=True))
    assert len(heard[0]) == 2 and not heard[2]


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_prompts_are_fed_in_pieces_between_the_tokens_of_a_running_reply(model, fixed_shapes):
    scheduler = Scheduler(fast_engine(model, BYTES, FAST, fixed_shapes=fixed_shapes), rows=4, capacity=120, piece=8)
    wishes = [([1], 40), ([2], 3), (list(range(3, 33)), 9), (list(range(50, 140)), 9)]
    requests = [Request(prompt, count, alternatives=0) for prompt, count in wishes]
    for request in requests:
        scheduler.add(request)
    steps = []
    while scheduler.busy:
        steps.append(scheduler.step())
    for number, request in enumerate(requests):  # the second ends early, which moves a half-read prompt's row
        made = [token for step in steps for token in step if token.request == number]
        ids = plain_greedy(model, request.prompt, request.max_tokens)
        truth = model(torch.tensor([request.prompt + ids[:-1]]))[0, -len(ids) :].log_softmax(-1).amax(-1).tolist()
        assert [token.id for token in made] == ids
        assert [token.odds.chosen for token in made] == pytest.approx(truth, abs=1e-4)
    assert all(step[0].request == 0 for step in steps[:40])
    assert next(index for index, step in enumerate(steps) if any(token.request == 2 for token in step)) == 3


@pytest.mark.parametrize("burst", [1, 5])
def test_penalties_follow_their_definitions(model, burst):
    from transformers import RepetitionPenaltyLogitsProcessor

    def plain(penalties):
        tokens = [1, 2, 3]
        for _ in range(30):
            ids = torch.tensor([tokens])
            logits = RepetitionPenaltyLogitsProcessor(penalties.repetition)(ids, model(ids)[:, -1].detach())[0]
            for token, count in Counter(tokens[3:]).items():
                logits[token] -= count * penalties.frequency + penalties.presence
            tokens.append(int(logits.argmax()))
        return tokens[3:]

    rows = [
        Penalties(),
        Penalties(frequency=-0.3),
        Penalties(presence=-2),
        Penalties(repetition=0.5),
        Penalties(1, 1, 2.0),
    ]
    engine = fast_engine(model, BYTES, FAST)
    engine.burst = burst
    replies = engine.generate([Request([1, 2, 3], 30, penalties=row) for row in rows])
    assert replies == [plain(row) for row in rows] and len(set(map(tuple, replies))) >= 4


@pytest.mark.parametrize("top_k", [None, 2])
def test_a_broken_model_still_samples_tokens_that_exist(top_k):
    assert Sampler([1.0], [top_k], [1.0], 9, CPU)(torch.full((1, 9), torch.nan), torch.tensor([0.5])).item() < 9


def test_min_p_drops_tokens_far_less_likely_than_the_best():
    logits, draws = torch.tensor([1.0, 4, 2, 3]).log(), [(i + 0.5) / 70 for i in range(70)]
    drawn = Sampler([1.0] * 70, [None] * 70, [1.0] * 70, 4, CPU, [0.6] * 70)(logits.expand(70, 4), torch.tensor(draws))
    assert drawn.tolist() == [plain_sample(logits, 1, None, 1, draw, 0.6) for draw in draws] == [1] * 40 + [3] * 30


@pytest.mark.parametrize("burst", [1, 4])
def test_a_tokens_odds_are_the_models_own(model, burst):
    engine = fast_engine(model, BYTES, FAST)
    engine.burst = burst
    tokens = list(engine.stream([Request([7], 6), Request([1, 2], 6, 2.0, alternatives=3)]))
    assert all(token.odds is None for token in tokens if token.request == 0)
    tokens = [token for token in tokens if token.request == 1]
    truth = model(torch.tensor([[1, 2, *(token.id for token in tokens)]]))[0, 1:-1].log_softmax(-1).detach()
    for token, row in zip(tokens, truth, strict=True):
        assert token.odds.chosen == pytest.approx(float(row[token.id]), abs=1e-4)
        assert [other for other, _ in token.odds.likeliest] == row.topk(3).indices.tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "shares"),
    [
        (1.0, None, 1.0, [1, 4, 2, 3]),
        (0.5, None, 1.0, [1, 16, 4, 9]),
        (1.0, 2, 1.0, [0, 4, 0, 3]),
        (0.0, 9, 1.0, [0, 1, 0, 0]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, None, 0.65, [0, 4, 0, 3]),
        (1.0, None, 0.0, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_temperature_top_k_and_top_p(temperature, top_k, top_p, shares):
    logits, draws = (torch.tensor([1.0, 4, 2, 3]).log().expand(1000, 4), [(i + 0.5) / 1000 for i in range(1000)])
    sample = Sampler([temperature] * 1000, [top_k] * 1000, [top_p] * 1000, 4, CPU)
    counts = Counter(sample(logits, torch.tensor(draws)).tolist())
    assert [counts[token] for token in range(4)] == pytest.approx([1000 * s / sum(shares) for s in shares], abs=1)


@pytest.mark.parametrize(("top_ks", "V"), [([None, 1, 7], 30), ([3, 1, 7], 3000)])
def test_rows_with_different_settings_each_get_their_twins_token(top_ks, V):
    rows = list(itertools.product([0, 0.5, 1.5], top_ks, [0.3, 0.9, 1.0])) * 8
    random = torch.Generator().manual_seed(0)
    logits, draws = torch.randn(len(rows), V, generator=random), torch.rand(len(rows), generator=random)
    wanted = [plain_sample(logits[i], *row, float(draws[i])) for i, row in enumerate(rows)]
    assert Sampler(*map(list, zip(*rows, strict=True)), V, CPU)(logits, draws).tolist() == wanted


def test_ties_at_the_cut_fall_the_same_way_beside_a_row_without_a_cut():
    logits = torch.randn(1, 500, generator=torch.Generator().manual_seed(0)).mul(4).round() / 4
    alone, together = Sampler([1.0], [12], [1.0], 500, CPU), Sampler([1.0] * 2, [12, None], [1.0] * 2, 500, CPU)
    draws = torch.linspace(0, 0.999, 200)[:, None]
    tokens = [int(alone(logits, draw)) for draw in draws]
    assert tokens == [int(together(logits.expand(2, -1), draw.expand(2))[0]) for draw in draws]
    assert len(set(tokens)) == 16  # seven share the twelfth place


@pytest.mark.parametrize(("call", "shown"), [("482*17", "<<482*17=8194>> ok"), ("1/0", "<<1/0>> ok")])
@pytest.mark.parametrize("burst", [1, 5])
def test_the_calculators_result_is_forced_into_the_reply(call, shown, burst):
    guess = b"!" * 6 * ("=" in shown)  # what the model would have written in the result's place
    script = [BYTES.python_start, *call.encode(), BYTES.python_end, *guess, *b"ok", BYTES.assistant_end]
    tokens = list(scripted(script, burst).stream([Request([BYTES.bos, 0], 50)]))
    assert "".join(readable(BYTES, [token.id for token in tokens])) == shown
    forced = BYTES.decode([token.id for token in tokens if token.forced])
    assert forced == ("<|output_start|>8194<|output_end|>" if "=" in shown else "")


def test_a_reply_streams_whole_characters_and_bos_ends_it():
    engine = scripted([*"你好🙂".encode(), BYTES.bos])
    assert list(Dialogue(engine, 50, 0, None, 0).ask("hi")) == ["你", "好", "🙂"]


def test_a_long_chat_forgets_its_oldest_turns(capsys, monkeypatch):
    engine, prompts = scripted([*b"fine", BYTES.assistant_end]), []
    add = Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda self, request: prompts.append(request.prompt) or add(self, request))
    dialogue = Dialogue(engine, 10, 0, None, 0)
    for number in range(60):  # over ten times the context
        assert "".join(dialogue.ask(f"q{number}")) == "fine"
    turn = r"<\|user_start\|>q(\d+)<\|user_end\|><\|assistant_start\|>"
    assert re.fullmatch(rf"<\|bos\|>({turn}fine<\|assistant_end\|>)+{turn}", BYTES.decode(prompts[-1]))
    assert re.findall(turn, BYTES.decode(prompts[-1])) == ["55", "56", "57", "58", "59"]
    assert max(map(len, prompts)) <= 64 - 10 and "oldest turns" in capsys.readouterr().err
    assert "".join(dialogue.ask("x" * 700)) == "fine"  # one message longer than the context is still read


def test_a_models_text_cannot_command_the_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", terminal)
    print_stream(["a\x1b[2J", "\tb\n"])
    assert terminal.getvalue() == "a[2J\tb\n\n"
