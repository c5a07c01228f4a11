"""What `show` and `tune` print on a terminal, and into a pipe."""

import os
import shlex
import shutil
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path

import click
import pytest

from lttune.cache.entry import Origin
from lttune.cli import main
from tests.cache.samples import entry, write_cache
from tests.tuning.recordings import H100


@pytest.fixture
def on_terminal(run, monkeypatch):
    """Run a command with a terminal of 24 lines as its stdout, and return the lines."""

    def invoke(command):
        def watch():
            with suppress(OSError):  # As the other end closes.
                while chunk := os.read(screen, 4096):
                    shown.extend(chunk)

        screen, device = os.openpty()
        termios.tcsetwinsize(device, (24, 80))
        shown, watcher = bytearray(), threading.Thread(target=watch)
        watcher.start()
        with os.fdopen(device, "w") as terminal, monkeypatch.context() as patch:
            patch.delenv("LINES", raising=False)
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "__stdout__", terminal)
            main(shlex.split(command), standalone_mode=False)
        watcher.join()
        os.close(screen)
        return click.unstyle(shown.decode()).splitlines()

    return invoke


def test_show_is_one_screen_with_every_layer_and_the_next_command(on_terminal):
    lines = on_terminal("show h200-llama-3.1-8b")
    assert len(lines) < 24
    assert sum(line.endswith("%") for line in lines) == 4 + 6
    assert "LTTUNE_CACHE=h200-llama-3.1-8b python" in lines[-2]
    assert lines[-1].endswith("lttune show h200-llama-3.1-8b --rows")


def test_a_filter_does_not_hide_the_time_of_cublaslt(on_terminal):
    whole, part = (on_terminal(f"show cache.csv {flags}") for flags in ("", "--op gemm_dequant"))
    assert set(part) < set(whole)


@pytest.mark.parametrize(
    "command", ["show cache.csv", f"tune --replay {H100}"], ids=["show", "tune"]
)
def test_rows_are_what_a_pipe_gets(run, on_terminal, command):
    piped = run(command).stdout.splitlines()
    assert any("tuned us" in line for line in piped)
    assert on_terminal(f"{command} --rows") == piped


def test_tune_ends_with_the_summary_of_its_own_workload(on_terminal):
    lines = on_terminal(f"tune --replay {H100} --m 64 --k 1024 --n 2048 -o fleet.csv")
    assert "over cuBLASLt" in lines[0]
    assert [line.split()[:2] for line in lines if line.endswith("-")] == [["1024", "2048"]] * 2
    assert not any("LTTUNE_CACHE" in line for line in lines)


@pytest.mark.parametrize("name", ["my cache; ls.csv", "-c.csv"])
def test_the_commands_can_be_pasted(run, on_terminal, name):
    shutil.copy("paddle.csv", name)
    *_, tune, show = (line.partition("lttune ")[2] for line in on_terminal(f"show -- '{name}'"))
    assert "2 shapes" in run(show).stdout
    assert "64,512,1024" in run(tune.replace("tune", "shapes")).stdout


def test_a_files_text_cannot_drive_the_terminal(on_terminal):
    write_cache(Path("odd.csv"), [entry(origin=Origin(gpu="\x1b[2JGPU"))])
    assert on_terminal("show odd.csv")[2].startswith(r"On \x1b[2JGPU")
