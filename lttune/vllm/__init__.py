"""The vLLM plug-in: W8A8 linear layers run on lttune.

vLLM calls `register` in every process of every program, so this module imports nothing heavy.
"""

import logging
import os
from importlib import import_module

from lttune.errors import Error, SetupError

# Below vLLM's own logger, so that its lines appear among vLLM's.
log = logging.getLogger("vllm.lttune")

TESTED_RELEASES = "0.26.0", "0.36.0"
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def listed(variable: str) -> list[str]:
    """The items of one of vLLM's variables that hold a list."""
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]


def say_it_is_off(cause: object) -> None:
    """vLLM logs hundreds of lines as it starts, and a plain warning would be lost among them."""
    log.error("%s\nlttune is OFF, and vLLM's own kernels run: %s\n%s", "!" * 80, cause, "!" * 80)


def attach() -> None:
    """Put lttune's kernels among vLLM's, or raise an `Error` that says why they cannot be."""
    try:
        import_module("lttune.vllm.weights").check_setup()
        import_module("lttune.vllm.hooks").install()
    except Error:
        raise
    except Exception as error:  # A change in vLLM's internals can surface as anything.
        raise SetupError(
            f"the plug-in cannot attach to this vLLM ({error!r}). It is tested with vLLM "
            f"{' and '.join(TESTED_RELEASES)}; install one of those, or a newer lttune"
        ) from error


def register() -> None:
    if not os.environ.get("LTTUNE_CACHE") and "lttune" not in listed("VLLM_PLUGINS"):
        return
    # Ray's workers get only the variables that vLLM hands on. This comes first, as they may have
    # the libraries and the cache even where this machine does not.
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*listed(_RAY_PREFIXES), "LTTUNE_"]))
    try:
        attach()
    except Error as error:
        say_it_is_off(error)
