"""Reading a model's `model.safetensors`: first whether it is whole and fits the model, and then tensor by tensor."""

import json
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanochat.runtime.console import RunError, UserError, require
from nanochat.runtime.files import file_sha256, fingerprint, verify_once

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def check_weights(
    path: Path, shapes: dict[str, torch.Size], record: dict[str, Any], tokenizer_fingerprint: str, remember: bool
) -> str:
    """`record` is the `config.json` beside it. Returns the model's fingerprint."""
    described = [record["model"], tokenizer_fingerprint]

    def true_name() -> str:
        return fingerprint([*described, file_sha256(path)])

    def is_sound() -> bool:
        return "fingerprint" not in record or record["fingerprint"] == true_name()

    try:
        name = record["fingerprint"] if "fingerprint" in record else true_name()
        sound = verify_once(path, fingerprint([described, name]), is_sound) if remember else is_sound()
        with safe_open(path, framework="pt") as file:
            stored = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy it again.") from None
    if odd := sorted(key for key in stored | shapes if stored.get(key) != shapes.get(key)):
        found, wanted = (list(each[odd[0]]) if odd[0] in each else "absent" for each in (stored, shapes))
        raise UserError(
            f"{path} does not match its config.json: {odd[0]} is {found} in the file, and {wanted} in "
            "this code's model. Open it with the code that trained it, or copy the whole model folder again."
        )
    require(
        sound,
        f"{path} is damaged, or a file beside it is: they do not match their checksum. Copy the folder "
        "again, or repeat the command that trained it. If you changed it on purpose, delete the line "
        f'"fingerprint" from {path.with_name("config.json")}.',
    )
    return name


class TensorFile:
    """A safetensors file: the length of a JSON header, the header, and the tensors' bytes. The library maps it in one
    piece, so that all that was ever read stays in memory. We map each tensor by itself, and the system reads a page of
    it only when that is touched.

    It stays the file that we opened, even if that is deleted or another takes its name."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)
        self._opened_as = self._stamp()
        self._header = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        self._first_byte = self._file.tell()

    def span(self, name: str) -> tuple[int, int]:
        start, end = self._header[name]["data_offsets"]
        return self._first_byte + start, self._first_byte + end

    def map(self, name: str) -> Tensor:
        """The pages are given back when it is dropped."""
        entry, (start, end) = self._header[name], self.span(name)
        page = start - start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._file.fileno(), end - page, access=mmap.ACCESS_COPY, offset=page)
        return torch.frombuffer(pages, dtype=DTYPES[entry["dtype"]], offset=start - page).view(entry["shape"])

    def rows(self, name: str, indices: list[int]) -> Tensor:
        """Of a matrix. Reading a few is much quicker than mapping them, and holds no page."""
        entry, (start, end) = self._header[name], self.span(name)
        row_bytes = (end - start) // entry["shape"][0]
        offsets = range(start, end, row_bytes)
        read = bytearray().join(os.pread(self._file.fileno(), row_bytes, offsets[index]) for index in indices)
        return torch.frombuffer(read, dtype=DTYPES[entry["dtype"]])

    def require_unchanged(self) -> None:
        if self._stamp() != self._opened_as:
            raise RunError(f"{self.path} was overwritten while the model was open. Open it again.")

    def require_in_place(self) -> None:
        """For a library that has read it by its name."""
        if not os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
            raise RunError(f"{self.path} was replaced while it was being read. Open it again.")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
