"""What tuning needs on the GPU: a stream, buffers of random data and the check of an output."""

import math
import random
from collections.abc import Mapping
from typing import Any

from lttune.core.call import TERMS, Call, Operands
from lttune.core.dtypes import DTYPE_NUMBERS, FP8, ITEM_BYTES
from lttune.core.problem import Problem
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.libraries import cupy_errors, load_cupy
from lttune.cuda.nvrtc import Build
from lttune.errors import TuningError

BUILD = Build("checking/bench")
_THREADS, _CHECKED_TILE = 256, 128  # As in bench.cu.
# For graphs, the kernels that are loaded on first use, and small buffers.
_HEADROOM_BYTES = 2**28
# A model's other layers evict the weights between uses. Copies in rotation do the same, once
# they add up to this many times the L2.
_COLD_L2_MULTIPLE = 3
# A buffer starts anywhere within this much room, as aligned as PyTorch's and CuPy's arrays are.
_SLACK_BYTES, _ALIGNMENT_BYTES = 2**21, 512
# The random bits of a value, and the fixed ones. Floats have either sign, and sizes from 1/8 to 2.
_VALUES = {
    "int8": (0xFF, 0),
    FP8: (0x9F, 0x20),
    "float16": (0x8FFF, 0x3000),
    "bfloat16": (0x81FF, 0x3E00),
    "float32": (0x81FF_FFFF, 0x3E00_0000),
    "float64": (0x803F_FFFF_FFFF_FFFF, 0x3FC0 << 48),
}
# Random mantissas under a fixed exponent, 2^-10 or 2^-1, keep any sum within float16's range.
_SCALES = {"int8": (0x7F_FFFF, 0x3A80_0000), FP8: (0x7F_FFFF, 0x3F00_0000)}


