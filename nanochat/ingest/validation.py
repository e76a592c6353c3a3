"""Choosing a corpus's validation text: like the training text, and absent from it.

A source that brings no validation files gives a twentieth of its passages, from all over. A hash of its text
chooses a passage, so its copies are held out with it, in whichever file or source they are. A passage that also
occurs inside other training text, as in another edition of a book, is trained on after all. Text that comes
shuffled simply gives its end.
"""

import hashlib
import heapq
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nanochat.ingest import corpus
from nanochat.ingest.documents import boundary
from nanochat.ingest.sources import Source, SourceFile
from nanochat.runtime.console import require, say

Reader = Callable[[Source, list[SourceFile]], Iterator[str]]  # the documents of some of a source's files

VALIDATION_SHARE = 0.05
VALIDATION_LIMIT = 4_000_000  # characters: about a million tokens, which is plenty to measure a loss
LONG_DOCUMENT = 20_000  # a shorter one is cut only if it is all the text there is
SHORTEST_PASSAGE, LONGEST_PASSAGE = 300, 10_000  # characters
MOST_GIVEN = 256_000_000  # characters of a source's own validation files: more than an evaluation reads
MOST_SEARCHED = 16_000_000  # characters of such files, where we must search the training text for each
WINDOW, SHORTEST_LINE = 100, 20  # characters, without spaces, that two texts do not share by chance
BASE = 6364136223846793005  # odd, and without a pattern
POWERS = np.power(BASE, np.arange(WINDOW, dtype=np.int64))  # modulo 2^64


class HeldOutFiles:
    """Just the validation files that a source brings, as the published runs on ClimbMix had them."""

    def __init__(self, sources: list[Source], read: Reader) -> None:
        """A way of holding out may read all the sources before it decides."""

    def validation(self, source: Source, given: Iterable[str]) -> Iterator[str]:
        """`given` are the documents of its own validation files."""
        return iter(given)

    def training(self, source: Source, documents: Iterable[str]) -> Iterator[str]:
        return iter(documents)


class HeldOutText(HeldOutFiles):
    """What is held out of all the sources. It follows from their text alone, so it can be chosen again to resume."""

    def __init__(self, sources: list[Source], read: Reader) -> None:
        self._hashes: set[int] = set()
        self._unspaced: set[int] = set()  # of text from the web, where we cannot search, and know only whole copies
        self._sizes = {source.name: sum(file.size for file in source.train) for source in sources}
        self._chosen: dict[str, list[str]] = {}  # by source, except for validation files from the web
        for source in sources:
            if source.name == "builtin":  # it comes shuffled
                deque(hold_out(read(source, source.train), self._chosen.setdefault(source.name, [])), 0)
            elif not source.val:
                documents = read(source, source.train)
                self._chosen[source.name] = sample(part for text in documents for part in self._cut(source, text))
            elif source.from_web:
                for text in next(corpus.runs(read(source, source.val), MOST_GIVEN), []):
                    self._hashes.add(hash(text))
                    self._unspaced.add(hash(unspaced(text)))
            else:
                self._chosen[source.name] = list(next(corpus.runs(read(source, source.val), MOST_SEARCHED), []))
        if chosen := [text for texts in self._chosen.values() for text in texts]:
            self._hashes.update(map(hash, chosen))
            at_hand = [source for source in sources if not (source.from_web and source.val)]  # read without a download
            training = (text for source in at_hand for text in self.training(source, read(source, source.train)))
            self._hashes -= set(map(hash, found_in(training, chosen)))

    def validation(self, source: Source, given: Iterable[str]) -> Iterator[str]:
        return (text for text in (given if source.val else self._chosen[source.name]) if hash(text) in self._hashes)

    def training(self, source: Source, documents: Iterable[str]) -> Iterator[str]:
        """Where a passage is left out, the document becomes two."""
        for text in hold_out(documents, []) if source.name == "builtin" else documents:
            is_copy = self._unspaced and hash(unspaced(text)) in self._unspaced
            if is_copy or hash(text) in self._hashes:
                continue
            if len(parts := self._cut(source, text)) == 1:
                yield text
            else:
                runs = groupby(parts, lambda part: hash(part) in self._hashes)
                yield from ("".join(run) for is_held_out, run in runs if not is_held_out)

    def _cut(self, source: Source, text: str) -> list[str]:
        is_whole = len(text) <= 8 * SHORTEST_PASSAGE or source.val or source.name == "builtin"
        return [text] if is_whole else list(passages(text, self._sizes[source.name]))


