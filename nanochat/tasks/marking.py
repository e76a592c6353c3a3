"""Whether a reply gives the answer that a user's file expects, as a person would judge it.

The answer decides how we look: it is JSON, a number, a formula, a letter or a verdict, or other text. A reply has one
guess, so listing answers earns nothing. What it denies is no guess, and neither are its reasons:

    answer: Paris      right: It is Paris, not Lyon.      wrong: Not Paris, but Lyon.      wrong: Paris or Lyon.

These are rules about English words, not understanding. Where they cannot tell, a reply is wrong.
"""

import faulthandler
import json
import logging
import os
import re
import signal
import threading
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from statistics import fmean
from typing import Any

from nanochat.tokenizer.template import split_thought


def is_right(reply: str, answer: str, question: str = "") -> bool:
    reply, answer = split_thought(reply)[1], split_thought(answer)[1]
    wanted, given = _json(answer, alone=True), _json(reply)
    if isinstance(wanted, dict) or (wanted is not None and given is not None):  # [1, 2] may be an interval too
        return given == wanted
    if _plain(_final(reply)) == _plain(_final(answer)):
        return True
    expected = _heart(_final(HEADING.sub("", answer)), question)
    is_code = re.fullmatch(r"0\d\d+", expected)  # the postcode 02134 is not 2134
    if not is_code and (quantity := QUANTITY.fullmatch(_in_digits(expected.casefold()))):
        return _gives_number(HEADING.sub("", reply), quantity, question)
    if expected.casefold() in VERDICTS or re.fullmatch("[A-Z]", expected):
        return _chooses(_final(reply), expected, question)
    if FORMULA.search(expected) and not PROSE.search(expected):
        return _gives_formula(_final(reply), expected)
    return _gives_text(_final(reply), expected, question)


# The final answer is what follows the first `####`, or else the last `\boxed{}`, or else the whole text.

BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
NEXT_BOX = re.compile(r"\}[$\s]*(,|,? ?or|,? ?and)[$\s]*\\boxed\{")
MARKUP: dict[str, Any] = {  # and what each stands for
    r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}": r"\1",
    r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}": r" \1/\2",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}(?!\d)": r"\1/\2",
    r"(?<![\w.,/])(\d{1,9}) (\d{1,3})/(\d{1,3})(?![\d/])": lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}",
    r"\\([$%])|\{(,)\}": r"\1\2",
    r"(?<![\w*])\*\*([^*]+)\*\*(?![\w*])": r"\1",
    "’": "'",
}
# Markdown's "#### Step 1" or "#### 1. Add them", with more text below it
HEADING = re.compile(r"(?m)^ *#{4,}(?= +(?:[^\w\s$\\]+ ?)?(?:\d+[.):] +\**)?[^\W\d].*\n\s*\S)")


def _final(text: str) -> str:
    text = text.partition("####")[2] if "####" in text else text
    text = [text, *BOXED.findall(NEXT_BOX.sub(r" \1 ", text))][-1]
    for markup, meaning in MARKUP.items():
        text = re.sub(markup, meaning, text)
    return text


def _plain(text: str) -> str:
    """Without what people do not mean by an answer: case, spacing, dollar signs around it and a closing full stop."""
    return _bare(text).casefold()


def _bare(text: str) -> str:
    words = re.sub(r"\A\$([^$]+)\$(\.?)\Z", lambda math: math[1].strip() + math[2], " ".join(text.split()))
    return words.removesuffix(".") or words


# JSON is right if it has the same value. It may follow a lead-in, or stand in a code fence.


def _json(text: str, alone: bool = False) -> Any:
    """The one object or list in a text, or None. A number becomes a tuple, or Python would take 1 for true."""

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a field is given twice")
        return dict(pairs)

    lead_in = re.match(r"\s*(```\w*\s*)?(?=[{[])" if alone else r"([^{[]*(:|\n|```\w*))?[ `]*(?=[{[])", text)
    if not lead_in:
        return None
    decoder = json.JSONDecoder(parse_int=number, parse_float=number, object_pairs_hook=unique)
    try:
        value, end = decoder.raw_decode(text, lead_in.end())
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if re.fullmatch(r"[\s`]*" if alone else r"[ `]*(\r?\n[^{}]*)?", text[end:]) else None


