"""Which files of a data set on the Hub are its training text.

The data set's card may say, subset by subset. Otherwise the names do, by the Hub's own convention: a word
such as `train` or `test` in the name of a file or of its folder.
"""

import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Any

from nanochat.data.formats import KNOWN_EXTENSIONS, format_of, is_paperwork
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.hub import HubFile, Listing, matches

SPLIT_WORDS = {  # held-out words first: a name that has both kinds is not trained on
    "val": {"validation", "valid", "val", "dev"},
    "test": {"test", "tests", "testing", "eval", "evaluation", "holdout", "heldout"},
    "train": {"train", "training"},
}
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "state.json"}
METADATA |= {"metadata.json", "croissant.json", "stats.json"}


def choose_files(listing: Listing, repo: str, subset: str | None) -> tuple[list[HubFile], list[HubFile]]:
    """The files of the training split and of the validation split, which may be empty."""
    files = [file for file in listing.files if _holds_data(file.name)]
    require(files, f"hf:{repo} has no file that ends in {KNOWN_EXTENSIONS}. Choose another --source.")
    splits = _declared(files, listing.subsets, repo, subset) or _inferred(files, repo, subset)
    train = [file for file, split in splits.items() if split == "train"]
    train = train or [file for file, split in splits.items() if split is None]
    require(train, f"hf:{repo} has only test or validation data there, which must not be trained on.")
    # People upload the same text in two formats, or notes beside it: take the format that holds the most.
    weights: Counter[str | None] = Counter()
    for file in train:
        weights[format_of(file.name)] += file.size * (4 if format_of(file.name) == "parquet" else 1)
    format = weights.most_common(1)[0][0]
    validation = [file for file, split in splits.items() if split == "val" and format_of(file.name) == format]
    return [file for file in train if format_of(file.name) == format], validation


def split_named(path: str) -> str | None:
    """The split that a path speaks of. A file's own name counts before its folders' names."""
    for part in reversed(path.split("/")):
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()))
        for split, signs in SPLIT_WORDS.items():
            if words & signs:
                return split
    return None


def _holds_data(name: str) -> bool:
    path = PurePosixPath(name)
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    return bool(format_of(name)) and not hidden and not is_paperwork(name) and path.name not in METADATA


def _declared(
    files: list[HubFile], cards: list[dict[str, Any]], repo: str, subset: str | None
) -> dict[HubFile, str | None]:
    """Each file's split according to the card; nothing if the card does not speak of this subset."""
    by_name = {str(card.get("config_name", "default")): card for card in cards if isinstance(card, dict)}
    if subset is None and by_name:
        defaults = [name for name, card in by_name.items() if card.get("default")]
        defaults = defaults or [name for name in by_name if name == "default" or len(by_name) == 1]
        if not defaults:
            raise _choose(repo, "has several subsets", list(by_name))
        subset = defaults[0]
    if subset not in by_name:
        if subset and by_name and not _under(files, subset):
            raise _choose(repo, f"has no subset {subset!r}", list(by_name))
        return {}
    card = by_name[subset]
    folder = f"{card['data_dir']}/" if card.get("data_dir") else ""
    entries = card.get("data_files") or "**"
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    splits: dict[HubFile, str | None] = {}
    for entry in _as_list(entries):
        entry = entry if isinstance(entry, dict) else {"path": entry}
        patterns = [str(PurePosixPath(f"{folder}{pattern}")) for pattern in _as_list(entry.get("path"))]
        for file in files:
            if any(matches(file.name, pattern) for pattern in patterns):
                split = split_named(str(entry.get("split") or file.name.removeprefix(folder)))
                if splits.get(file) not in ("val", "test"):  # a file listed twice stays held out
                    splits[file] = split
    require(splits, f"The subset {subset!r} of hf:{repo} has no file that ends in {KNOWN_EXTENSIONS}.")
    return {file: splits[file] for file in files if file in splits}


def _inferred(files: list[HubFile], repo: str, subset: str | None) -> dict[HubFile, str | None]:
    chosen = files if subset is None else _under(files, subset)
    # Folders that each have a training split of their own are subsets.
    homes = sorted({_home(file.name) for file in chosen if split_named(file.name) == "train"})
    if not chosen:
        raise _choose(repo, f"has no subset {subset!r}", sorted({_home(file.name) for file in files}))
    if subset is None and len(homes) > 1:
        raise _choose(repo, "has several subsets", homes)
    return {file: split_named(file.name) for file in chosen}


def _under(files: list[HubFile], subset: str) -> list[HubFile]:
    """A subset that no card declares is a folder, or a glob."""
    patterns = ("*", "train*/**") if subset == "." else (subset, f"{subset.rstrip('/')}/**")
    return [file for file in files if any(matches(file.name, pattern) for pattern in patterns)]


def _home(name: str) -> str:
    """The folder that holds a file's split: "en" for "en/train/0.json" and for "en/train-0.json"."""
    folders = name.split("/")[:-1]
    depth = next((index for index, folder in enumerate(folders) if split_named(folder)), len(folders))
    return "/".join(folders[:depth]) or "."


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choose(repo: str, problem: str, names: list[str]) -> UserError:
    listed = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
    return UserError(f"hf:{repo} {problem}. Choose one of {listed}, as in --source hf:{repo}:{names[0]}")