def passages(text: str, source_size: int) -> Iterator[str]:
    """A document is cut if it is so long that a sample of whole ones would be a few, and so unlike the rest."""
    length = min(max(source_size // 320, SHORTEST_PASSAGE), LONGEST_PASSAGE)  # sixteen fill a twentieth
    start = 0
    while len(text) > min(8 * length, LONG_DOCUMENT) and len(text) - start > 1.5 * length:
        end = boundary(text, start + length // 2, start + length)
        yield text[start:end]
        start = end
    yield text[start:]


def sample(texts: Iterable[str]) -> list[str]:
    """Those with the highest hashes, up to a twentieth of the text: at least one, and never all."""
    highest: list[tuple[bytes, str]] = []
    copies, total, held = Counter[str](), 0, 0
    for text in texts:
        total += len(text)
        if text not in copies:
            entry = hashlib.sha256(text.encode()).digest(), text
            if held > VALIDATION_LIMIT and entry < highest[0]:  # it would leave at once
                continue
            heapq.heappush(highest, entry)
            held += len(text)
        copies[text] += 1
        while held > VALIDATION_LIMIT + len(highest[0][1]):
            _, lowest = heapq.heappop(highest)
            held -= len(lowest)
            del copies[lowest]
    chosen, room = [], total * VALIDATION_SHARE
    for _, text in sorted(highest, reverse=True):
        if (taken := len(text) * copies[text]) <= room and text.strip():
            chosen.append(text)
            room -= taken
    if not chosen and len(copies) > 1:
        return [min(copies, key=lambda text: len(text) * copies[text])]
    return chosen


def found_in(training: Iterable[str], texts: list[str]) -> set[str]:
    """The `texts` that the training text has much of: long stretches in any layout, or most of their lines.

    We note a text's windows at every place, so it is enough to look at the training text's from end to end."""
    marks = {text: hashes(text, every_place=True) for text in texts}
    wanted = np.concatenate([distinct(np.concatenate(pair)) for pair in marks.values()])  # a text's each once
    wanted.sort()
    most = max(2, len(marks) // 10)  # a heading that more documents have is no sign of a copy
    is_wanted, is_common = among(wanted), among(distinct(wanted[most:][wanted[most:] == wanted[:-most]]))

    def seen_in(documents: Iterable[str]) -> Iterator[np.ndarray]:
        for batch in map("\n".join, corpus.runs(documents, corpus.ROW_GROUP_LENGTH)):
            theirs = distinct(np.concatenate(hashes(batch)))  # sorted, they are found faster
            yield theirs[is_wanted(theirs)]

    def is_found(text: str) -> bool:
        its_windows, its_lines = marks[text]
        is_copied, is_repeated = is_seen(its_windows), is_seen(its_lines)
        if not (is_copied.any() or is_repeated.any()):
            return False
        is_repeated &= ~is_common(its_lines)
        for at in np.flatnonzero(is_common(its_windows)):
            is_copied[max(0, at - WINDOW) : at + WINDOW] = False
        in_windows = np.diff(np.flatnonzero(is_copied), prepend=-WINDOW).clip(max=WINDOW).sum()
        in_lines = np.dot(is_repeated, [len(line) for line in long_lines(spaceless(text))])
        return in_windows > len(unspaced(text)) / 10 or in_lines > len(unspaced(text)) / 2

    found, seen = set[str](), wanted[:0]
    while len(wanted):
        is_seen = among(seen := distinct(np.concatenate([seen, *seen_in(training)])))
        training = [text for text in marks if text not in found and is_found(text)]  # which are trained on in turn
        if not training:
            break
        found.update(training)
    return found


def distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, in a fraction of its time."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] + 1) != 0]


def among(ordered: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """As `np.isin`, for many questions about the same hashes. A table of their first bits spares most searches."""
    occurs = np.zeros(2**20, dtype=bool)
    occurs[ordered >> 44] = True

    def test(values: np.ndarray) -> np.ndarray:
        found = occurs[values >> 44]
        found[found] = ordered.take(np.searchsorted(ordered, values[found]), mode="clip") == values[found]
        return found

    return test


def spaceless(text: str) -> str:
    return text.encode().translate(None, b" \t").decode()  # faster than `replace`


def unspaced(text: str) -> str:
    return spaceless(text).replace("\n", "")


def long_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if len(line) >= SHORTEST_LINE]


def hashes(text: str, every_place: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Of its windows and of its long lines, without spaces. A window of characters c has the hash Σ c[i] · BASE^i."""
    text = spaceless(text)
    codes = codes_of(text.replace("\n", ""))
    if every_place and len(codes) >= WINDOW:  # ten sums of ten, which neighbouring windows share
        tens = sliding_window_view(codes.astype(np.int64), 10) @ POWERS[:10]
        windows = sliding_window_view(tens, WINDOW - 9)[:, ::10] @ POWERS[::10]
    else:
        windows = codes[: len(codes) - len(codes) % WINDOW].reshape(-1, WINDOW) @ POWERS
    # A line may happen to be a window too.
    lines = [codes_of(line) @ POWERS if len(line) == WINDOW else hash(line) for line in long_lines(text)]
    return windows, np.array(lines, np.int64)


def codes_of(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def hold_out(documents: Iterable[str], validation: list[str]) -> Iterator[str]:
    """Yields the training documents, and by the end has put the last twentieth of the text in `validation`.

    We cannot know where the end is until we reach it, so the latest documents wait in a queue.
    """
    tail: deque[str] = deque()
    trained = _SeenTexts()
    total = waiting = 0
    for text in documents:
        tail.append(text)
        total, waiting = total + len(text), waiting + len(text)
        while waiting - len(tail[0]) >= min(total * VALIDATION_SHARE, VALIDATION_LIMIT):
            waiting -= len(tail[0])
            yield trained.add(tail.popleft())
    if not tail:
        return

    # Only the first of the queue reaches over the line. It goes whole to one side, unless that is lopsided.
    first = tail.popleft()
    wanted = int(min(total * VALIDATION_SHARE, VALIDATION_LIMIT))
    lacking = max(1, wanted - (waiting - len(first)))
    if tail and (lacking <= wanted / 2 or (waiting == total and len(first) <= LONG_DOCUMENT)):
        yield trained.add(first)
    elif waiting == total or (waiting > total / 4 and len(first) > LONG_DOCUMENT):
        require(len(first) > 1, "The source holds a single character. Give --source more text.")
        cut = boundary(first, max(0, len(first) - 3 * lacking), len(first) - lacking)
        yield trained.add(first[:cut])
        tail.appendleft(first[cut:])
    else:
        tail.appendleft(first)

    # A copy of a training document would flatter the model, so it trains too.
    validation += [text for text in tail if text not in trained]
    if validation:
        yield from (text for text in tail if text in trained)
    else:
        say("Warning: all the validation text also occurs in training. Remove the copies from the source.")
        validation += tail


class _SeenTexts:
    """One bit for each hash value, so memory is fixed. It may claim a text wrongly, but never forgets one."""

    BITS = 1 << 26

    def __init__(self) -> None:
        self._bits = bytearray(self.BITS // 8)

    def add(self, text: str) -> str:
        byte, bit = self._place(text)
        self._bits[byte] |= 1 << bit
        return text

    def __contains__(self, text: str) -> bool:
        byte, bit = self._place(text)
        return bool(self._bits[byte] >> bit & 1)

    def _place(self, text: str) -> tuple[int, int]:
        return divmod(zlib.crc32(text.encode()) % self.BITS, 8)