class Workbench:
    """Buffers are kept by name and only grow, as allocating costs more than a small GEMM."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._cuda = load_cupy().cuda
        with cupy_errors(f"starting CuPy on {gpu.name}"):
            self.stream = self._cuda.Stream(non_blocking=True)
        self._buffers: dict[str, Any] = {}
        self._offsets: dict[str, int] = {}
        self._fills, self._random = 0, random.Random(0)

    def move(self) -> None:
        """From now on each name gets another address. What was given out stays allocated."""
        self._offsets.clear()

    def launch(self, name: str, blocks: int, build: Build = BUILD, **fields: Any) -> None:
        Function(self.gpu, build, _THREADS, name=name).launcher(blocks, (), fields)(
            self.stream.ptr, ()
        )

    def cold_copies(self, size_bytes: int) -> int:
        """How many copies of this size must take turns, for none to be found in L2."""
        return math.ceil(_COLD_L2_MULTIPLE * self.gpu.l2_bytes / size_bytes)

    def reserve(self, sizes_bytes: Mapping[str, int]) -> None:
        """Make room for these buffers together, or raise a TuningError that says what they need."""
        held = {name: self._room_bytes(name) for name in sizes_bytes if name in self._buffers}
        growth = sum(max(0, size - held.get(name, 0)) for name, size in sizes_bytes.items())
        if not growth:
            return
        with cupy_errors("asking for the free memory"):
            free = self._cuda.runtime.memGetInfo()[0] - _HEADROOM_BYTES
        needed, available = sum(sizes_bytes.values()), free + sum(held.values())
        if needed > available:
            raise TuningError(
                f"it needs {needed:,} bytes of GPU memory, and {max(0, available):,} are free"
            )
        if growth > free:
            for name in held:
                del self._buffers[name]

    def _room_bytes(self, name: str) -> int:
        return int(self._buffers[name].size) - _SLACK_BYTES

    def buffer(self, name: str, size_bytes: int) -> int:
        """The address of at least so many bytes, valid until more are asked for under this name."""
        if name not in self._buffers or self._room_bytes(name) < size_bytes:
            self._buffers.pop(name, None)
            with cupy_errors(f"allocating {size_bytes:,} bytes for {name}"):
                room_bytes = (size_bytes // 2**20 + 1) * 2**20
                self._buffers[name] = self._cuda.Memory(room_bytes + _SLACK_BYTES)
        if name not in self._offsets:
            self._offsets[name] = self._random.randrange(0, _SLACK_BYTES, _ALIGNMENT_BYTES)
        return int(self._buffers[name].ptr) + self._offsets[name]

    def _filled(
        self, name: str, size_bytes: int, bits: tuple[int, int], item_bytes: int = 1
    ) -> int:
        words, repeat = math.ceil(size_bytes / 8), (2**64 - 1) // (256**item_bytes - 1)
        address = self.buffer(name, 8 * words)
        self._fills += 1
        fill = {
            "seed": self._fills,
            "random_mask": bits[0] * repeat,
            "fixed_bits": bits[1] * repeat,
        }
        self.launch("fill", 8 * self.gpu.sm_count, BUILD, words=address, count=words, **fill)
        return address

    def random_values(self, name: str, size_bytes: int, dtype: str) -> int:
        return self._filled(name, size_bytes, _VALUES[dtype], ITEM_BYTES[dtype])

    def random_terms(self, call: Call, groups: int = 1) -> dict[str, int]:
        """The address of each of the call's terms, by name."""
        found = {}
        for term in call.terms:
            count = call.m if TERMS[term.name].is_per_token else groups * call.n
            bits = _SCALES[call.dtype] if term.name.endswith("scale") else _VALUES[term.dtype]
            item_bytes = ITEM_BYTES[term.dtype]
            found[term.name] = self._filled(
                f"the {term.name}", count * item_bytes, bits, item_bytes
            )
        return found

    def zeros(self, name: str, size_bytes: int) -> int:
        return self._filled(name, size_bytes, (0, 0))

    def poisoned(self, name: str, size_bytes: int) -> int:
        address = self.buffer(name, size_bytes)
        self.poison(address, size_bytes)
        return address

    def poison(self, address: int, size_bytes: int) -> None:
        """All bits set: NaN in every float dtype."""
        with cupy_errors("poisoning an output"):
            self._cuda.runtime.memsetAsync(address, 0xFF, size_bytes, self.stream.ptr)

    def copy(self, to: int, source: int, size_bytes: int) -> None:
        """In the order of the stream, from the host or the GPU."""
        runtime = self._cuda.runtime
        with cupy_errors("copying to the GPU"):
            runtime.memcpyAsync(to, source, size_bytes, runtime.memcpyDefault, self.stream.ptr)

    def upload(self, name: str, values: Any) -> int:
        """`values` is a contiguous NumPy array."""
        address = self.buffer(name, values.nbytes)
        self.copy(address, values.ctypes.data, values.nbytes)
        return address

    def download(self, address: int, size_bytes: int) -> bytes:
        """Wait for the stream, then copy from the GPU."""
        import numpy

        host = numpy.empty(size_bytes, numpy.uint8)
        runtime = self._cuda.runtime
        with cupy_errors("running on the GPU"):
            self.stream.synchronize()
            runtime.memcpy(host.ctypes.data, address, size_bytes, runtime.memcpyDeviceToHost)
        return host.tobytes()

    def checksums(self, call: Call, at: Operands[int], of_reference: bool) -> bytes:
        """A checksum of each row of the output, or of the right one, which is never stored."""
        m, k, n = call.m, call.k, call.n
        tiles = math.ceil(m / _CHECKED_TILE) * math.ceil(n / _CHECKED_TILE)
        kernel, blocks = ("checksum_reference", tiles) if of_reference else ("checksum_output", m)
        sums, dtype = self.zeros("checksums", 8 * m), DTYPE_NUMBERS[call.out_dtype]
        arrays = {name: getattr(at, name) for name in ("x", "w", "out", "w_scale", "x_scale")}
        sizes = {"m": m, "k": k, "n": n, "stride": call.x_stride}
        self.launch(kernel, blocks, BUILD, **arrays | sizes, checksums=sums, dtype=dtype)
        return self.download(sums, 8 * m)


def output_bytes(problem: Problem) -> int:
    return problem.m * problem.n * ITEM_BYTES[problem.out_dtype]
