"""What a forked child must forget of its parent."""

import os
from collections.abc import Callable


def after_fork(forget: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=forget)
