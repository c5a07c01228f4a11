"""`capture` as a real process around real children.

Without a GPU cuBLASLt refuses a matmul before logging it, so most children write its records.
"""

import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from lttune.cuda.libraries import load_library
from lttune.workloads import capture, cublaslt_log
from tests.workloads.test_cublaslt_log import trace

HEADER = "M,K,N,dtype,count\n"
ONE_CALL = f"{HEADER}8,64,32,int8,1\n"
CAPTURE = [sys.executable, "-m", "lttune", "capture", "-o", "shapes.csv", "--"]
PRELUDE = """
import os, signal, subprocess, sys
def log(text):
    assert os.environ["CUBLASLT_LOG_LEVEL"] == "2"
    with open(os.environ["CUBLASLT_LOG_FILE"] % os.getpid(), "w") as file:
        file.write(text)
"""
# The alarm ends a server that a failing test leaves behind.
SERVE = "signal.alarm(60); print('ready', flush=True); signal.pause()"
# Runs its arguments as a login would: with stdin as their terminal, and no signal ignored.
LOGIN = """
import fcntl, os, signal, sys, termios
for stop in signal.SIGINT, signal.SIGHUP:
    signal.signal(stop, signal.SIG_DFL)
if os.isatty(0):
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def program(code="", records=None):
    return [sys.executable, "-c", f"{PRELUDE}log({records or trace()!r})\n{code}"]


def shapes():
    return Path("shapes.csv").read_text()


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The TMPDIR of a test, which must leave no logs. cuBLASLt gives % a meaning."""
    folder = tmp_path / "100%i tmp"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    for name in ("LEVEL", "MASK", "FILE"):
        monkeypatch.delenv(f"CUBLASLT_LOG_{name}", raising=False)
    yield folder
    assert not list(folder.glob("lttune-logs-*"))


@pytest.fixture
def captured(run):
    def invoke(command, status=0, output="shapes.csv"):
        return run(f"capture -o {output} -- {shlex.join(command)}", status).stderr

    return invoke


def test_float_calls_keep_their_output_and_variant(run, captured):
    half = trace(types=("16F", "16F"), settings=" epilogue=EPILOGUE_BIAS")
    for _ in range(2):
        captured(program(records=trace() + half * 2))
    rows = "8,64,32,float16,2,float16,bias\n8,64,32,int8,1,,\n"
    assert shapes() == f"{HEADER.strip()},outDtype,variant\n{rows}"
    assert "8,64,32,float16,float16,bias" in run("shapes --shapes shapes.csv").stdout


def test_all_processes_add_up_to_a_shapes_file(run, captured):
    child = program(records=trace(m=5) * 2 + trace(m=2) + trace(types=("64F", "64F")))
    message = captured(program(f"subprocess.run({child})", trace() + trace(m=5) + trace()[:200]))
    assert shapes() == f"{HEADER}5,64,32,int8,3\n2,64,32,int8,1\n8,64,32,int8,1\n"
    for words in ("left out 2 of 7", "1 with dtype float64", "1 with a damaged", "3; calls: 5"):
        assert words in message
    listed = run("shapes --shapes shapes.csv").stdout.split()
    assert listed[1:] == ["5,64,32,int8", "2,64,32,int8", "8,64,32,int8"]


def test_streams_descriptors_and_options_are_the_commands():
    code = "print(input(), sys.argv[1:3], open(sys.argv[3]).read()); sys.stderr.write('its own')"
    Path("side").write_text("side")
    with Path("side").open() as side:
        result = subprocess.run(
            [*CAPTURE[:-1], *program(code), "-o", "--help", f"/dev/fd/{side.fileno()}"],
            input="typed\n",
            pass_fds=[side.fileno()],
            capture_output=True,
            text=True,
        )
    assert (result.returncode, result.stdout) == (0, "typed ['-o', '--help'] side\n")
    assert result.stderr.startswith("its own")
    assert shapes() == ONE_CALL


@pytest.mark.parametrize(
    ("code", "words"),
    [("sys.exit(3)", "failed with exit status 3"), ("os.kill(os.getpid(), 9)", "by signal 9")],
)
def test_a_failed_command_still_gives_its_shapes(captured, code, words):
    assert words in captured(program(code), 1)
    assert shapes() == ONE_CALL


def start(code, *launcher, stdin=subprocess.DEVNULL):
    """A capture in a session of its own, once its command is ready."""
    command = [sys.executable, "-c", LOGIN, *launcher, *CAPTURE, *program(code)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stdin=stdin, start_new_session=True)
    assert process.stdout.readline() == b"ready\n"
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_server_is_stopped_by_a_signal(send, stop):
    with start(SERVE) as process:
        send(process.pid, stop)
    assert (process.returncode, shapes()) == (0, ONE_CALL)


@pytest.mark.parametrize(("its_status", "ours"), [(0, 0), (143, 0), (3, 1)])
def test_a_servers_shutdown_is_waited_for(its_status, ours):
    shutdown = f"lambda *_: (log({trace() * 2!r}), sys.exit({its_status}))"
    with start(f"signal.signal(signal.SIGTERM, {shutdown}); {SERVE}") as process:
        process.terminate()
    assert (process.returncode, shapes()) == (ours, f"{HEADER}8,64,32,int8,2\n")


