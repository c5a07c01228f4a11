"""What a check finds. `--json` prints these fields, under these names."""

from dataclasses import dataclass

FLOAT, INT8, FP8_BLOCKS, FP8_ROWS = "float32", "int8", "fp8_block_scales", "fp8_row_scales"


@dataclass(frozen=True)
class Accuracy:
    kl: float  # In nats a token, from the float32 model.
    perplexity: float
    same_top_token: float  # A share.


@dataclass(frozen=True)
class Cost:
    layer: str
    share: float  # Of int8's KL divergence, estimated.


@dataclass(frozen=True)
class Timing:
    """All the timed layers of one forward pass with `m` tokens."""

    m: int
    bf16_us: float
    fp8_us: float | None
    int8_us: float


@dataclass(frozen=True)
class Findings:
    model: str
    is_masked: bool
    text: str
    tokens: int
    judged_tokens: int
    rotate: bool
    skip: list[str]
    int8_layers: int
    int8_share: float  # Of the weights that GEMMs read, the head's among them.
    accuracy: dict[str, Accuracy]
    costs: list[Cost]  # The largest first.
    suggested_skip: list[str]
    gpu: str | None
    speed: list[Timing]
    notes: list[str]  # What was left out, and why.
