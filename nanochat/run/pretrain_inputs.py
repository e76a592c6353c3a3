"""What only some pretraining runs need: the rows and the plan of a model that goes on from `--init`, CORE's data, and
the published run to hold a recipe's against. The plain case is in `train/pretrain.py`.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nanochat.checkpoint import ModelFolder
from nanochat.data.pack import pack_corpus
from nanochat.data.rows import PackedCorpus, Rows
from nanochat.evals.bundle import Bundle, open_bundle
from nanochat.ingest.corpus import Corpus
from nanochat.model.config import ModelConfig
from nanochat.run.settings import PretrainSettings
from nanochat.runtime.console import RunError, UserError, listed, say
from nanochat.runtime.workspace import OutputDir
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import SPLIT_PATTERNS, Tokenizer
from nanochat.train.hyperparams import Plan
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPE_SPLIT, RECIPES, REFERENCE, UNTRIED, Reference


def rows_for(start: ModelFolder, workspace: Path, context: int | None) -> str:
    """A model reads only its own tokens. If the workspace's rows are in others, pack some beside them."""
    stage = OutputDir(workspace / "rows", "rows")
    if stage.finished and stage.settings("")["tokenizer"] == start.tokenizer.fingerprint:
        return "rows"
    corpus, context = Corpus.open(workspace), context or start.config.usual_length
    name = f"rows-{corpus.fingerprint[:6]}-{start.tokenizer.fingerprint[:6]}-{context}"
    say(f"Packing the corpus with the tokenizer of {start.path}.")
    pack_corpus(corpus, workspace / name, start.path, context, crop=False, overwrite=False)
    return name


def find_bundle(settings: PretrainSettings, world: World) -> Bundle | None:
    """Now, and not when it is first needed, an hour into the run."""
    if OutputDir(settings.folder, "run").finished and not settings.overwrite:
        return None
    try:
        return world.on_each_disk(partial(open_bundle, settings.dir, settings.bundle))
    except UserError:
        raise
    except RunError as error:
        say(f"warning: training without CORE, since its data could not be had. {error}")
        return None


def plan_onward(settings: PretrainSettings, start: ModelFolder, rows: Rows) -> Plan:
    """For --init. The scaling laws are for a new model and endless text, so here the text sets the length."""
    batch = settings.total_batch_size or max(1, min(start.batch // rows.context, len(rows))) * rows.context
    settings = replace(settings, total_batch_size=batch, aspect_ratio=start.config.width // start.config.depth)
    if not settings.has_length:
        settings = replace(settings, num_iterations=math.ceil(len(rows) * rows.context / batch))
    return Plan.derive(settings, start.config, rows.context)


def warn_about_recipe(name: str, model: ModelConfig, tokenizer: Tokenizer, packed: PackedCorpus) -> None:
    recipe, differs = RECIPES[name], "This workspace differs, and so will the result."
    if not recipe.published:
        say(f"warning: {UNTRIED.format(name)}")
    if (tokenizer.vocab_size, packed.train.context, packed.cropped) != (recipe.vocab_size, RECIPE_CONTEXT, True):
        rows = f"rows packed with --max-seq-len {RECIPE_CONTEXT} --crop"
        say(f"warning: {name} is meant for --vocab-size {recipe.vocab_size} and {rows}. {differs}")
    if not model.is_standard and tokenizer.pattern != SPLIT_PATTERNS[RECIPE_SPLIT]:
        say(f"warning: {name} is meant for the tokens of `nanochat tokenizer --split {RECIPE_SPLIT}`. {differs}")
    if recipe.mix and len(packed.shares) != len(recipe.mix):
        mixture = f"--source {' '.join(recipe.sources)} --mix {' '.join(map(str, recipe.mix))}"
        say(f"warning: {name} is meant for the text of `nanochat data {mixture}`. {differs}")


class Yardstick:
    """Holds a run's loss against a published one, after as many tokens and smoothed in the same way."""

    def __init__(self, reference: Reference, batch: int, differences: list[str]) -> None:
        self._reference, self._batch, self._differences = reference, batch, differences
        self._sum = self._weight = 0.0

    def add(self, line: dict[str, Any]) -> None:
        if "loss" in line:
            self._sum = self._reference.smoothing * self._sum + line["loss"]
            self._weight = self._reference.smoothing * self._weight + 1

    def compare(self, step: int) -> dict[str, Any] | None:
        reference = self._reference
        before, now = (at * self._batch / reference.flags["--total-batch-size"] for at in (step - 1, step))
        if not (their_step := max((at for at in reference.curve if before < at <= now), default=0)):
            return None
        (theirs, minutes), ours = reference.curve[their_step], self._sum / self._weight
        tolerance = reference.tolerance * (3 if self._differences else 1)
        verdict = (
            "No sign of trouble." if ours <= theirs + tolerance else "That is well behind: consider stopping the run."
        )
        if their_step < reference.settled:
            verdict = "It is too early to judge."
        say(
            f"step {step}: loss {ours:.2f}, where the published run had {theirs:.2f} after as many tokens "
            f"({minutes:g} minutes on eight H100s). {verdict}"
        )
        return {"loss": theirs, "ours": ours, "source": reference.source, "differences": self._differences}


def yardstick_for(settings: PretrainSettings, config: ModelConfig, batch: int) -> Yardstick | None:
    """For a recipe's run. Says what it will be compared with."""
    reference, stored = REFERENCE, OutputDir(settings.folder, "run").settings("")
    if (config.depth, config.vocab_size, config.context) != reference.shape:
        say("We know no published loss curve for a model of this depth, vocabulary and context.")
        return None
    differences = [
        f"{key} is {stored.get(key) or 'off'}, not {theirs or 'off'}"
        for key, theirs in reference.flags.items()
        if (stored.get(key) or None) != (theirs or None)
    ]
    if settings.init:
        differences.append("it starts from trained weights")
    text = None
    with suppress(UserError):  # rows can do without their corpus
        text = OutputDir(settings.dir / "corpus", "corpus").settings("").get("--source")
    if text != "climbmix":
        differences.append(f"the text {'is not' if text else 'may not be'} ClimbMix alone")
    told = "The settings and the text are the same, and the order of the rows is not."
    if differences:
        told = f"It is only a rough guide, because here {listed(differences)}."
    say(f"The loss will be set beside that of {reference.source}. {told}")
    return Yardstick(reference, batch, differences)
