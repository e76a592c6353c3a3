"""A few generated conversations that turn a published base model into a chat model in minutes.

Such a model knows things already. It has to learn only the form: answer in a sentence, stop, and give sums to the
calculator. The facts were written by a language model. France is left out, so that asking about it is a fair test.
"""

from pathlib import Path
from random import Random

from nanochat.tasks.arithmetic import one_sum
from nanochat.tasks.identity import casually
from nanochat.tasks.task import GeneratedTask, exchange
from nanochat.tokenizer.chat import Conversation

SPLITS = ("train",)
SUMS = 160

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


def load(split: str, task_data: Path | None) -> GeneratedTask:
    random = Random("primer")
    pairs = [tuple(line.split("|")) for line in EXCHANGES.splitlines()]
    for questions, reply, fillings in PATTERNS:
        for subject, answer in (filling.split(":") for filling in fillings.split("|")):
            pairs.append((random.choice(questions.split("|")).format(subject), reply.format(subject, answer)))
    exchanges = [exchange(casually(question, random), reply) for question, reply in 2 * pairs]
    exchanges += [one_sum(random, split) for _ in range(SUMS)]
    random.shuffle(exchanges)
    conversations: list[Conversation] = []
    for each in exchanges:  # some go on, since a model that has only seen first turns falls apart on its second
        conversations.append(conversations.pop() + each if conversations and random.random() < 0.2 else each)
    return GeneratedTask(conversations)
