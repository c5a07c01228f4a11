"""Compiling cuda_src/ with NVRTC. Needs no GPU."""

import hashlib
import os
from functools import cache
from typing import Any, NamedTuple

from lttune.core.resources import data_folder
from lttune.cuda.libraries import INSTALL_ADVICE, bindings, cuda_headers, load_library
from lttune.errors import CudaError, SetupError

# Earlier ones hang on the wide Hopper tiles.
OLDEST_VERSION = 12, 6


class Build(NamedTuple):
    """A file of cuda_src/, without its suffix, and the macros that configure it."""

    source: str
    macros: tuple[tuple[str, int | str], ...] = ()
    text: str | None = None  # A user's source, which then stands in for the file.

    @classmethod
    def of(cls, source: str, **macros: int | str) -> "Build":
        return cls(source, tuple([(name.upper(), macros[name]) for name in sorted(macros)]))

    @property
    def name(self) -> str:
        return self.source.rpartition("/")[2]

    def __str__(self) -> str:
        return " ".join([f"{self.source}.cu", *(f"{name}={value}" for name, value in self.macros)])


def _call(function: str, *arguments: object, about: object) -> Any:
    load_library("nvrtc")
    status, *results = getattr(bindings("nvrtc"), function)(*arguments)
    if status:
        reason = bindings("nvrtc").nvrtcGetErrorString(status)[1].decode()
        raise CudaError(f"{function} failed for {about}: {reason}")
    return results[0] if len(results) == 1 else results


@cache
def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion", about="NVRTC")))


def check_version() -> None:
    if tuple(map(int, version().split("."))) < OLDEST_VERSION:
        needed = ".".join(map(str, OLDEST_VERSION))
        raise SetupError(
            f"NVRTC is {version()}, and lttune needs {needed} or later. PyTorch brings its own, "
            f"which is new enough from 2.7 on. Otherwise, {INSTALL_ADVICE}"
        )


def check_arch(arch: int) -> None:
    if arch not in (known := _call("nvrtcGetSupportedArchs", about="NVRTC")):
        raise SetupError(
            f"NVRTC {version()} cannot compile for sm_{arch}; it knows sm_{min(known)} to "
            f"sm_{max(known)}. Install a release of CUDA's libraries that supports this GPU"
        )


def _output(kind: str, program: Any, build: Build) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program, about=build))
    _call(f"nvrtcGet{kind}", program, buffer, about=build)
    return bytes(buffer)


def _options(build: Build, arch: int) -> list[str]:
    # wgmma is in sm_90a alone.
    target = f"--gpu-architecture=sm_{arch}{'a' if arch == 90 else ''}"
    return [target, "--std=c++17", *(f"-D{name}={value}" for name, value in build.macros)]


def compile_build(build: Build, arch: int, *more_options: str) -> tuple[bytes, str]:
    """Return the cubin and the compiler's remarks."""
    check_version()
    check_arch(arch)
    folder, name = data_folder("cuda_src"), f"{build.source}.cu"
    source = (folder / name).read_bytes() if build.text is None else build.text.encode()
    headers = folder if build.text is None else cuda_headers()
    options = [os.fsencode(o) for o in (*_options(build, arch), f"-I{headers}", *more_options)]
    program = _call("nvrtcCreateProgram", source, name.encode(), 0, [], [], about=build)

    def log() -> str:
        return _output("ProgramLog", program, build).decode(errors="replace").strip("\0\n ")

    try:
        _call("nvrtcCompileProgram", program, len(options), options, about=f"{build} on sm_{arch}")
        return _output("CUBIN", program, build), log()
    except CudaError as error:
        raise CudaError(f"{error}\n{log()}") from None
    finally:
        _call("nvrtcDestroyProgram", program, about=build)


@cache
def _sources_digest() -> str:
    sources = sorted(data_folder("cuda_src").rglob("*.cu*"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()


@cache
def file_name(build: Build, arch: int) -> str:
    """It changes with anything that could change the cubin."""
    identity = " ".join([build.text or _sources_digest(), version(), *_options(build, arch)])
    return f"{build.name}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.cubin"
