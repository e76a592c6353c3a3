"""Generated questions about the letters of words, which a model cannot see: it reads tokens.

    Spell "string".           →   s, t, r, i, n, g
    How many r in "error"?    →   [call 'error'.count('r')] [output 3] The count is 3

Spelling has to be learned token by token. Counting is left to the calculator. The words come from the prose
that ships with Python, so nothing is downloaded.
"""

import re
from pathlib import Path
from random import Random
from string import ascii_lowercase

from nanochat.tasks.identity import casually, small_talk
from nanochat.tasks.task import (
    GeneratedTask,
    Problem,
    calculated_reply,
    exact_problem,
    exchange,
    number_problem,
    said,
    split_of,
)
from nanochat.tokenizer.chat import Conversation

SIZES = {"train": 10_000, "test": 500}
SPLITS = tuple(SIZES)

SPELL = (
    "Spell {word}.",
    "Spell the word {word}.",
    "How do you spell {word}?",
    "How is {word} spelled?",
    "Can you spell {word}?",
    "Please spell out {word}.",
    "What are the letters of {word}?",
    "Write {word} letter by letter.",
)
COUNT = (
    "How many {letter} in {word}?",
    "How many {letter} are in {word}?",
    "How many {letter}'s are in {word}?",
    "How many {letter}'s are there in the word {word}?",
    "How many times does {letter} appear in {word}?",
    "How often does the letter {letter} occur in {word}?",
    "Count the letter {letter} in {word}.",
    "In the word {word}, how many {letter} are there?",
)
QUOTES = ("{}", "{}", '"{}"', "'{}'")
LEAD_INS = ("The count is", "The answer is", "I count")


def load(split: str, task_data: Path | None) -> GeneratedTask:
    random = Random(f"spelling/{split}")
    words = [word for word in _words() if split_of(word) == split]
    return GeneratedTask([_conversation(random, words) for _ in range(SIZES[split])])


def problems(split: str, task_data: Path | None) -> list[Problem]:
    return [
        number_problem(question, reply) if reply[0]["type"] == "python" else exact_problem(question, said(reply))
        for question, reply in load(split, task_data).last_exchanges().items()
    ]


def _words() -> list[str]:
    from pydoc_data.topics import topics

    found = re.findall(r"(?<=\s)[a-z]{3,12}(?=[.,]?\s)", "\n".join(topics.values()))
    return sorted({word for word in found if re.search("[aeiouy]", word)})


def _conversation(random: Random, words: list[str]) -> Conversation:
    turns: Conversation = []
    if random.random() < 0.15:
        turns += small_talk(random) if random.random() < 0.3 else _question(random, random.choice(words))
    return turns + _question(random, random.choice(words))


def _question(random: Random, word: str) -> Conversation:
    quoted = random.choice(QUOTES).format(word)
    if random.random() < 0.4:
        # With a space before it, each letter is a piece of its own, which no merge can join to the next.
        return exchange(casually(random.choice(SPELL).format(word=quoted), random), ", ".join(word))
    letter = random.choice(word if random.random() < 0.9 else ascii_lowercase)  # sometimes there are none
    question = casually(random.choice(COUNT).format(word=quoted, letter=letter), random)
    return exchange(question, calculated_reply(f"'{word}'.count('{letter}')", random.choice(LEAD_INS)))
