"""Having transformers or diffusers build a model from its config, in a process of its own.

There the network can be shut off, and time and memory limited, without any effect on the caller.
Nor does PyTorch then load its own cuBLASLt into a process that is about to tune.
"""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lttune.workloads.models.config import is_diffusers, library_of
from lttune.workloads.models.layer import MAX_COUNT, Model
from lttune.workloads.models.sources import require

# Many times what the largest published models take, importing PyTorch included.
MAX_CPU_SECONDS, MAX_MEMORY_BYTES = 120, 8 * 2**30

_BLOCK_COUNT = re.compile(r"(n|num)_\w*layers?|(en|de)coder_layers|depth")
_ENVIRONMENT = {
    # Some configs name a backbone or a kernel on the hub, which transformers would fetch.
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "CUDA_VISIBLE_DEVICES": "",
    # Each thread's buffers count towards the memory.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class BuildError(ValueError):
    """The library does not know the model, or fails on its config."""


@contextmanager
def build_errors(library: str, model_class: type) -> Iterator[None]:
    try:
        yield
    # Model code raises whatever it meets when a size makes no sense.
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise BuildError(f"{library} cannot build {model_class.__name__} ({cause:.300})") from None


def built_model(fields: Mapping[str, Any]) -> Model:
    _check_block_counts(fields)
    library = library_of(fields)
    require("this model", library, "torch")
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        input=pickle.dumps((fields, MAX_CPU_SECONDS, MAX_MEMORY_BYTES)),
        capture_output=True,
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if child.returncode < 0:
        raise BuildError(
            f"{library} did not build it within {MAX_CPU_SECONDS} s and "
            f"{MAX_MEMORY_BYTES / 2**30:g} GiB"
        )
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BuildError(f"{library} cannot run ({last_line})")
    answer: Model | BuildError = pickle.loads(child.stdout)
    if isinstance(answer, BuildError):
        raise answer
    return answer


def serve() -> None:
    """The child's side."""
    import resource

    fields, cpu_seconds, memory_bytes = pickle.load(sys.stdin.buffer)
    for kind, limit in (resource.RLIMIT_CPU, cpu_seconds), (resource.RLIMIT_DATA, memory_bytes):
        limit = min({limit, *resource.getrlimit(kind)} - {resource.RLIM_INFINITY})
        resource.setrlimit(kind, (limit, limit))
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers:
        # What the libraries print must not mix with the answer.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            pickle.dump(read_model(fields), answers)
        except BuildError as error:
            pickle.dump(error, answers)


def read_model(fields: Mapping[str, Any]) -> Model:
    """In this process. Neither library needs the other."""
    if is_diffusers(fields):
        from lttune.workloads.models import diffusion

        return diffusion.read_model(fields)
    from lttune.workloads.models import meta_device

    return meta_device.read_model(fields)


def _check_block_counts(fields: Mapping[str, Any]) -> None:
    """The commonest way to run into the limits is refused at once, and by name."""
    sections = [fields]
    while sections:
        for key, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            elif (
                isinstance(value, int | float) and value > MAX_COUNT and _BLOCK_COUNT.fullmatch(key)
            ):
                raise ValueError(f"{key} is {value}; the limit is {MAX_COUNT}")
