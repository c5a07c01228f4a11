"""The vLLM plug-in: W8A8 linear layers run on lttune.

vLLM calls `register` in every process of every program, so this module imports nothing heavy.
"""

import logging
import os
from importlib import import_module

from lttune.errors import Error

# Below vLLM's own logger, so that its lines appear among vLLM's.
log = logging.getLogger("vllm.lttune")


def register() -> None:
    named = [name.strip() for name in os.environ.get("VLLM_PLUGINS", "").split(",")]
    if not os.environ.get("LTTUNE_CACHE") and "lttune" not in named:
        return
    try:
        import_module("lttune.vllm.weights").check_setup()
        import_module("lttune.vllm.kernel").install()
    except Error as error:
        log.warning("lttune is off, and vLLM's own kernels run: %s", error)
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        log.warning("lttune is off, as it does not know this release of vLLM: %r", error)
