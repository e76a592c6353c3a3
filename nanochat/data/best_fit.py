"""Fitting documents of every length into rows of one length.

Simply joining them and cutting would start most rows in mid-sentence, with tokens that cannot see what
they depend on. So a row starts where a document does. We keep a pool, and add the longest document that
still fits until none does. The three kinds of packing differ only in what they do with the gap then left:

    cropped    fill it with the start of the shortest document, and drop the rest    (text is plentiful)
    lossless   the same, but the rest goes back into the pool                        (a user's own text)
    padded     leave it empty                                                        (conversations)
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

POOL_SIZE = 1000

Item = TypeVar("Item")


class Pool(Generic[Item]):
    """The next items of a stream, sorted by length. Among equals the oldest leaves first."""

    def __init__(self, stream: Iterable[tuple[int, Item]], size: int) -> None:
        self._stream, self._size = iter(stream), size
        self._lengths: list[int] = []
        self._items: list[Item] = []

    def add(self, length: int, item: Item) -> None:
        place = bisect_right(self._lengths, length)
        self._lengths.insert(place, length)
        self._items.insert(place, item)

    def refill(self) -> bool:
        """Returns whether anything is left."""
        while len(self._items) < self._size and (entry := next(self._stream, None)):
            self.add(*entry)
        return bool(self._items)

    def fits(self, room: int) -> bool:
        return self._lengths[0] <= room

    def take(self, room: int) -> tuple[int, Item]:
        """The longest item that fits, or the shortest if none does."""
        longest = max(0, bisect_right(self._lengths, room) - 1)
        place = bisect_left(self._lengths, self._lengths[longest])
        return self._lengths.pop(place), self._items.pop(place)


def pack_documents(
    documents: Iterable[np.ndarray], bos: int, length: int, crop: bool, pool_size: int = POOL_SIZE
) -> Iterator[np.ndarray]:
    """Rows of `length` tokens, with `bos` before each document or piece of one. Without `crop`, the last
    row may be shorter."""
    pool = Pool(((1 + len(document), document) for document in documents if len(document)), pool_size)
    while pool.refill():
        row, filled = np.full(length, bos, dtype=np.uint32), 0
        while filled < length and pool.refill():
            room = length - filled
            _, document = pool.take(room)
            start, rest = document[: room - 1], document[room - 1 :]
            row[filled + 1 : filled + 1 + len(start)] = start
            filled += 1 + len(start)
            if len(rest) and not crop:
                pool.add(1 + len(rest), rest)
        if filled == length or not crop:
            yield row[:filled]


def pack_whole(items: Iterable[tuple[int, Item]], length: int, pool_size: int = POOL_SIZE) -> Iterator[list[Item]]:
    """Groups (size, item) pairs, none larger than `length`, into rows that hold at most `length`."""
    pool = Pool(items, pool_size)
    while pool.refill():
        row: list[Item] = []
        room = length
        while pool.refill() and (pool.fits(room) or not row):  # never an empty row, so we always end
            size, item = pool.take(room)
            row.append(item)
            room -= size
        yield row