def field_scores(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Of replies and their answers: for each field of the answers that are JSON objects, the share that is right."""
    marks = defaultdict[str, list[bool]](list)

    def mark(given: Any, wanted: Any, path: str) -> None:
        if isinstance(wanted, dict) and wanted:
            for key, value in wanted.items():
                mark(given.get(key, ...) if isinstance(given, dict) else ..., value, f"{path}.{key}")
        else:
            marks[path[1:]].append(given == wanted)

    for reply, answer in pairs:
        if isinstance(wanted := _json(split_thought(answer)[1], alone=True), dict) and wanted:
            mark(_json(split_thought(reply)[1]), wanted, "")
    return {path: fmean(each) for path, each in marks.items()}


# What a reply claims: its sentences, without what they deny, ask, doubt or only compare with.

SENTENCE_END = re.compile(r"(?<=[.!?;])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Mt)\.) +|(?<![:\n])\n+")
CLAUSE_END = re.compile(
    r"(, |(?<!not)(?<!n't)(?= \()|(?<=\)) | [-–—] |—| (?=but |and not |so |because |since |which |although ))"
)
DENIAL = re.compile(
    r"""\b(?: not | cannot | never | neither | nor | no\ (?:longer|way|idea|one) | wrong | incorrect | except | unlike
    | instead\ of | doubt | unsure | whether )\b | n't\b | ≠ | != | \?""",
    re.VERBOSE | re.IGNORECASE,
)
DOUBT = re.compile(r"(?i)\b(?:either|maybe|perhaps|possibly|might|(?:could|may) be)\b")
HEDGE = re.compile(rf"{DOUBT.pattern}|\bor\b")
SECOND_THOUGHT = re.compile(r"(?i)(?:or|also|no|wait|actually|alternatively|maybe|perhaps|just kidding)\b")
REASON = re.compile(r"(?i),? (?:because|since|which|although|while|whereas)\b.*| \([^()]*\)")
COMPARED = re.compile(r"(?i)\b(?:(?:rather )?than|at least|at most|anything but|all but) [^,;=]*(?=[,;]|$)")
WORKED = re.compile(r"\d ?= ?\$?\d")  # "84 - 63 = 21 are not ripe" denies no number


def _claims(text: str) -> list[str]:
    claims = []
    for sentence in SENTENCE_END.split(text.strip()):
        clauses = CLAUSE_END.split(COMPARED.sub("", " ".join(sentence.split())))  # every second one is a separator
        kept = [clause for clause in clauses if WORKED.search(clause) or not DENIAL.search(clause)]
        claims.append("".join(kept).strip(", "))
    return [claim for claim in claims if claim]


# Text. The guess is in the sentence that is most like the question. It is what follows "is", or else the first thing
# that the question did not say already.

COPULAS = {"is", "are", "was", "were", "be", ":", "=", "called", "appears", "seems", "means", "it's", "that's"}
ARTICLES = {"a", "an", "the"}
FILLERS = set(
    """it its that this these they he she i i'm i'd me my you your we there here has have had do does would will can of
    in on at by to for from with as so but then well sure okay ok oh yes course certainly clearly definitely obviously
    probably usually likely most very indeed actually think believe say let let's see good great question answer final
    correct right hope helps thanks due mount lake river city mr mrs dr sir overall based sentiment label
    category hello hi hey typically generally commonly mainly should go goes belongs""".split()  # noqa: SIM905
)
PLAIN_WORDS = COPULAS | ARTICLES | FILLERS
WORD = re.compile(r"\w+(?:['-]\w+)*|[,:/&|+^=<>\\\0]")
ANSWER = "\0"  # takes the answer's place in a reply, so that its own words count for nothing


def _words(text: str) -> list[str]:
    return [word if word in PLAIN_WORDS else word.removesuffix("'s") for word in WORD.findall(text.casefold())]


def _shared(words: set[str], text: str) -> int:
    """By their stems, roughly: "discovery" is "discovered"."""
    return len({word[:5] for word in words} & {word[:5] for word in _words(text)})


def _heart(answer: str, question: str) -> str:
    """An answer may be a sentence too: that of "The capital of France is Paris." is "Paris"."""
    answer, known = _bare(answer), PLAIN_WORDS | set(_words(question))
    if "?" in question and (sides := re.fullmatch(r"([^.]+?) (?:is|are|was|were|has|have) (.+)", answer)):
        for frame, rest in (sides.groups(), sides.groups()[::-1]):
            if set(_words(frame)) <= known and not set(_words(rest)) <= known:
                answer = rest
    counted = re.fullmatch(r"(\S+) (\w+)", answer)
    return counted[1] if counted and f"how many {counted[2]}" in question.casefold() else answer


