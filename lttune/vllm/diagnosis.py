"""What `lttune doctor` says of the installed vLLM."""

import os
import subprocess
import sys
from importlib import metadata

from lttune.cuda.diagnosis import Finding
from lttune.errors import Error, SetupError
from lttune.vllm import add_flag, attach, listed, machine

_REFUSED = 3  # The status of a trial whose last line of output is the cause.


def _try_to_attach() -> None:
    if not metadata.entry_points(group="vllm.general_plugins", name="lttune"):
        raise SetupError("it cannot find the plug-in; install lttune with pip in its environment")
    if "VLLM_PLUGINS" in os.environ and "lttune" not in listed("VLLM_PLUGINS"):
        raise SetupError("it loads only the plug-ins in VLLM_PLUGINS; add lttune to that")
    add_flag()
    attach()
    machine.check_gpu()


def diagnose_vllm() -> Finding:
    try:
        release = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return Finding("vLLM", True, "not installed; only the plug-in needs it")
    # In a process of its own, as importing vLLM prints, changes the environment and can crash.
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, errors="replace")
    if done.returncode == 0:
        return Finding("vLLM", True, f"{release}; the plug-in can attach")
    said = done.stdout.splitlines() if done.returncode == _REFUSED else done.stderr.splitlines()
    cause = said[-1] if said else f"importing it ended with status {done.returncode}"
    return Finding("vLLM", False, f"{release}; {cause}")


if __name__ == "__main__":
    try:
        _try_to_attach()
    except Error as error:
        print(*str(error).split())
        sys.exit(_REFUSED)
