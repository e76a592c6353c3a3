"""How large a fine-tuning run is, when its flags do not say.

A model's own batch holds thousands of short examples, so a small file would give a single update. Small data gets rows
just long enough, a few examples a step, and several passes. The rule is a fit, not a law: see dev/ABLATIONS.md.

It looks at the examples and the model, and never at the machine. A run stores what was chosen, and keeps to that.
"""

import math
import re
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from nanochat.data.best_fit import pack_whole
from nanochat.data.conversation_rows import ConversationSource
from nanochat.ingest.held_out import DEFAULT_MOST, DEFAULT_SHARE, prompt_hash
from nanochat.model.config import ModelConfig, round_up
from nanochat.run.finetune_settings import DPOSettings, SFTSettings
from nanochat.run.settings import is_unset
from nanochat.runtime.console import counted, say
from nanochat.tokenizer.chat import lessons, render

if TYPE_CHECKING:  # `inspect` opens sources without torch
    from nanochat.checkpoint import ModelFolder

MOST_EXAMPLES = 100_000  # more than these, as in the speedrun, fill the model's own batches
MANY_EXAMPLES = 500
FEWEST_STEPS, MOST_PASSES = 100, 6
SHORTEST_ROW = 64  # leaves room for a replayed reply


class Tuned(NamedTuple):
    """The factors on the usual learning rates that suited a model of this width."""

    width: int
    full: float
    lora: float


OURS, PUBLISHED = Tuned(128, full=1, lora=6), Tuned(576, full=1, lora=2.5)  # the quickstart's, and SmolLM2-135M
FOR_MANY = PUBLISHED._replace(lora=1)  # from many examples it learns about as much, and forgets far less
FOR_DPO, DPO_STEPS = Tuned(576, full=3, lora=1.5), 50  # SmolLM2-135M-Instruct, in a run of so many steps


@dataclass(frozen=True)
class Sizes:
    context: int  # tokens in a row
    batch: int  # tokens a step or, for DPO, pairs
    passes: int = 1
    rate: float = 1.0  # times the usual learning rates
    val: float = 0.0  # the share to hold out, without --val
    is_small: bool = False


def examples_a_step(examples: float) -> int:
    return max(4, round(math.sqrt(examples) / 3))


def passes_for(steps_a_pass: float) -> int:
    return min(MOST_PASSES, math.ceil(FEWEST_STEPS / steps_a_pass))


def rate_for(settings: SFTSettings | DPOSettings, config: ModelConfig, tuned: Tuned) -> float:
    """No wider model was tried. It gets less, since too high a rate does more harm than too low a one."""
    return round((tuned.lora if settings.lora_rank else tuned.full) * min(1, tuned.width / config.width), 3)


def sft_sizes(
    settings: SFTSettings,
    start: "ModelFolder",
    sources: list[ConversationSource],
    others: list[ConversationSource],
    begun: dict[str, Any],
) -> Sizes:
    """`others` are only validated on. `begun` is what the run has stored, if it resumes."""
    context = settings.max_seq_len or start.config.usual_length
    usual = Sizes(context, settings.total_batch_size or max(1, start.batch // context) * context)
    if "sizes" in begun:
        kept = Sizes(**begun["sizes"])
        context = settings.max_seq_len or kept.context  # a flag that differs is refused when the folder is claimed
        return replace(kept, context=context, batch=settings.total_batch_size or kept.batch // kept.context * context)
    if begun or not (start.config.origin or any(source.file for source in sources)):
        return usual
    prompts, examples = list[int](), 0.0
    for source in sources:
        share = min(1, source.epochs)  # of its conversations, that are learned
        found = list(map(prompt_hash, islice(source.conversations(), math.ceil(MOST_EXAMPLES / share) + 1)))
        prompts, examples = prompts + found, examples + share * len(found)
        if examples > MOST_EXAMPLES:
            return usual
    if settings.total_batch_size or not prompts:
        return replace(usual, is_small=True)

    tokenizer, limit = start.tokenizer, settings.max_seq_len or start.config.context

    def lengths_in(source: ConversationSource) -> list[int]:
        every = 1 if source.file else math.ceil(1 / source.epochs)  # a sample will do for a part of a built-in task
        taken = lessons(tokenizer, islice(source.conversations(), 0, None, every), limit)
        return [min(len(render(tokenizer, each)[0]), limit + 1) for each in taken]

    lengths = [length for source in sources for length in lengths_in(source)]
    longest = max(SHORTEST_ROW, *lengths, *(length for source in others for length in lengths_in(source)))
    context = settings.max_seq_len or min(round_up(longest - 1, 16), limit)  # a row holds one token more
    rows = sum(1 for _ in pack_whole(((length, None) for length in lengths), context + 1))
    rows_a_step = max(1, round(examples_a_step(examples) * rows / len(lengths)))
    has_length = settings.num_iterations or any(re.search(r":[\d.]+$", entry) for entry in settings.data)
    passes = 1 if has_length else passes_for(rows / rows_a_step)
    tuned, has_many = OURS, examples > MANY_EXAMPLES and not settings.num_iterations
    if start.config.origin:
        tuned = FOR_MANY if has_many else PUBLISHED
        if has_many or not settings.lora_rank:
            rows_a_step *= 2  # it saves time, above all where Muon updates all the weights
    can_spare = settings.val is None and len(set(prompts)) * DEFAULT_SHARE >= 1
    val = min(DEFAULT_SHARE, DEFAULT_MOST / len(prompts)) if can_spare else 0.0
    sizes = Sizes(context, rows_a_step * context, passes, rate_for(settings, start.config, tuned), val, is_small=True)
    announce(sizes, math.ceil(examples), f"rows of {context:,} tokens, {rows_a_step:,} to a step", not has_length)
    if val:
        say(f"{val:.0%} of the prompts are held out, for a score. To train on all of them, give --val 0.")
    return sizes


def dpo_sizes(settings: DPOSettings, config: ModelConfig, pairs: int, begun: dict[str, Any]) -> Sizes:
    usual = Sizes(settings.max_seq_len or config.usual_length, settings.pairs_per_step)
    is_given = not is_unset(settings.pairs_per_step)
    if "sizes" in begun:
        kept = Sizes(**begun["sizes"])
        return replace(
            kept, context=settings.max_seq_len or kept.context, batch=usual.batch if is_given else kept.batch
        )
    if begun or is_given:
        return usual
    batch = min(examples_a_step(pairs), usual.batch)
    context = settings.max_seq_len or config.context  # a pair is not padded to it, so a long row costs nothing
    passes, rate = passes_for(pairs / batch), 1.0
    if config.origin:
        batch = batch if settings.lora_rank else min(2 * batch, usual.batch)  # as for SFT
        # Past a point, DPO widens its margin by making both replies less likely. So more steps must be smaller.
        steps = max(DPO_STEPS, settings.num_iterations or passes * pairs / batch)
        rate = round(rate_for(settings, config, FOR_DPO) * math.sqrt(DPO_STEPS / steps), 3)
    sizes = Sizes(context, batch, passes, rate, is_small=True)
    announce(sizes, pairs, f"up to {context:,} tokens each, {batch} to a step", not settings.num_iterations)
    return sizes


def announce(sizes: Sizes, examples: int, shape: str, chose_passes: bool) -> None:
    passes = f", {sizes.passes} {'pass' if sizes.passes == 1 else 'passes'}" if chose_passes else ""
    say(f"Chosen for {counted(examples, 'example')}: {shape}{passes}, and {sizes.rate:g} times the usual rates.")
