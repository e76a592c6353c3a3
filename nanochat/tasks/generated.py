"""The tasks that are made from templates and a fixed seed, so that nothing is downloaded.

In turn: arithmetic, spelling, stories and primer. All teach the model to use its calculator. `catalog.py` lists them.
"""

import re
import zlib
from decimal import Decimal
from pathlib import Path
from random import Random
from string import ascii_lowercase

from nanochat.tasks.identity import casually, small_talk
from nanochat.tasks.marking import SPELLED
from nanochat.tasks.task import GeneratedTask, Problem, calculated_reply, exact_problem, exchange, said
from nanochat.tokenizer.chat import Conversation, Part

NUMBER = r"-?(?:[0-9]+(?:,[0-9]+)*(?:\.[0-9]+)?|\.[0-9]+)"


def split_of(problem: str) -> str:
    """Holds out a twentieth of all problems by their text, so that no wording of one is ever trained on."""
    return "test" if zlib.crc32(problem.encode()) % 20 == 0 else "train"


def number_problem(question: str, solution: list[Part]) -> Problem:
    """A reply is right if its last number is the solution's. Only the last counts, so listing many is no use."""

    def last(reply: list[Part]) -> Decimal | None:
        numbers = re.findall(NUMBER, said(reply))
        return Decimal(numbers[-1].replace(",", "")) if numbers else None  # 1,000 and 1000.0 are equal

    return Problem(question, lambda reply: float(last(reply) == last(solution)), solution)


# Arithmetic: sums, which teach the model to reach for the calculator.
#
#     What is 482 times 17?   →   [call 482*17] [output 8194] The answer is 8194
#
# A small model cannot learn to multiply, but it can learn to copy: the numbers into the call, and the result
# into its reply. The conversations are short enough for a context of 128 tokens.

ARITHMETIC_SIZES = {"train": 20_000, "test": 1000}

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
SUM_LEAD_INS = ("The answer is", "The result is", "That is", "It is")
WORDED_SUMS, FAILED_SUMS, APOLOGY = 3000, 500, "My calculator cannot work that out."


def arithmetic(split: str, task_data: Path | None) -> GeneratedTask:
    random = Random(f"arithmetic/{split}")
    size = ARITHMETIC_SIZES[split]
    return GeneratedTask([_earlier_turns(random, split) + one_sum(random, split) for _ in range(size)])


def arithmetic_problems(split: str, task_data: Path | None) -> list[Problem]:
    exchanges = arithmetic(split, task_data).last_exchanges()
    return [number_problem(question, reply) for question, reply in exchanges.items()]


def _earlier_turns(random: Random, split: str) -> Conversation:
    """A model that has only seen first turns falls apart on its second, so some conversations go on."""
    earlier = random.choices((0, 1, 2), weights=(75, 18, 7))[0]
    turns: Conversation = []
    for _ in range(earlier):
        turns += small_talk(random) if random.random() < 0.25 else one_sum(random, split)
    return turns


