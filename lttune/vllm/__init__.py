"""lttune in vLLM: `--quantization lttune`, and the plug-in for W8A8 checkpoints.

vLLM calls `register` in every process of every program, so this module imports nothing heavy.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from lttune.errors import Error, SetupError

# Below vLLM's own logger, so that its lines appear among vLLM's.
log = logging.getLogger("vllm.lttune")

FLAG = "lttune"  # The value of --quantization.
TESTED_RELEASES = "0.26.0", "0.36.0"
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def listed(variable: str) -> list[str]:
    """The items of a variable that holds a list."""
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]


def say_it_is_off(cause: object) -> None:
    """vLLM logs hundreds of lines as it starts, and a plain warning would be lost among them."""
    log.error("%s\nlttune is OFF, and vLLM's own kernels run: %s\n%s", "!" * 80, cause, "!" * 80)


@contextmanager
def attaching() -> Iterator[None]:
    """A change in vLLM's internals can surface as anything."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise SetupError(
            f"the plug-in cannot attach to this vLLM ({error!r}). It is tested with vLLM "
            f"{' and '.join(TESTED_RELEASES)}; install one of those, or a newer lttune"
        ) from error


def hand_variables_on() -> None:
    """Ray's workers get only the variables that vLLM is told of."""
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*listed(_RAY_PREFIXES), "LTTUNE_"]))


def add_flag() -> None:
    """That alone changes nothing, until a model is started with it."""
    with attaching():
        import_module("lttune.vllm.flag").register()


def attach() -> None:
    """Take over W8A8 checkpoints without the flag, or raise an `Error` that says why not."""
    with attaching():
        import_module("lttune.vllm.machine").check_libraries()
        import_module("lttune.vllm.hooks").install_plugin()


def register() -> None:
    try:
        add_flag()
    except Error as error:
        log.warning("--quantization %s is not available: %s", FLAG, error)
    if not os.environ.get("LTTUNE_CACHE") and FLAG not in listed("VLLM_PLUGINS"):
        return
    hand_variables_on()  # First, as the workers may have what this machine lacks.
    try:
        attach()
    except Error as error:
        say_it_is_off(error)