def _gives_text(reply: str, answer: str, question: str) -> bool:
    phrase = re.escape(re.sub(r"^(?:[Tt]he|an?) ", "", answer)).replace(r"\ ", r"\s+")
    mention = re.compile(rf"(?<![\w-]){phrase}(?![\w-]|'s)", re.IGNORECASE)
    if not answer or not (found := mention.search(reply)):
        return False
    is_name = not (found[0][0].islower() or answer[0].islower())  # then only a name can be another guess
    asked = set() if mention.search(question) else set(_words(question))  # it may list the options

    def kind(word: str) -> str:
        """A for the answer, v for a verb such as "is", a comma between items, N or n for a new word, else a dot."""
        plain = _words(word)[0]
        if word == ANSWER or plain in (",", "and", "/", "&", "|"):
            return "A" if word == ANSWER else ","
        if plain in PLAIN_WORDS or plain in asked:
            return "" if plain in ARTICLES else "v" if plain in COPULAS else "."
        return "n" if is_name and word[0].islower() else "N"

    if answer[0].isupper() and not is_name and any(w[0].isupper() and kind(w) == "N" for w in WORD.findall(reply)):
        return False  # or "Lyon is paris" would be right for both
    claims = _claims(mention.sub(ANSWER, re.sub(r"(?m)^\d+[.)] ", "", reply.replace(ANSWER, ""))))
    shapes = {claim: "".join(map(kind, WORD.findall(REASON.sub("", claim)))) for claim in claims}
    claims = [claim for claim in shapes if re.search("[ANn]", shapes[claim])]
    if not claims:
        return False
    topic = asked - PLAIN_WORDS
    if re.fullmatch(r"[.v,]*[AN]+[.,]*", shapes[claims[0]]) and not _shared(topic, claims[0]):
        topic = set()  # it answers at once
    guess = max(claims, key=lambda claim: ("answer" in _words(claim), _shared(topic, claim)))
    shape, later = shapes[guess], claims[claims.index(guess) + 1 :]
    if "who" in _words(question):
        shape = re.sub("N{1,2}A", "A", shape)  # first names
    if answer[0].islower() and topic & set(_words(guess)[:1]):
        shape = re.sub(r"^\.N(?=\.?A)", "..", shape)  # a verb of its own: "Bees produce honey"
    is_subject = re.match("[AN]v", shape) and _shared(topic, guess.partition(" is the ")[2])  # "X is the capital"
    place = (not is_subject and re.search(r"(?<=v)\.?[AN]", shape)) or re.search("[AN]", shape)
    is_listed = re.search(r"N,*A|A,*N+(,|$)|AN|A,*n+(,|$)|(^|[,v])n+,+A", shape)
    same_words = re.escape(guess.rstrip(".!;")).replace(ANSWER, r"[\w'-]+(?: [\w'-]+)?") + "[.!;]?"
    is_repeated = any(re.fullmatch(same_words, claim) for claim in claims if ANSWER not in claim)
    is_hedged = HEDGE.search(re.sub(r"(?i)\b(?:which|because) .*", "", guess)) or any(map(SECOND_THOUGHT.match, later))
    return bool(place and place[0].endswith("A") and not (is_listed or is_repeated or is_hedged))


# A letter of multiple choice, or yes or no: the reply must name that one and no other.

VERDICTS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
VERDICT = re.compile(r"(?i)\b(?:yes|true|false|no(?! (?!or |and |yes)\w))\b")
LETTER = re.compile(r"(?<![\w'-])(?![AI] (?!or |and |is )[a-z])[A-Z](?![\w'+#-])")


def _chooses(reply: str, answer: str, question: str) -> bool:
    reply = re.sub(r"^\s*\(?[a-z](?=\)|\. )", lambda letter: letter[0].upper(), reply)
    claims = _claims(re.sub(r"(?i)^\W*(yes|no) (?!one|idea)", r"\1, ", reply))
    claims = [claim for claim in claims if "answer" in _words(claim)] or claims
    if not claims or DOUBT.search(claims[0]):
        return False
    if answer.casefold() in VERDICTS:
        named = {VERDICTS[word.casefold()] for claim in claims for word in VERDICT.findall(claim)}
        return named == {VERDICTS[answer.casefold()]}
    named = {letter for claim in claims for letter in LETTER.findall(re.sub(" because .*", "", claim))}
    if not named and (option := re.search(rf"(?m)^- (.+) \({answer}\)$", question)):  # as `ask` lists them
        return is_right(reply, option[1], question) if len(option[1]) > 1 else False
    return named == {answer}


# Numbers compare as numbers, so `$12.50` is 12.5. The guess is the first after `####`, or else the last.

