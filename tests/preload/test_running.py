"""The command, and the library in a process that it should leave alone."""

import gzip
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from lttune.cli import main
from lttune.preload.library import library_path
from tests.preload.counting import counts_in

ROOT = Path(__file__).parents[2]
CALLS = """
import ctypes, sys
from tests.preload.program import PLAIN, prepared
caller = ctypes.CDLL(sys.argv[1])
for k in 512, 512, 256:
    assert prepared(caller, PLAIN | {"k": k})() == 0
"""
NO_ROW = "the cache has no gemm row for this K and N"
WAITS = """
import signal
taken = {signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, taken)
print("ready", flush=True)
while (sent := signal.sigtimedwait(taken, 30)).si_signo != signal.SIGTERM:
    print(f"got {sent.si_signo} from {sent.si_pid}", flush=True)
"""


def run(*command, stdin=None, **variables):
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run(command, input=stdin, env=os.environ | variables, **options)


def start(*command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(command, cwd=ROOT, text=True, **options)


def test_streams_arguments_and_exit_status_are_the_commands(lttune_run):
    done = run(*lttune_run, "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--help", stdin="in")
    assert (done.returncode, done.stdout) == (7, "in")
    assert done.stderr.startswith("--help\nlttune: swapped 0 calls, as none reached")


def test_one_report_sums_all_processes(lttune_run, callers):
    twice = 'for i in 1 2; do "$@"; done'
    done = run(*lttune_run, "sh", "-c", twice, "sh", sys.executable, "-c", CALLS, callers.dry)
    assert done.stderr == f"lttune: swapped 4 of 6 calls\nlttune:   2 not swapped: {NO_ROW}\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_it_ends_by_the_commands_signal_and_still_reports(lttune_run, number):
    done = run(*lttune_run, "sh", "-c", f"kill -{number} $$")
    assert (done.returncode, counts_in(done.stderr)) == (-number, {})


def test_signals_are_passed_on(lttune_run):
    with start(*lttune_run, sys.executable, "-c", WAITS) as process:
        assert process.stdout.readline() == "ready\n"
        for number in signal.SIGUSR1, signal.SIGHUP, signal.SIGINT:
            process.send_signal(number)
            assert process.stdout.readline() == f"got {number} from {process.pid}\n"
        process.terminate()
        assert process.wait(30) == 0


def test_ctrl_c_arrives_once(lttune_run):
    keyboard, terminal = pty.openpty()
    with start(
        "setsid", "--ctty", *lttune_run, sys.executable, "-c", WAITS, stdin=terminal
    ) as shell:
        assert shell.stdout.readline() == "ready\n"
        os.write(keyboard, b"\x03")
        assert shell.stdout.readline() == f"got {signal.SIGINT} from 0\n"
        shell.terminate()
        assert (shell.stdout.read(), shell.wait(30)) == ("", 0)
    os.close(keyboard), os.close(terminal)


def test_the_command_does_not_outlive_a_kill(lttune_run, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start(*lttune_run, sys.executable, "-c", WAITS) as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
        assert select.select([process.stdout], [], [], 20)[0]
        assert process.stdout.read() == ""


def test_the_command_inherits_the_signal_settings_that_we_did(lttune_run):
    command = "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"
    assert run("nohup", *lttune_run, *command).stdout == run("nohup", *command).stdout


def test_a_closed_stderr_does_not_change_the_status(lttune_run):
    with start(*lttune_run, "sh", "-c", "read line; exit 5", stdin=subprocess.PIPE) as process:
        process.stderr.close()
        process.stdin.close()
        assert process.wait(30) == 5


def test_an_existing_preload_stays_first(lttune_run):
    done = run(*lttune_run, "printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6")
    assert done.stdout == f"libm.so.6:{library_path()}\n"


def test_a_program_that_probes_for_cublas_does_not_find_us(lttune_run):
    probe = "import ctypes; print([hasattr(ctypes.CDLL(None), n) for n in %r])"
    names = "cublasLtMatmul", "cublasGemmEx", "lttune_report"
    assert (
        run(*lttune_run, sys.executable, "-c", probe % (names,)).stdout == "[False, False, True]\n"
    )


def test_it_brings_no_other_library_into_a_program(lttune_run):
    maps = run(*lttune_run, "cat", "/proc/self/maps").stdout
    assert library_path().name in maps
    assert not any(name in maps for name in ("libstdc++", "libgcc", "libcu"))


@pytest.mark.parametrize("name", ["cache.csv", "gone.csv"])
def test_preloaded_by_hand_a_process_reports_for_itself(lttune_run, callers, cache, name):
    library = CliRunner().invoke(main, ["run", "--print-library"]).stdout.strip()
    variables = {"LD_PRELOAD": library, "LTTUNE_RUN_CACHE": str(cache.with_name(name))}
    done = run(sys.executable, "-c", CALLS, callers.dry, **variables)
    gone = {f"cannot read {cache.with_name(name)}: No such file or directory": 3}
    assert done.returncode == 0
    assert counts_in(done.stderr) == ({"swapped": 2, NO_ROW: 1} if name == cache.name else gone)
    assert run("true", **variables).stderr == ""


def refusal(*arguments, **variables):
    result = CliRunner().invoke(main, ["run", *map(str, arguments)], env=variables)
    assert result.exit_code == 1, result.output
    return result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"notes\n", "is not a cache"), (gzip.compress(b"M"), "gunzip")],
    ids=["missing", "notes", "gzip"],
)
def test_a_bad_cache_stops_the_command_from_starting(lttune_run, tmp_path, content, message):
    if content:
        (tmp_path / "cache.csv").write_bytes(content)
    assert message in refusal("--cache", tmp_path / "cache.csv", "touch", tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


def test_a_missing_command_is_named(lttune_run):
    done = run(*lttune_run, "no-such-program")
    assert (done.returncode, done.stderr[:34]) == (1, "Error: cannot run no-such-program:")


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-c++", "was not found"), ("false", "could not build")]
)
def test_a_missing_or_failing_compiler_gets_advice(tmp_path, compiler, message):
    said = refusal("--print-library", CXX=compiler, LTTUNE_KERNEL_DIR=str(tmp_path))
    assert f"{compiler} {message}; install g++" in said.replace(" the library of `lttune run`", "")


def test_a_kept_library_needs_no_compiler_but_a_path_that_can_be_preloaded(
    lttune_run, cache, tmp_path
):
    (folder := tmp_path / "my kernels").symlink_to(library_path().parent)
    said = refusal("--cache", cache, "true", CXX="no-such-c++", LTTUNE_KERNEL_DIR=str(folder))
    assert "LD_PRELOAD cannot hold a path with a space" in said
