"""A text as batches of tokens, with the places at which a model is judged."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lttune.check.loading import Subject
from lttune.check.text import MIN_TOKENS
from lttune.errors import FileError

CONTEXT_TOKENS = 256
# Weights are quantised anew for each batch, so a large one is faster. But its logits may take only
# this share of the weights' memory, or else this many bytes.
_LOGITS_SHARE, _LOGITS_BYTES, _MAX_ROWS = 1 / 10, 2**27, 6
# A masked model reads each row once for each offset, with every sixth token hidden.
_MASK_STRIDE, _MASK_OFFSETS = 6, (1, 4)
# More than any tokenizer needs, so that the rest of a long text need not be tokenized.
_CHARS_PER_TOKEN = 64


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [rows, length].
    answers: Tensor  # The token that each place should predict, or -1 if it is not judged.

    def logits(self, model: Any) -> Tensor:
        """[rows * length, vocabulary]."""
        return model(input_ids=self.inputs).logits.flatten(0, 1)

    def first(self, rows: int) -> "Batch":
        return Batch(self.inputs[:rows], self.answers[:rows])

    def parts(self) -> tuple[Tensor, ...]:
        """The judged rows of `logits`, so few at a time that copies of them take little memory."""
        return tuple((self.answers.flatten() >= 0).nonzero()[:, 0].split(32))


def tokenized(subject: Subject, text: str, label: str, most: int) -> Tensor:
    start = text[: most * _CHARS_PER_TOKEN]
    tokens = subject.tokenizer(start, add_special_tokens=False, verbose=False).input_ids[:most]
    if len(tokens) < MIN_TOKENS:
        raise FileError(
            f"{label} is too short: give {MIN_TOKENS} tokens or more, not {len(tokens)}"
        )
    return torch.tensor(tokens)


def batches_of(subject: Subject, tokens: Tensor, model: Any, device: torch.device) -> list[Batch]:
    config, (before, after) = subject.config.get_text_config(), _frame(subject)
    # RoBERTa's first two positions are not for use.
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or math.inf
    room = int(min(CONTEXT_TOKENS, positions - 2 - len(before) - len(after)))
    count = math.ceil(len(tokens) / room)
    body = tokens[: len(tokens) // count * count].view(count, -1)
    rows = torch.cat([before.expand(count, -1), body, after.expand(count, -1)], 1)
    if subject.is_masked:
        hidden = torch.zeros(len(_MASK_OFFSETS), rows.shape[1], dtype=torch.bool)
        for places, offset in zip(hidden, _MASK_OFFSETS, strict=True):
            places[len(before) + offset : len(before) + body.shape[1] : _MASK_STRIDE] = True
        inputs = rows[:, None].where(~hidden, subject.tokenizer.mask_token_id).flatten(0, 1)
        answers = rows[:, None].where(hidden, -1).flatten(0, 1)
    else:
        inputs, answers = rows, torch.nn.functional.pad(rows[:, 1:], (0, 1), value=-1)
    if (largest := max(int(rows.max()), int(inputs.max()))) >= config.vocab_size:
        raise FileError(
            f"the tokenizer of {subject.name} gives token {largest}, and the model knows only "
            f"{config.vocab_size}; give the model's own"
        )
    room_bytes = max(_LOGITS_SHARE * sum(p.nbytes for p in model.parameters()), _LOGITS_BYTES)
    size = min(max(int(room_bytes / (4 * rows.shape[1] * config.vocab_size)), 1), _MAX_ROWS)
    return list(map(Batch, inputs.to(device).split(size), answers.to(device).split(size)))


def _frame(subject: Subject) -> tuple[Tensor, Tensor]:
    """The special tokens that the model expects before and after a text."""
    found = subject.tokenizer("a", return_special_tokens_mask=True)
    tokens, is_own = (
        torch.tensor(found.input_ids).long(),
        torch.tensor(found.special_tokens_mask) == 0,
    )
    is_before = is_own.cumsum(0) == 0
    return tokens[is_before], tokens[~is_before & ~is_own & subject.is_masked]