CURRENCY = "[$€£¥₹]"
NUMBER = re.compile(
    rf"""(?P<minus> (?<![\w)]) [-−] {CURRENCY}? )?  # not the one in 10-3
    (?P<digits> (?: \d{{1,3}} (?:,\d{{3}})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{{1,3}} (?!\d) )?
    (?: / (?P<divisor> [1-9]\d{{0,20}} ) )?""",
    re.VERBOSE,
)
UNIT_NAMES = """mm millimeter|cm centimeter|m meter|km kilometer|inch inches|ft foot feet|mi mile|mg milligram|g gram
|kg kilogram|lb pound|oz ounce|ml milliliter|l liter|s sec second|min minute|h hr hour|day|week|month|year
|dollar|cent"""
UNITS = {name: names for names in UNIT_NAMES.split("|") for name in names.split()}
QUANTITY = re.compile(
    rf"\+?{CURRENCY}?\s? {NUMBER.pattern} \s?(?: {CURRENCY} | % | (?P<unit>{'|'.join(UNITS)})s? )?", re.VERBOSE
)
POWER_UNIT = re.compile(r"(?<![a-z])(?:[cmk]?m|ft|in|yd|units?|m/s)(?:\^\{?[23]\}?|[²³])|\^\{?\\circ\}?")
SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen""".split()  # noqa: SIM905
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
SPELLED = [*SMALL, *(f"{tens}-{ones}".removesuffix("-zero") for tens in TENS for ones in SMALL[:10])]  # 0 to 99
# Not the one in "one of them" or "the largest one"
SPELLED_NUMBER = re.compile(rf"(?<![\w-])(?!one of )(?:{'|'.join(SPELLED)})(?<!est one)(?![\w-])")
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}
STATED = re.compile(r"(?i).*answer(?: is:?|:)\s*(?=[-−$]*[\d.,/]+(?![\d.,/]| ?(?:[-+*×x=^]|times|plus|minus)))", re.S)
# A piece of LaTeX, or else a word
TERM = re.compile(r"\$\$[^$]+\$\$|\$(?! )[^$\n]+(?<! )\$(?!\d)|\\\(.+?\\\)|\\\[[^]]+\\\]|(?:[-−]\$)?[^\s$]+")


def _in_digits(text: str, question: str = "") -> str:
    """Words count as numbers only where no digits say anything new."""
    if set(re.findall(r"\d+", text)) <= set(re.findall(r"\d+", question)):
        text = SPELLED_NUMBER.sub(lambda word: str(SPELLED.index(word[0])), text.lower())
        text = re.sub(r"\b(\d) hundred (?:and )?(\d\d?)\b", lambda parts: f"{parts[1]}{parts[2]:0>2}", text)
    text = re.sub(r"(?i)(?:^|(?<=\bis ))(?:minus|negative) (?=\d)", "-", text)
    return re.sub(rf"(?<=\d) ({'|'.join(SCALES)})\b", lambda scale: f"e{SCALES[scale[1]]}", text)


def _gives_number(reply: str, wanted: re.Match[str], question: str) -> bool:
    text, is_marked = _in_digits(POWER_UNIT.sub(" ", _final(reply)), _in_digits(question)), "####" in reply
    if not is_marked and (stated := STATED.match(text)):
        text, is_marked = text[stated.end() :], True
    if re.search(r"(?i)(what|which) year|^when (did|was)", question) and re.fullmatch(r"\d{4}", wanted[0]):
        text = re.sub(r"\b\d\d?\b(?![.,]\d)", "", text)  # a day of the month is no second guess
    asked = [number["digits"] for number in NUMBER.finditer(question)]
    claims = [claim for claim in _claims(text) if NUMBER.search(claim)]
    if not (is_marked or "=" in text or re.search(r"\b\d|[.\n].", _in_digits(question))):  # a fact, with no working
        topic = set(_words(question)) - PLAIN_WORDS
        claims = [claim for claim in claims if _shared(topic, claim)][:1] or claims
    place = 0 if is_marked else -1
    if not claims or DOUBT.search(claims[place]):
        return False
    result = claims[place].rpartition("=")[2]
    claims[place] = _without_givens(result if is_marked and NUMBER.search(result) else claims[place], asked)
    text = "\n".join(claims)
    terms = [text] if BOXED.search(reply) else TERM.findall(text)
    side = [side for term in terms for side in re.split(r"[=≈]|\\approx", term) if NUMBER.search(side)][place]
    if FORMULA.search(side):  # √2 is not 2. And to copy a sum from the question is not to work it out
        is_copied = any(number["digits"] in asked for number in NUMBER.finditer(side))
        return not is_copied and not wanted["unit"] and _gives_formula(side, str(_value(wanted)))
    numbers = list(NUMBER.finditer(text))
    guess, (first, *second) = numbers[place], numbers[:2] if is_marked else numbers[-2:]
    unit = re.split(r"[^a-z]", text[guess.end() :].removeprefix(" "))[0]
    if second and _value(first) != _value(second[0]):
        between = set(_words(text[first.end() : second[0].start()])) - ({unit, ",", ";", "%"} - {"or", "and"})
        if between in ({"or"}, {"and"}) or not (between or unit or text[first.end()] == "-"):
            return False
    if guess["divisor"] in asked and guess["digits"] in asked and _value(guess).denominator == 1:
        return False
    its_unit = UNITS.get(unit) or UNITS.get(unit.removesuffix("s").replace("tre", "ter"))
    return _value(guess) == _value(wanted) and not (wanted["unit"] and its_unit not in (None, UNITS[wanted["unit"]]))


def _without_givens(claim: str, asked: list[str]) -> str:
    """Up to its result, if reasons or the question's numbers follow: "It costs $15 for 3 pens"."""
    for pattern in r" (?:because|since) .*", r" \([^()]*\)\W*$", r" (for|in|of|after|at|per|on) [^=]*$":
        tail = re.search(pattern, claim)
        if not tail or (tail.groups() and any(each["digits"] not in asked for each in NUMBER.finditer(tail[0]))):
            continue
        if NUMBER.search(claim[: tail.start()]):
            claim = claim[: tail.start()]
    return claim