@pytest.mark.parametrize("setup", ["", "os.setpgid(0, 0)"], ids=["our group", "its own group"])
def test_ctrl_c_reaches_the_command_once(setup):
    # SIGTERM takes the same way as a repeated SIGINT would, and arrives after it.
    code = f"""{setup}
stops = signal.SIGINT, signal.SIGTERM
signal.pthread_sigmask(signal.SIG_BLOCK, stops)
signal.alarm(60)
print("ready", flush=True)
while (stop := signal.sigwaitinfo(stops)).si_signo == signal.SIGINT:
    print("from lttune" if stop.si_pid else "from the terminal", flush=True)
"""
    keyboard, terminal = pty.openpty()
    with start(code, stdin=terminal) as process:
        os.write(keyboard, b"\x03")
        first = process.stdout.readline()
        process.terminate()
        rest = process.stdout.read()
    os.close(keyboard)
    os.close(terminal)
    assert (first, rest) == (b"from lttune\n" if setup else b"from the terminal\n", b"")
    assert (process.returncode, shapes()) == (0, ONE_CALL)


def test_an_ignored_signal_stays_ignored():
    with start("print('ready'); print(signal.getsignal(signal.SIGHUP).name)", "nohup") as process:
        assert process.stdout.read() == b"SIG_IGN\n"


def test_a_signal_while_the_logs_are_read_loses_nothing(captured, monkeypatch):
    def interrupted(path):
        signal.raise_signal(signal.SIGINT)
        return cublaslt_log.traced_calls(path)

    before = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(capture, "traced_calls", interrupted)
    captured(program())
    assert (shapes(), signal.getsignal(signal.SIGINT)) == (ONE_CALL, before)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["./gone"], "cannot run ./gone: No such file"),
        (["./cache.csv"], "cannot run ./cache.csv: Permission denied"),
        (["true"], "the command made no cuBLASLt call"),
        (["false"], "false failed with exit status 1, and the command made no cuBLASLt call"),
        (program(records=trace(types=("64F", "64F")) * 2), "as it ran: 2 with dtype float64"),
    ],
)
def test_without_shapes_an_earlier_capture_stays(captured, command, words):
    Path("shapes.csv").write_text(ONE_CALL)
    assert words in captured(command, 1)
    assert shapes() == ONE_CALL


@pytest.mark.parametrize(
    ("output", "status", "words"),
    [
        ("no/shapes.csv", 1, "the folder no does not exist"),
        ("shapes.csv.gz", 1, "leave out the .gz"),
        (".", 2, "is a directory"),
        ("cache.csv", 1, "is not an earlier capture"),
        ("mine.csv", 1, "is not an earlier capture"),
    ],
)
def test_a_bad_output_is_refused_before_the_run(captured, output, status, words):
    Path("mine.csv").write_text("M,K,N,dtype,count,note\n")
    before = {path: path.read_bytes() for path in Path().glob("*.csv")}
    assert words in captured(["touch", "ran.csv"], status, output)
    assert {path: path.read_bytes() for path in Path().glob("*.csv")} == before


@pytest.mark.parametrize("earlier", ["", f"\ufeff{HEADER}1,2,3,int8,4\n".replace("\n", "\r\n")])
def test_an_earlier_capture_is_replaced(captured, earlier):
    Path("shapes.csv").write_bytes(earlier.encode())
    captured(program())
    assert shapes() == ONE_CALL


def test_an_output_that_the_command_took_costs_neither_file(captured, temporary):
    message = captured(program("open('shapes.csv', 'w').write('its results')"), 1)
    (spare,) = temporary.iterdir()
    assert f"The shapes are in {spare}" in message
    assert (shapes(), spare.read_text()) == ("its results", ONE_CALL)


def test_a_full_disk_is_reported(captured, monkeypatch):
    full = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert "is full, so calls may be missing" in captured(program())


def test_memory_does_not_grow_with_the_logs(captured, monkeypatch):
    monkeypatch.setattr(cublaslt_log, "BLOCK_CHARS", 2**14)
    tracemalloc.start()
    try:
        captured(program(f"log({trace()!r} * 10000)"))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert shapes() == f"{HEADER}8,64,32,int8,10000\n"


def test_the_real_library_logs_there_whatever_the_user_had_set(captured, monkeypatch):
    """It logs its failure to find a GPU. Each process is killed right after that."""
    code = f"""
import ctypes, glob, os
library = ctypes.CDLL({load_library("cublasLt").path!r})
def worker():
    if not os.fork():
        library.cublasLtCreate(ctypes.byref(ctypes.c_void_p()))
        os.kill(os.getpid(), 9)
    os.wait()
worker(), worker()
logs = glob.glob(os.path.dirname(os.environ["CUBLASLT_LOG_FILE"]).replace("%%", "%") + "/*")
open("seen", "w").write(str(["[Error][cublasLtCreate]" in open(log).read() for log in logs]))
"""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, value in {"LEVEL": "0", "MASK": "4", "FILE": "mine.log"}.items():
        monkeypatch.setenv(f"CUBLASLT_LOG_{name}", value)
    message = captured([sys.executable, "-c", code], 1)
    assert "overrides CUBLASLT_LOG_LEVEL, CUBLASLT_LOG_MASK, CUBLASLT_LOG_FILE" in message
    assert "used cuBLASLt, but ran no matmul" in message
    assert Path("seen").read_text() == "[True, True]"
    assert not Path("mine.log").exists()