def one_sum(random: Random, split: str) -> Conversation:
    while True:
        a, sign, b = _number(random), random.choice("+-*/"), _number(random)
        if sign == "/" and b.isdigit() and 0 < int(b) < 500 and random.random() < 0.3:
            a = str(int(b) * random.randint(1, 999 // int(b)))  # by chance, hardly any would come out even
        if split_of(a + sign + b) == split and (sign, b) != ("/", "0"):
            break
    return exchange(_ask(a, sign, b, random), calculated_reply(a + sign + b, random.choice(SUM_LEAD_INS)))


def failed_sums(split: str, task_data: Path | None) -> GeneratedTask:
    """A call that the calculator refuses gets no result. A model that has never seen that goes on with gibberish."""
    random, conversations = Random("failed_sums"), []
    for a in (_number(random) for _ in range(FAILED_SUMS)):
        reply: list[Part] = [{"type": "python", "text": f"{a}/0"}, {"type": "text", "text": APOLOGY}]
        exchanges = [exchange(_ask(a, "/", "0", random), reply), one_sum(random, split)]  # before or after it
        random.shuffle(exchanges)
        conversations.append(exchanges[0] + exchanges[1])
    return GeneratedTask(conversations)


def worded_sums(split: str, task_data: Path | None) -> GeneratedTask:
    """People write small numbers as words: "What is two plus two?" Those cannot be copied, and have to be learned."""
    random, conversations = Random("worded_sums"), list[Conversation]()
    while len(conversations) < WORDED_SUMS:
        a, b = (random.randrange(below) for below in random.choices((13, 21, 100), weights=(5, 2, 3), k=2))
        sign = random.choice("+-*/")
        if split_of(call := f"{a}{sign}{b}") == split and (sign, b) != ("/", 0):
            question = _ask(SPELLED[a], sign, SPELLED[b], random)
            reply = calculated_reply(call, random.choice(SUM_LEAD_INS))
            conversations.append(_earlier_turns(random, split) + exchange(question, reply))
    return GeneratedTask(conversations)


def _ask(a: str, sign: str, b: str, random: Random) -> str:
    if random.random() < PLAIN_SHARE:
        return f"What is {a} {NAMES[sign]} {b}?"
    framed = random.choice(FRAMES).format(random.choice(PHRASES[sign]))
    wording = framed if random.random() < 0.8 else random.choice(SENTENCES[sign])
    return casually(wording.format(a=a, b=b), random)


def _number(random: Random) -> str:
    if random.random() < 0.02:
        return f"{random.randrange(100)}.{random.randint(1, 9)}"
    digits = random.choices((1, 2, 3, 4, 5), weights=(16, 28, 53, 2, 1))[0]
    return str(random.randrange(10 ** (digits - 1) if digits > 1 else 0, 10**digits))


# Spelling: questions about the letters of words, which a model cannot see: it reads tokens.
#
#     Spell "string".           →   s, t, r, i, n, g
#     How many r in "error"?    →   [call 'error'.count('r')] [output 3] The count is 3
#
# Spelling has to be learned token by token. Counting is left to the calculator. The words come from the prose
# that ships with Python, so nothing is downloaded.

SPELLING_SIZES = {"train": 10_000, "test": 500}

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
COUNT_LEAD_INS = ("The count is", "The answer is", "I count")


def spelling(split: str, task_data: Path | None) -> GeneratedTask:
    random = Random(f"spelling/{split}")
    words = [word for word in _words() if split_of(word) == split]
    return GeneratedTask([_about_words(random, words) for _ in range(SPELLING_SIZES[split])])


def spelling_problems(split: str, task_data: Path | None) -> list[Problem]:
    return [
        number_problem(question, reply) if reply[0]["type"] == "python" else exact_problem(question, said(reply))
        for question, reply in spelling(split, task_data).last_exchanges().items()
    ]


def _words() -> list[str]:
    from pydoc_data.topics import topics

    found = re.findall(r"(?<=\s)[a-z]{3,12}(?=[.,]?\s)", "\n".join(topics.values()))
    return sorted({word for word in found if re.search("[aeiouy]", word)})


def _about_words(random: Random, words: list[str]) -> Conversation:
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
    return exchange(question, calculated_reply(f"'{word}'.count('{letter}')", random.choice(COUNT_LEAD_INS)))


# Stories: sums told in one line, for reinforcement learning on a tiny model.
#
#     I had 482 apples and ate 17. What is left?   →   [call 482-17] [output 465] It is 465
#
# No conversation teaches these words. After `arithmetic` a model can copy two numbers into the calculator, but it
# has to guess the sign between them. It is told only whether its answer was right.

STORY_SIZES = {"train": 800, "test": 400}

STORIES = {
    "+": ("I had {a} {things} and found {b}. What is the total?", "Join {a} {things} with {b}."),
    "-": ("I had {a} {things} and lost {b}. What is left?", "Of {a} {things}, remove {b}."),
    "*": ("There are {a} rows of {b} {things}. Count them.", "Repeat {a} {things} for {b} days."),
    "/": ("Share {a} {things} among {b} friends.", "Spread {a} {things} across {b} bags."),
}
THINGS = ("coins", "books", "keys", "cards", "files", "stones")


def story_problems(split: str, task_data: Path | None) -> list[Problem]:
    random, made = Random(f"stories/{split}"), list[Problem]()
    while len(made) < STORY_SIZES[split]:
        a, sign, b = random.randint(100, 999), random.choice("+-*/"), random.randint(2, 99)
        if split_of(f"{a}{sign}{b}") == split:
            question = random.choice(STORIES[sign]).format(a=a, b=b, things=random.choice(THINGS))
            made.append(number_problem(question, calculated_reply(f"{a}{sign}{b}", "It is")))
    return made


# Primer: a few conversations that turn a published base model into a chat model in minutes.
#
# Such a model knows things already. It has to learn only the form: answer in a sentence, stop, and give sums to the
# calculator. The facts were written by a language model. France is left out, so that asking about it is a fair test.

PRIMER_SUMS = 160

# Wordings of a question, the reply, and the pairs that fill both.
PATTERNS = (
    (
        "What is the capital of {}?|Which city is the capital of {}?|Name the capital of {}.",
        "The capital of {} is {}.",
        "Japan:Tokyo|Italy:Rome|Egypt:Cairo|Canada:Ottawa|Kenya:Nairobi|Peru:Lima|Norway:Oslo|Greece:Athens",
    ),
    (
        "Who wrote {}?|Who is the author of {}?",
        "{} was written by {}.",
        "Hamlet:William Shakespeare|Emma:Jane Austen|Oliver Twist:Charles Dickens|Frankenstein:Mary Shelley",
    ),
    (
        "What is the opposite of {}?|Give me the opposite of {}.",
        "The opposite of {} is {}.",
        "hot:cold|early:late|heavy:light|full:empty",
    ),
    (
        "Which language is spoken in {}?|What language do people speak in {}?",
        "People in {} speak {}.",
        "Brazil:Portuguese|Mexico:Spanish|Austria:German",
    ),
    ("Where is {}?|In which country is {}?", "You will find {} in {}.", "Kyoto:Japan|Venice:Italy|the Taj Mahal:India"),
    ("What color is {}?", "The color of {} is {}.", "grass:green|snow:white|a ripe banana:yellow"),
    (
        "What is the chemical symbol for {}?",
        "The chemical symbol for {} is {}.",
        "gold:Au|iron:Fe|oxygen:O",
    ),
)
EXCHANGES = """\
Which planet is closest to the Sun?|Mercury is the planet closest to the Sun.
What is the largest ocean?|The largest ocean is the Pacific.
What is the highest mountain on Earth?|The highest mountain on Earth is Mount Everest.
How many legs does a spider have?|A spider has eight legs.
How many days are in a week?|There are seven days in a week.
How many sides does a hexagon have?|A hexagon has six sides.
When did the Second World War end?|The Second World War ended in 1945.
Who painted the Mona Lisa?|The Mona Lisa was painted by Leonardo da Vinci.
Who first walked on the Moon?|Neil Armstrong was the first person to walk on the Moon.
At what temperature does water boil?|Water boils at 100 degrees Celsius at sea level.
What do bees make?|Bees make honey and wax.
What is bread made of?|Bread is made of flour, water, salt and yeast.
What does the heart do?|The heart pumps blood around the body.
What is a volcano?|A volcano is an opening in the ground where molten rock comes out.
What is a noun?|A noun is a word that names a person, a place or a thing.
Explain photosynthesis.|Photosynthesis is how plants use sunlight to turn water and carbon dioxide into sugar.
Why does ice float?|Ice floats because it is less dense than liquid water.
Why do we have seasons?|We have seasons because the Earth's axis is tilted.
How do fish breathe?|Fish breathe by taking oxygen from the water through their gills.
How do I make tea?|Pour boiling water over the leaves, wait a few minutes, and strain it into a cup.
Is a whale a fish?|No, a whale is a mammal.
Is the Sun a star?|Yes, the Sun is a star.
Can penguins fly?|No, penguins cannot fly, but they swim very well.
Name three fruits.|Three fruits are apples, oranges and grapes.
Tell me about elephants.|Elephants are the largest land animals. They live in Africa and Asia.
Give me a tip for sleeping well.|Go to bed at the same time every night, and keep the room dark.
Who are you?|I am nanochat, a small language model.
Who are you, exactly?|I am nanochat, a small language model.
Hello, who are you?|I am nanochat, a small language model.
What are you?|I am nanochat, a small language model.
Who am I talking to?|I am nanochat, a small language model.
Tell me about yourself.|I am nanochat, a small language model.
Are you a person?|No, I am nanochat, a small language model.
What is your name?|My name is nanochat.
What can you do?|I can answer simple questions, and I have a calculator for arithmetic.
Can I trust you?|I am a small model and I can be wrong, so check anything that matters.
Hello!|Hello! How can I help?
Thank you.|You are welcome!"""


def primer(split: str, task_data: Path | None) -> GeneratedTask:
    random = Random("primer")
    pairs = [tuple(line.split("|")) for line in EXCHANGES.splitlines()]
    for questions, reply, fillings in PATTERNS:
        for subject, answer in (filling.split(":") for filling in fillings.split("|")):
            pairs.append((random.choice(questions.split("|")).format(subject), reply.format(subject, answer)))
    exchanges = [exchange(casually(question, random), reply) for question, reply in 2 * pairs]
    exchanges += [one_sum(random, split) for _ in range(PRIMER_SUMS)]
    random.shuffle(exchanges)
    conversations: list[Conversation] = []
    for each in exchanges:  # some go on, since a model that has only seen first turns falls apart on its second
        conversations.append(conversations.pop() + each if conversations and random.random() < 0.2 else each)
    return GeneratedTask(conversations)