def _value(number: re.Match[str]) -> Fraction:
    size = Fraction(Decimal(number["digits"].replace(",", "") + (number["exponent"] or "")))
    return (-size if number["minus"] else size) / int(number["divisor"] or 1)


# Formulas are compared by math-verify, in a process of its own. Its own time limit is a signal, which reaches neither
# a thread nor the middle of a multiplication, and 9^{9^9} has 370 million digits.

FORMULA = re.compile(
    r"""[\^√π²³¼-¾⅐-⅞] | sqrt | \\[a-z]{2} | \\\{ | \w\*\*\d | \d\s?\+\s?\d | \b[a-z]\s?[-+/=<>]\s?[-\d]
    | \d\s?[-+]\s?[a-z]\b | \d[xy]\b | \b[a-z]\s?\+\s?[a-z]\b | ^[([]-?[\d./]+,\s?-?[\d./]+[])]$""",
    re.VERBOSE,
)
PROSE = re.compile(r"(?<![\\\w{])(?!sqrt|sin|cos|tan|log)(?:[^\W\d_]{3,}|is|so|it|It|So|be|to)\b(?:'s)?:?")
IN_LATEX = {"**": "^", "√": r"\sqrt ", "π": r"\pi ", "²": "^2", "³": "^3", "−": "-", "$": "", r"\(": "", r"\)": ""}
FORMULA_SECONDS = 5
_one_at_a_time = threading.Lock()  # or a formula that ends the process would fail those behind it


def _gives_formula(reply: str, answer: str) -> bool:
    claims = [claim for claim in _claims(reply) if re.search(r"[\d\\+^π]", claim)]
    if not claims or HEDGE.search(claims[-1]):
        return False
    pieces = [piece.strip(" .,") for piece in PROSE.split(claims[-1].replace(" and ", ", "))]
    return _same_formula([piece for piece in pieces if piece][-1], answer)


@lru_cache(maxsize=4096)
def _same_formula(guess: str, answer: str) -> bool:
    from loky import BrokenProcessPool, get_reusable_executor

    with _one_at_a_time:
        pool = get_reusable_executor(1, timeout=None, initializer=_start_process, initargs=(os.getpid(),))
        try:
            return pool.submit(_verify, guess, answer).result()
        except BrokenProcessPool:
            return False


def _start_process(parent: int) -> None:
    from nanochat.data.pack import follow_parent

    follow_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, a run finishes its step
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own limit is off


def _verify(guess: str, answer: str) -> bool:
    import math_verify

    def parse(formula: str) -> list[Any]:
        for sign, latex in IN_LATEX.items():
            formula = formula.replace(sign, latex)
        return math_verify.parse(rf"\boxed{{{formula}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=None)

    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(FORMULA_SECONDS, exit=True, file=nowhere)
        try:
            return math_verify.verify(parse(answer), parse(guess), timeout_seconds=None)
        finally:
            faulthandler.cancel_dump_traceback_later()
