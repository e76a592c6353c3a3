"""The export carries its own copy of the model's code, which an edit of `model/gpt.py` does not reach.

So before a folder gets its name, transformers loads it, and its logits are compared with ours.
"""

from dataclasses import fields
from pathlib import Path

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.model.config import ModelConfig
from nanochat.runtime.console import first_line, say
from nanochat.runtime.errors import RunError, require

KNOWN_SETTINGS = "vocab_size", "depth", "width", "head_dim", "mlp_width", "context", "window_pattern", "norm_scales"
TOLERANCE = 5e-3  # of a logit; the order of fp32 sums moves one by far less
REMEDY = "Make the same change in nanochat/export/modeling_nanochat_gpt.py as in the model."


def require_known_settings(config: ModelConfig) -> None:
    """What can be checked even without transformers."""
    for field in fields(config):
        known = field.name in KNOWN_SETTINGS or getattr(config, field.name) == field.default
        require(
            known, f"The export does not know the model's setting {field.name}. {REMEDY} Then list it in {__file__}."
        )


@torch.no_grad()
def check_logits(source: ModelFolder, folder: Path, dtype: torch.dtype) -> None:
    """In fp32, with our weights rounded to `dtype` as the export's were."""
    try:
        from nanochat.export.modeling_nanochat_gpt import NanochatGPTForCausalLM
    except ImportError:
        return say("warning: the export's logits were not checked, since transformers 5 is not installed.")
    config = source.config
    length = min(config.window(0), 512) + 8  # past a short window
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    ours = source.load(torch.device("cpu"), dtype).float()(tokens)
    try:
        theirs = NanochatGPTForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    except RuntimeError as error:
        raise RunError(f"Nothing was exported: transformers cannot run it ({first_line(error)}). {REMEDY}") from None
    if not ours.isfinite().all():
        raise RunError(f"Nothing was exported: {source.path} gives logits that are not finite. Use another --model.")
    if not (gap := float((ours - theirs).abs().max())) <= TOLERANCE:
        raise RunError(f"Nothing was exported: its logits differ from the model's by {gap:.2g}. {REMEDY}")
    say(f"In transformers, the export's logits are within {gap:.1g} of the model's.")
