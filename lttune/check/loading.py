"""Opening a language model and its tokenizer, from a folder or from the hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from lttune.core.resources import user_path
from lttune.errors import ArgumentError, FileError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MASKED = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
# Classes with these endings hold a language model, and more.
_SUPERSETS = ("ForPreTraining", "ForConditionalGeneration")


@dataclass(frozen=True)
class Subject:
    """All of a model but its weights, so that a mistake is found before those are fetched."""

    name: str
    config: Any
    tokenizer: Any
    is_masked: bool

    def load(self) -> Any:
        """On the CPU, in the dtype that it is stored in."""
        auto = "AutoModelForMaskedLM" if self.is_masked else "AutoModelForCausalLM"
        with _reading(f"the weights of {self.name}", "Fetch or save the model again"):
            model, found = getattr(transformers, auto).from_pretrained(
                self.name,
                dtype="auto",
                experts_implementation="eager",  # The others are not for float32 everywhere.
                output_loading_info=True,
                trust_remote_code=False,
            )
        if missing := sorted(found["missing_keys"]):
            raise FileError(
                f"{self.name} lacks {len(missing)} of the weights of a {type(model).__name__}, "
                f"such as {missing[0]}; give a whole language model, with its head"
            )
        model.config.get_text_config().use_cache = False
        return model.eval().requires_grad_(False)


def open_model(name: str) -> Subject:
    name = _located(name)
    with _reading(f"the config of {name}", "Check the name; a gated model needs `hf auth login`"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
        raise ArgumentError(f"{name} is quantised already; give the float model that it came from")
    is_masked = _is_masked(name, config)
    remedy = "Save it in the model's folder, with tokenizer.save_pretrained"
    with _reading(f"the tokenizer of {name}", remedy):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where its files are missing, transformers makes one that knows next to nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FileError(f"{name} has no tokenizer. {remedy}")
    if is_masked and tokenizer.mask_token_id is None:
        raise FileError(f"the tokenizer of {name} has no mask token; give the model's own")
    return Subject(name, config, tokenizer, is_masked)


def _located(name: str) -> str:
    path = user_path(name)
    folder = path.parent if path.name == "config.json" else path
    # Those of pathlib raise for a name that is too long, or not ours to read.
    if name and os.path.isfile(folder / "config.json"):  # noqa: PTH113
        return str(folder)
    if os.path.lexists(path) or not _HUB_NAME.fullmatch(name):
        raise FileError(
            f"{name!r} is no folder with a config.json; give a transformers model's folder, "
            "or its name on the hub, as owner/model"
        )
    return name


def _is_masked(name: str, config: Any) -> bool:
    family, (stored, *_) = config.model_type, config.architectures or [""]
    if not getattr(config, "is_encoder_decoder", False):
        for is_masked, classes in (True, _MASKED), (False, _CAUSAL):
            if family in classes and (
                stored in ("", classes[family]) or stored.endswith(_SUPERSETS)
            ):
                return is_masked
    raise ArgumentError(
        f"{name} is a {stored or family}, and check takes only causal and masked language models"
    )


@contextmanager
def _reading(subject: str, remedy: str) -> Iterator[None]:
    """transformers' own reports are held back meanwhile, as ours say what matters."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    # transformers lets through the errors of the hub's client, of JSON and of each file format.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise FileError(
            f"cannot load {subject}. {remedy}. transformers says: {cause:.400}"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
