"""Generated sums, which teach the model to reach for the calculator.

    What is 482 times 17?   →   [call 482*17] [output 8194] The answer is 8194

A small model cannot learn to multiply, but it can learn to copy: the numbers into the call, and the result
into its reply. The conversations are short enough for a context of 128 tokens.
"""

from pathlib import Path
from random import Random

from nanochat.tasks.identity import casually, small_talk
from nanochat.tasks.task import GeneratedTask, Problem, calculated_reply, exchange, number_problem, split_of
from nanochat.tokenizer.chat import Conversation

SIZES = {"train": 20_000, "test": 1000}
SPLITS = tuple(SIZES)

NAMES = {"+": "plus", "-": "minus", "*": "times", "/": "divided by"}
PLAIN_SHARE = 0.4  # of questions read exactly "What is 482 times 17?"
# Ways to write the sum itself. Each goes into any of the FRAMES.
PHRASES = {
    "+": ("{a} plus {b}", "{a} + {b}", "{a}+{b}", "the sum of {a} and {b}", "{a} added to {b}"),
    "-": ("{a} minus {b}", "{a} - {b}", "{a}-{b}", "{a} take away {b}"),
    "*": ("{a} times {b}", "{a} * {b}", "{a}*{b}", "{a} x {b}", "{a} multiplied by {b}", "the product of {a} and {b}"),
    "/": ("{a} divided by {b}", "{a} / {b}", "{a}/{b}", "{a} over {b}"),
}
FRAMES = (
    "What is {}?",
    "What's {}?",
    "How much is {}?",
    "Calculate {}.",
    "Compute {}.",
    "Work out {}.",
    "Find {}.",
    "Tell me {}.",
    "Can you tell me {}?",
    "Please calculate {}.",
    "What does {} equal?",
    "I need {}.",
    "{}?",
    "{} =",
)
SENTENCES = {
    "+": ("Add {a} and {b}.", "Add {a} to {b}.", "I have {a} coins and get {b} more. How many now?"),
    "-": ("Subtract {b} from {a}.", "From {a}, subtract {b}.", "Start at {a} and go down by {b}."),
    "*": ("Multiply {a} by {b}.", "Multiply {a} and {b}.", "{a} boxes hold {b} each. How many in all?"),
    "/": ("Divide {a} by {b}.", "Split {a} into {b} equal parts. How big is each?"),
}
LEAD_INS = ("The answer is", "The result is", "That is", "It is")


def load(split: str, task_data: Path | None) -> GeneratedTask:
    random = Random(f"arithmetic/{split}")
    return GeneratedTask([_conversation(random, split) for _ in range(SIZES[split])])


def problems(split: str, task_data: Path | None) -> list[Problem]:
    return [number_problem(question, reply) for question, reply in load(split, task_data).last_exchanges().items()]


def _conversation(random: Random, split: str) -> Conversation:
    """A model that has only seen first turns falls apart on its second, so some conversations go on."""
    earlier = random.choices((0, 1, 2), weights=(75, 18, 7))[0]
    turns: Conversation = []
    for _ in range(earlier):
        turns += small_talk(random) if random.random() < 0.25 else one_sum(random, split)
    return turns + one_sum(random, split)


def one_sum(random: Random, split: str) -> Conversation:
    while True:
        a, sign, b = _number(random), random.choice("+-*/"), _number(random)
        if sign == "/" and b.isdigit() and 0 < int(b) < 500 and random.random() < 0.3:
            a = str(int(b) * random.randint(1, 999 // int(b)))  # by chance, hardly any would come out even
        if split_of(a + sign + b) == split and (sign, b) != ("/", "0"):
            break
    if random.random() < PLAIN_SHARE:
        question = f"What is {a} {NAMES[sign]} {b}?"
    else:
        framed = random.choice(FRAMES).format(random.choice(PHRASES[sign]))
        wording = framed if random.random() < 0.8 else random.choice(SENTENCES[sign])
        question = casually(wording.format(a=a, b=b), random)
    return exchange(question, calculated_reply(a + sign + b, random.choice(LEAD_INS)))


def _number(random: Random) -> str:
    if random.random() < 0.02:
        return f"{random.randrange(100)}.{random.randint(1, 9)}"
    digits = random.choices((1, 2, 3, 4, 5), weights=(16, 28, 53, 2, 1))[0]
    return str(random.randrange(10 ** (digits - 1) if digits > 1 else 0, 10**digits))
