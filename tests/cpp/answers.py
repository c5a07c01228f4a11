"""The C++ loader's answers, and Python's in the same form: one tuple of texts for each."""

from dataclasses import astuple

import lttune
from lttune.core.plan import LtPlan
from tests.cpp.programs import run


def plan_fields(plan):
    return tuple(map(str, astuple(plan)))


def entry_fields(e):
    if e is None:
        return ()
    p, is_lt = e.problem, isinstance(e.plan, LtPlan)
    key = p.m, p.k, p.n, p.op, p.dtype, p.out_dtype, p.variant, e.origin.gpu, e.origin.cublaslt
    plan = ("", *plan_fields(e.plan)) if is_lt else (e.plan.kernel,)
    times = (f"{ms:.17g}" for ms in (e.time_ms, e.default_time_ms or 0))
    return tuple(map(str, (*key, e.role, e.workspace_bytes, *times, *plan)))


def python_entries(path):
    return sorted(map(entry_fields, lttune.load(path)))


class Loader:
    """Runs ask.cpp."""

    def __init__(self, program):
        self._program = program

    def answers(self, path, questions, warning=""):
        lines = "".join("\t".join(map(str, question)) + "\n" for question in questions)
        result = run(self._program, path, stdin=lines)
        assert (result.returncode, result.stderr.strip()) == (0, warning)
        return [tuple(line.split("\t")[:-1]) for line in result.stdout.splitlines()]

    def entries(self, path, warning=""):
        return sorted(self.answers(path, [["entries"]], warning))

    def refusal(self, path):
        result = run(self._program, path)
        assert result.returncode == 1, result.stderr
        return result.stderr.strip()
