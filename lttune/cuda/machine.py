"""Where a call runs."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

from lttune.core.call import Call
from lttune.cuda.driver import Gpu
from lttune.cuda.lt import cublaslt
from lttune.cuda.lt.matmul import Matmul


class Machine(NamedTuple):
    """A GPU and its cuBLASLt. A plan is chosen from these three alone, so tests can give them."""

    gpu: Gpu
    cublaslt: str  # Its version.
    matmul: Callable[[Call], Matmul]  # What it says of a call: its own picks, and what fits.


@cache
def machine_of(gpu: Gpu) -> Machine:
    return Machine(gpu, cublaslt.version(), lru_cache(maxsize=1024)(partial(Matmul, gpu)))
