"""The folder of compiled files, which processes share."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from lttune.errors import file_errors

# A file ends with the digest of what comes before. A full disk or a crash can leave one cut
# short, and the driver may crash on that. ELF loaders ignore the extra bytes.
_DIGEST_BYTES = hashlib.sha256().digest_size


def kernel_folder() -> Path:
    return Path(os.environ.get("LTTUNE_KERNEL_DIR") or Path(user_cache_dir("lttune"), "kernels"))


def _whole_content(path: Path) -> bytes | None:
    stored = path.read_bytes() if path.exists() else b""
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def kept(name: str, make: Callable[[], bytes]) -> bytes:
    """The content of the kernel folder's file of this name, made if it is absent or damaged.

    Threads and processes that ask at once make it once.
    """
    path = kernel_folder() / name
    with file_errors("keep kernels (set LTTUNE_KERNEL_DIR to move them) in", path.parent):
        if content := _whole_content(path):
            return content
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not (content := _whole_content(path)):
                content = make()
                path.with_suffix(".tmp").write_bytes(content + hashlib.sha256(content).digest())
                path.with_suffix(".tmp").replace(path)
        return content
