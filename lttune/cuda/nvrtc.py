"""Compiling cuda_src/ with NVRTC, once. Needs no GPU."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from lttune.core.resources import data_folder
from lttune.cuda.libraries import bindings, cuda_headers, load_library
from lttune.errors import CudaError, file_errors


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


def kernel_folder() -> Path:
    return Path(os.environ.get("LTTUNE_KERNEL_DIR") or user_cache_path("lttune") / "kernels")


def cubin(build: Build, arch: int) -> bytes:
    """The compiled kernel, kept on disk. Threads and processes that ask at once compile it once."""
    identity = " ".join([build.text or _sources_digest(), version(), *_options(build, arch)])
    name = f"{build.name}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    path = kernel_folder() / f"{name}.cubin"
    with file_errors("keep kernels (set LTTUNE_KERNEL_DIR to move them) in", path.parent):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    path.with_suffix(".tmp").write_bytes(compile_build(build, arch)[0])
                    path.with_suffix(".tmp").replace(path)
        return path.read_bytes()


_compiled: set[tuple[Build, int]] = set()


def compile_all(builds: Iterable[Build], arch: int) -> None:
    """Fill the disk cache in parallel; NVRTC runs without the interpreter's lock."""
    if missing := [build for build in dict.fromkeys(builds) if (build, arch) not in _compiled]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(cubin, missing, [arch] * len(missing)))
        _compiled.update((build, arch) for build in missing)
