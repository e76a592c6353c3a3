"""Whether a reply gives the answer that a user's file expects.

The final answer is what follows the first `####`, or else the whole text. Numbers compare as numbers, so
`#### $12.50` is 12.5. A reply has one guess: the first number after `####`, or else its last number.
"""

import re
from decimal import Decimal
from fractions import Fraction

CURRENCY = "[$€£¥₹]"
NUMBER = re.compile(
    rf"""(?P<minus> (?<![\w)]) [-−] {CURRENCY}? )?  # not the one in 10-3
    (?P<digits> (?: \d{{1,3}} (?:,\d{{3}})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{{1,3}} (?!\d) )?
    (?: / (?P<divisor> [1-9]\d{{0,20}} ) )?""",
    re.VERBOSE,
)


def is_right(reply: str, answer: str) -> bool:
    expected, given = _plain(_final(answer)), _final(reply)
    if number := NUMBER.fullmatch(re.sub(rf"^\+?{CURRENCY}? ?| ?({CURRENCY}|%)$", "", expected)):
        numbers = list(NUMBER.finditer(given))
        return bool(numbers) and _value(numbers[0 if "####" in reply else -1]) == _value(number)
    return _plain(given) == expected


def _final(text: str) -> str:
    return text.partition("####")[2] if "####" in text else text


def _plain(text: str) -> str:
    """Without what people do not mean by an answer: case, spacing and a closing full stop."""
    words = " ".join(text.casefold().split())
    return words.removesuffix(".") or words


def _value(number: re.Match[str]) -> Fraction:
    size = Fraction(Decimal(number["digits"].replace(",", "") + (number["exponent"] or "")))
    return (-size if number["minus"] else size) / int(number["divisor"] or 1)
