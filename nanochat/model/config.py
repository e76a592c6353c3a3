"""The shape of a model. Depth is the one dial: width, heads and windows follow from it."""

from dataclasses import dataclass

from nanochat.runtime.errors import require

SMEAR_CHANNELS = 24  # the smear gate reads only this many channels
VALUE_GATE_CHANNELS = 12  # and a value gate this many


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    depth: int
    width: int
    head_dim: int
    mlp_width: int
    context: int  # T, the length of a training row. Longer inputs work: the windows just slide
    window_pattern: str = "SSSL"  # Short or Long attention, repeated over the layers
    norm_scales: bool = False  # a learned scale on the norms before each MLP and before the head

    def __post_init__(self) -> None:
        require(self.head_dim % 2 == 0, "--head-dim must be even: rotary positions turn channels in pairs.")
        require(self.width % self.head_dim == 0, "The model's width must be a multiple of --head-dim.")
        require(
            self.width >= SMEAR_CHANNELS,
            f"The model is {self.width} wide and needs {SMEAR_CHANNELS}. Raise --aspect-ratio or --head-dim.",
        )
        require(
            self.window_pattern and set(self.window_pattern) <= set("SL"),
            f"--window-pattern takes the letters S and L, as in SSSL, not {self.window_pattern!r}.",
        )

    @classmethod
    def from_depth(
        cls,
        depth: int,
        *,
        vocab_size: int,
        context: int = 2048,
        aspect_ratio: int = 64,
        head_dim: int = 128,
        mlp_width: int | None = None,
        window_pattern: str = "SSSL",
        norm_scales: bool = False,
    ) -> "ModelConfig":
        width = round_up(depth * aspect_ratio, head_dim)
        return cls(
            vocab_size=vocab_size,
            depth=depth,
            width=width,
            head_dim=head_dim,
            mlp_width=mlp_width or 4 * width,
            context=context,
            window_pattern=window_pattern.upper(),
            norm_scales=norm_scales,
        )

    @property
    def heads(self) -> int:
        return self.width // self.head_dim

    @property
    def padded_vocab_size(self) -> int:
        return round_up(self.vocab_size, 64)  # matrix units like round sizes

    def window(self, layer: int) -> int:
        """How many earlier positions a token sees in this layer. The last layer is always long. A short window is
        a quarter of the row, rounded up to the 128 that attention kernels work in."""
        is_long = layer == self.depth - 1 or self.window_pattern[layer % len(self.window_pattern)] == "L"
        return self.context if is_long else round_up(self.context, 4 * 128) // 4

    def has_value_table(self, layer: int) -> bool:
        return layer % 2 == (self.depth - 1) % 2  # every other layer, and always the last
