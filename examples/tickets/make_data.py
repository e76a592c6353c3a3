"""Writes train.csv and test.csv into a folder: generated support tickets, each with the team that should get it.

No ticket is in both files.
"""

import csv
import itertools
import random
import sys
from pathlib import Path

COMPLAINTS = {
    "billing": ("I was charged twice for {}", "the price of {} is wrong", "I need an invoice for {}"),
    "shipping": ("{} never arrived", "{} went to the wrong address", "I cannot track {}"),
    "repairs": ("{} is broken", "{} will not turn on", "{} makes a strange noise"),
    "sales": ("I want to order {} in blue", "is {} in stock", "do you offer {} in a larger size"),
}
THINGS = ("the lamp", "the radio", "the kettle", "the printer", "the fan", "the clock", "the heater", "the camera")
OPENINGS = ("", "Hello, ", "Hi, ", "Good morning, ", "Sorry, but ")
CLOSINGS = (".", ". Thanks.", ". Please help.", ". Call me.")

tickets = [
    (f"Ticket: {opening}{complaint.format(thing)}{closing}", team)
    for team, complaints in COMPLAINTS.items()
    for complaint, thing, opening, closing in itertools.product(complaints, THINGS, OPENINGS, CLOSINGS)
]
random.Random(0).shuffle(tickets)

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name, rows in (("train.csv", tickets[:400]), ("test.csv", tickets[400:600])):
    with (folder / name).open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *rows])
