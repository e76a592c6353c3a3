"""Sums told as one-line stories, for reinforcement learning on a tiny model.

    I had 482 apples and ate 17. What is left?   →   [call 482-17] [output 465] It is 465

No conversation teaches these words. After `arithmetic` a model can copy two numbers into the calculator, but it
has to guess the sign between them. It is told only whether its answer was right.
"""

from pathlib import Path
from random import Random

from nanochat.tasks.task import Problem, calculated_reply, number_problem, split_of

SIZES = {"train": 800, "test": 400}
SPLITS = tuple(SIZES)

STORIES = {
    "+": ("I had {a} {things} and found {b}. What is the total?", "Join {a} {things} with {b}."),
    "-": ("I had {a} {things} and lost {b}. What is left?", "Of {a} {things}, remove {b}."),
    "*": ("There are {a} rows of {b} {things}. Count them.", "Repeat {a} {things} for {b} days."),
    "/": ("Share {a} {things} among {b} friends.", "Spread {a} {things} across {b} bags."),
}
THINGS = ("coins", "books", "keys", "cards", "files", "stones")


def problems(split: str, task_data: Path | None) -> list[Problem]:
    random, made = Random(f"stories/{split}"), list[Problem]()
    while len(made) < SIZES[split]:
        a, sign, b = random.randint(100, 999), random.choice("+-*/"), random.randint(2, 99)
        if split_of(f"{a}{sign}{b}") == split:
            question = random.choice(STORIES[sign]).format(a=a, b=b, things=random.choice(THINGS))
            made.append(number_problem(question, calculated_reply(f"{a}{sign}{b}", "It is")))
    return made
