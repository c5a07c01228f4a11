"""The layers of a model that nobody can build, from the names and shapes of its weights."""

import re
from collections.abc import Mapping
from typing import Any

from lttune.workloads.models import names
from lttune.workloads.models.layer import Layer, Model
from lttune.workloads.models.sources import Tensor

# Tables that are looked up, and have the shape of a layer's weight.
_EMBEDDING = re.compile(r"\w*emb(ed|edding)?s?|\w*embed_(?!out)\w+|wte|wpe|shared|\w*_bias")
# These hold several small numbers in each element, so their shape is not the layer's.
_PACKED_DTYPES = {"U8", "I16", "U16", "I32", "U32"}
_PACKED_NAME = re.compile(r".*(\.q?weight|\.weight_packed|_blocks)")


def header_model(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> Model:
    """Raises ValueError if the weights are packed."""
    text = fields.get("text_config")
    hidden = (text if isinstance(text, dict) else fields).get("hidden_size")
    layers, embeddings, unread = [], [], []
    for key, tensor in tensors.items():
        name, shape = key.removesuffix(".weight"), tensor.shape
        if tensor.dtype in _PACKED_DTYPES and _PACKED_NAME.fullmatch(key):
            raise ValueError(f"{key} is packed into {tensor.dtype}, which hides its shape")
        if len(shape) == 2 and name != key:
            if _is_embedding(name):
                embeddings.append(shape)
            else:
                layers.append(_linear(name, shape, tensors.get(f"{name}.bias")))
        elif names.is_expert_stack(name, shape) and (
            layer := names.stacked_experts(name, shape, hidden)
        ):
            layers.append(layer)
        # A weight of more dimensions is a convolution's.
        elif (name == key or "expert" in name) and names.may_be_multiplied(key, shape):
            unread.append(key)
    # A head that is tied to the embedding is not stored.
    is_tied = fields.get("tie_word_embeddings", True)
    if embeddings and is_tied and not any(layer.is_head for layer in layers):
        vocabulary, width = max(embeddings)
        layers.append(Layer("lm_head", width, vocabulary, is_head=True))
    return Model(layers, unread, unsplittable="its weights do not say how it is split")


def _is_embedding(name: str) -> bool:
    child = next((word for word in reversed(name.split(".")) if not word.isdecimal()), "")
    return _EMBEDDING.fullmatch(child) is not None


def _linear(name: str, shape: list[int], bias: Tensor | None) -> Layer:
    n, k = shape
    # GPT-2 and its kin store [K, N]. They always have a bias, whose length is N.
    if bias and bias.shape == [k]:
        k, n = n, k
    return Layer(name, k, n, is_head=names.is_head(name), has_bias=bias is not None)
