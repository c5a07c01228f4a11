"""Building cuda_src/preload/ into a shared library, once. Needs a C++ compiler, and no CUDA."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lttune.core.resources import data_folder
from lttune.cuda.store import kept, kernel_folder
from lttune.errors import SetupError, file_errors

# The C++ runtime is linked in and hidden. Loaded as a library, this machine's would take the place
# of a newer one that the program brings, as conda's programs do, and they would fail to start.
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-s", "-static-libstdc++", "-static-libgcc"),
    *("-Wl,--version-script=exports.map", "preload.cpp", "-ldl", "-pthread"),
)
_ADVICE = "install g++ 9 or later with its static libstdc++, or name another compiler in CXX"


def _compiled() -> bytes:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not (found := shutil.which(compiler[0])):
        raise SetupError(
            f"`lttune run` builds a small library on first use, but the C++ compiler "
            f"{compiler[0]} was not found; {_ADVICE}"
        )
    with file_errors("run", found), tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so").absolute()
        command: list[str | Path] = [Path(found).absolute(), *compiler[1:], *_FLAGS, "-o", output]
        sources = data_folder("cuda_src") / "preload"
        done = subprocess.run(
            command, cwd=sources, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        if done.returncode:
            raise SetupError(
                f"{compiler[0]} could not build the library of `lttune run`; {_ADVICE}\n"
                + done.stderr.strip()
            )
        return output.read_bytes()


def _digest() -> str:
    """Machines that share a home folder may differ in their CPU and C library."""
    digest = hashlib.sha256(repr((_FLAGS, platform.machine(), platform.libc_ver())).encode())
    for folder in "lttune", "preload":
        for source in sorted((data_folder("cuda_src") / folder).glob("*.*")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def library_path() -> Path:
    """The library's file, which is built if need be, and kept beside the kernels."""
    if sys.platform != "linux":
        raise SetupError("`lttune run` needs Linux")
    name = f"liblttune-run-{_digest()}.so"
    kept(name, _compiled)
    return (kernel_folder() / name).absolute()
