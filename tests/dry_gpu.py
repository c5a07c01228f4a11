"""GPUs on paper. All of lttune runs on them up to the calls into the driver; NVRTC, if asked.

PyTorch's CPU tensors stand for arrays on GPU 0, and a launch is noted down instead of run.
"""

import ctypes
import dataclasses
import struct
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

from lttune.cuda import arrays, compiling, driver, functions, structs
from lttune.cuda.driver import Gpu
from lttune.cuda.libraries import bindings
from lttune.runtime import caches, glue

KIB, MIB, LENT_AT = 2**10, 2**20, 2**40
T4 = Gpu(0, "T4", 75, 40, 4 * MIB, 64 * KIB, 201)
RTX_3090 = Gpu(0, "RTX 3090", 86, 82, 6 * MIB, 99 * KIB, 552)
B200 = Gpu(0, "B200", 100, 148, 126 * MIB, 227 * KIB, 3900)
A100 = Gpu(0, "A100", 80, 108, 40 * MIB, 163 * KIB, 1103)
L4 = Gpu(0, "L4", 89, 58, 48 * MIB, 99 * KIB, 147)
H100 = Gpu(0, "NVIDIA H100 80GB HBM3", 90, 132, 50 * MIB, 227 * KIB, 1693)
H200 = Gpu(0, "NVIDIA H200", 90, 132, 60 * MIB, 227 * KIB, 2431)
RTX_5090 = Gpu(0, "RTX 5090", 120, 170, 96 * MIB, 99 * KIB, 745)
GPUS = [T4, A100, RTX_3090, L4, H100, B200, RTX_5090]


class DryGpu:
    """`launches` have a build, a name, the launch's sizes, and `fields` by their paths."""

    def __init__(self, monkeypatch, gpu=H100, compiles=False):
        self.gpu, self.launches, self._loaded = dataclasses.replace(gpu), [], []
        self._compiles, self.stream, self.device, self.is_capturing = compiles, 0, 0, False
        self.lent = []  # The scratch memory that is not yet released.
        self.largest_cluster = 8  # A part of a GPU may have room for less.
        library = SimpleNamespace(cuLaunchKernelEx=self._launch)
        for owner, name, value in [
            (driver, "get_gpu", lambda _: self.gpu),
            (driver, "current_gpu", lambda: self.gpu),
            (driver, "primary_context", lambda _: 1),
            (driver, "current_context", lambda: 1),
            (driver, "is_capturing", lambda _: self.is_capturing),
            (Gpu, "active", lambda _: nullcontext()),
            (Gpu, "preparing", lambda _: nullcontext()),
            (functions, "load", self._load),
            (functions, "load_driver", lambda: library),
            (functions, "resident_clusters", self._resident_clusters),
            (functions, "tensor_map", lambda at, boxed: struct.pack("5q88x", at, *boxed)),
        ]:
            monkeypatch.setattr(owner, name, value)
        if not compiles:
            monkeypatch.setattr(compiling, "compile_all", lambda *_: None)
            monkeypatch.setattr(compiling, "is_ready", lambda *_: True)
        # What was prepared for another test's GPU would launch there.
        caches.replace_rows({})
        glue._prepare.cache_clear()

    def use_cpu_tensors(self, monkeypatch, torch):
        kind = dataclasses.replace(
            arrays.kind_of(torch.Tensor),
            layout=lambda a: (a.shape, a.stride(), a.dtype, 0),
            stream=lambda _: self.stream,
            device=lambda: self.device,
            using_device=self._using_device,
            empty=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
            scratch=self._lend,
            release=self.lent.remove,
        )
        for module in arrays, glue:
            monkeypatch.setattr(module, "kind_of", lambda _: kind)
        self.kind = kind

    def _lend(self, _size, _stream):
        self.lent.append(LENT_AT)
        return self.lent[-1]

    @contextmanager
    def _using_device(self, index):
        before, self.device = self.device, index
        yield
        self.device = before

    def _resident_clusters(self, function):
        has_room = function.cluster <= self.largest_cluster
        return function.gpu.sm_count // function.cluster if has_room else 0

    def _load(self, gpu, build, name):
        if self._compiles:
            assert name.encode() in compiling.cubin(gpu, build)
        self._loaded.append((build, name))
        return len(self._loaded)

    def _launch(self, packed_config, handle, parameters, _extra):
        (build, name), config = self._loaded[handle.value - 1], _config_at(packed_config)
        _, layout = structs.argument_of(f"{build.source}.cu", name)
        argument = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))[0]
        packed = ctypes.string_at(argument, layout.size_bytes)
        fields = {
            f.path[1:].removeprefix("gemm."): struct.unpack_from(f.code, packed, f.offset)[0]
            for f in layout.fields
        }
        sizes = {"blocks": config.gridDimX, "threads": config.blockDimX}
        sizes["shared_bytes"] = config.sharedMemBytes
        sizes["stream"], sizes["attributes"] = int(config.hStream), config.numAttrs
        sizes["device"], sizes["cluster"] = self.device, _cluster_of(packed_config)
        assert sizes["blocks"] and not sizes["blocks"] % sizes["cluster"], "no such grid can run"
        assert sizes["cluster"] <= max(1, self.largest_cluster), "no such cluster can run"
        self.launches.append(SimpleNamespace(build=build, name=name, fields=fields, **sizes))
        return 0


def _cluster_of(packed):
    """Ours comes first, if there is one. The bindings list only attributes that they set."""
    api, (first, count) = bindings("driver"), struct.unpack_from("32xPPI", packed)[1:]
    wanted = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute = api.CUlaunchAttribute(_ptr=first)
    return attribute.value.clusterDim.x if count and attribute.id == wanted else 1


def _config_at(packed):
    """The bindings read it, so a wrong layout would show."""
    return bindings("driver").CUlaunchConfig(_ptr=ctypes.cast(packed, ctypes.c_void_p).value)
