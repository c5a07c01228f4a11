"""Standing between a program and whoever started us, so that neither notices.

We cannot simply become the program: someone must be left to report when it has been killed.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

from lttune.errors import file_errors

# Job control must stop us too, or a shell would not get its terminal back.
_TAKEN = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# A terminal raises these in the whole process group, with this si_code.
_FROM_TERMINAL, _SI_KERNEL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}, 0x80
_PR_SET_PDEATHSIG = 1


@contextmanager
def _holding_signals() -> Iterator[Callable[[], object]]:
    """In this block signals wait to be asked for. Yields a function that undoes this."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TAKEN)
    # If it is ignored, the end of a child goes unannounced.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def release() -> None:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        yield release
    finally:
        while signal.sigtimedwait(_TAKEN, 0):
            pass  # It was meant for the program, which has ended.
        release()


def _has_received(process: subprocess.Popen[bytes], sent: signal.struct_siginfo) -> bool:
    """A second Ctrl-C makes many servers quit at once, so the first must not come twice."""
    is_typed = sent.si_signo in _FROM_TERMINAL and sent.si_code == _SI_KERNEL
    return sent.si_pid == process.pid or (is_typed and os.getpgid(process.pid) == os.getpgrp())


@contextmanager
def finished(arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[int]:
    """Run a program on our streams, passing every signal on, and yield its return code.

    No signal interrupts the block.
    """
    prctl = ctypes.CDLL(None).prctl
    with _holding_signals() as release:

        def prepare_child() -> None:
            # SIGKILL cannot be passed on, so the kernel does that for us.
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            release()

        with file_errors("run", arguments[0]):
            # Descriptors that we inherited, as from a shell's <(...), are meant for the program.
            process = subprocess.Popen(
                arguments, env=environment, close_fds=False, preexec_fn=prepare_child
            )
        while process.poll() is None:
            sent = signal.sigwaitinfo(_TAKEN)
            if sent.si_signo != signal.SIGCHLD and not _has_received(process, sent):
                process.send_signal(sent.si_signo)
        yield process.returncode


def end_likewise(return_code: int) -> NoReturn:
    """End with the program's exit status, or by the signal that ended it."""
    if return_code < 0:
        # Our core file would replace the program's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -return_code != signal.SIGKILL:
            signal.signal(-return_code, signal.SIG_DFL)
        os.kill(os.getpid(), -return_code)
    # A container's first process cannot be ended by its own signal, and reports it as shells do.
    sys.exit(return_code if return_code >= 0 else 128 - return_code)
