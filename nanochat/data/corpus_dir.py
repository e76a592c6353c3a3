"""Filling `DIR/corpus` from a source, so that repeating the command resumes, mends or skips the work."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat.data.build_corpus import gather, planned_shards, space_needed
from nanochat.data.corpus import corpus_stage, draft_stage
from nanochat.data.decoding import check_encoding
from nanochat.data.documents import ReadOptions, Remarks
from nanochat.data.sources import CLIMBMIX_SHARDS, Source, canonical_name, find_source, is_on_hub
from nanochat.runtime.console import say
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.files import file_sha256, fingerprint, publish, read_record, remove, require_space
from nanochat.runtime.output_dir import CONFIG, DONE, OutputDir
from nanochat.runtime.settings import StageSettings

REMEDY = "Delete the corpus folder and run the same command again."


@dataclass(frozen=True, kw_only=True)
class DataSettings(StageSettings):
    source: str = "builtin"
    """builtin (the prose that ships with Python), climbmix, hf:REPO, hf:REPO:SUBSET, or a file or folder."""
    shards: int | None = None
    """How many training files to take from the Hub or a folder of parquet. Default: all; of climbmix, 170."""
    text_column: str | None = None
    """The column or JSON key that holds the text. By default `text`, or the only one that could."""
    encoding: str | None = None
    """The encoding of files that are not Unicode, such as cp1250."""
    include: tuple[str, ...] = ()
    """Also read, as text, the files that match these patterns, such as '*.py'."""
    separator: str | None = None
    """Split documents wherever this text occurs, such as '<|endoftext|>'."""

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.text_column, self.encoding, self.separator)


def make_corpus(config: DataSettings) -> OutputDir:
    require(config.shards is None or config.shards > 0, "--shards must be at least 1.")
    name = canonical_name(config.source)
    shards = config.shards or (CLIMBMIX_SHARDS if name == "climbmix" else None)
    require(config.separator != "", "--separator is empty. Give the text that stands between documents.")
    check_encoding(config.encoding)
    flags: dict[str, Any] = {"--source": name, "--shards": shards, "--text-column": config.text_column}
    flags |= {"--encoding": config.encoding, "--include": list(config.include) or None, "--separator": config.separator}
    draft = draft_stage(config.dir)
    with draft.claim({}, overwrite=True):  # tells those who wait for us that we have begun
        try:
            _make_or_mend(config, flags)
        finally:
            remove(draft.folder)
    return corpus_stage(config.dir)


def _make_or_mend(config: DataSettings, flags: dict[str, Any]) -> None:
    stage, name = corpus_stage(config.dir), flags["--source"]
    exists = (stage.folder / CONFIG).exists()
    same_flags = exists and not config.overwrite and all(stage.settings(REMEDY).get(k) == v for k, v in flags.items())
    if same_flags and (is_on_hub(name) or name == "builtin") and _is_intact(stage):
        return say(f"{stage.folder} is already complete.")  # no need to ask the network

    source = find_source(name, flags["--shards"], config.dir, include=config.include)
    checksums = {file.name: file.checksum[:16] for file in source.files}
    settings = flags | {"the source's checksum": fingerprint(checksums)}
    if same_flags:
        _refuse_changed_files(stage, checksums)
    notes = {"files": checksums, "plan": _plan_in_advance(source, config.read_options)}
    if exists and config.overwrite:  # the old corpus stays until the new one is whole
        new = OutputDir(draft_stage(config.dir).folder / "corpus", stage.kind)
        with new.claim(settings, overwrite=True, **notes):
            _fill(new, source, config.read_options)
        with stage.claim(settings, overwrite=True, **notes):
            publish(new.folder, stage.folder)
        return
    with stage.claim(settings, config.overwrite, **notes):
        if _is_intact(stage):
            return say(f"{stage.folder} is already complete.")
        _fill(stage, source, config.read_options)


def _plan_in_advance(source: Source, options: ReadOptions) -> dict[str, Any] | None:
    """What lets later stages start during the downloads."""
    if not (source.from_web and source.is_sharded):
        return None
    shards = planned_shards(source)
    files = [[file.checksum, names] for file, names in shards.items()]
    return {
        "shards": [name for names in shards.values() for name in names],
        "fingerprint": fingerprint([options.column, files, *filter(None, [options.separator])]),
        "from_web": True,
        "bytes": sum(file.size for file in source.files),
    }


def _fill(stage: OutputDir, source: Source, options: ReadOptions) -> None:
    require_space(stage.folder, space_needed(source, stage.folder), f"The corpus from {source.name}")
    remarks = Remarks()
    try:
        names = gather(source, options, stage.folder, remarks)
    except UserError:
        # The user will mend the source or the flags. What we made so far must not stand in the way then,
        # unless it took downloading.
        if not (source.from_web and source.is_sharded and any(stage.folder.glob("*/shard_*"))):
            remove(stage.folder)
        raise
    checksums = _checksums(stage.folder, names)
    plan = _plan_in_advance(source, options) or {
        "shards": names,
        "fingerprint": fingerprint(checksums),
        "from_web": source.from_web,
    }
    plan["bytes"] = sum((stage.folder / name).stat().st_size for name in names)
    stage.finish(plan=plan, checksums=checksums)
    _report(source, remarks)


def _checksums(folder: Path, names: list[str]) -> dict[str, str | None]:
    def checksum(name: str) -> str | None:
        return file_sha256(folder / name) if (folder / name).exists() else None

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


def _is_intact(stage: OutputDir) -> bool:
    """Whether the corpus is finished and unharmed. Harmed shards are deleted, so as to be made again."""
    if not stage.finished:
        return False
    expected = stage.result(REMEDY)["checksums"]
    harmed = [name for name, found in _checksums(stage.folder, list(expected)).items() if found != expected[name]]
    for name in harmed:
        say(f"{stage.folder / name} is missing or damaged. Making it again.")
        remove(stage.folder / name)
    if harmed:
        remove(stage.folder / DONE)
    return not harmed


def _refuse_changed_files(stage: OutputDir, now: dict[str, str]) -> None:
    before = read_record(stage.folder / CONFIG, stage.kind, REMEDY)["files"]
    changes = [
        f"{name} {'is new' if name not in before else 'is gone' if name not in now else 'has changed'}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    require(
        not changes or not any(stage.folder.glob("*/shard_*")),
        f"The source is not what {stage.folder} was made from: {_some(changes)}. "
        "Choose another --dir, or add --overwrite to start afresh.",
    )


def _report(source: Source, remarks: Remarks) -> None:
    if source.val:
        say(f"Validation is {source.val[0].name}.")
        if source.val[0].size > 2 * sum(file.size for file in source.train):
            say("Warning: that is most of the text. Of parquet shards, the last by name is validation.")
    for reason, names in source.skipped.items():
        say(f"Skipped {_some(names)}: {'each' if len(names) > 1 else 'it'} {reason}.")
    for remark, count in remarks.items():
        say(f"{remark[0].upper()}{remark[1:]}: {count:,}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
