"""One row of a cache."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from lttune.core.plan import Plan, RawAlgorithm
from lttune.core.problem import Problem

DEFAULT_WORKSPACE_BYTES = 32 * 2**20


class Role(StrEnum):
    BEST = "best"
    PADDLE = "paddle"  # The best plan that Paddle's twelve columns can express.
    CUBLASLT = "cublaslt"  # cuBLASLt's best, where the best of all may be one of our kernels.

    @property
    def reader(self) -> str:
        """Whom a row is for, unless that is lttune itself."""
        return {"paddle": "Paddle's file", "cublaslt": "other programs"}.get(self, "")


class Source(StrEnum):
    MEASURED = "measured"
    REPLAYED = "replayed"
    IMPORTED = "imported"


@dataclass(frozen=True, slots=True)
class Settings:
    """The choices that can change a winner. A rerun skips a row only if they are the same."""

    workspace_limit_bytes: int = DEFAULT_WORKSPACE_BYTES
    warm: bool = False
    exhaustive: bool = False


@dataclass(frozen=True, slots=True)
class Origin:
    """Where and how rows were found. Paddle's files say none of it."""

    source: Source = Source.IMPORTED
    gpu: str = ""
    cublaslt: str = ""
    settings: Settings | None = None

    @property
    def machine(self) -> str:
        if not self.gpu:
            return "an unnamed GPU"
        return f"{self.gpu} with cuBLASLt {self.cublaslt}" if self.cublaslt else self.gpu


Key = tuple[Problem, Role, str, str]


class Entry(NamedTuple):
    """A problem's winning plan and its time for one launch. Read its fields by name.

    It and Problem are tuples only because frozen dataclasses would double the time of a load.
    """

    problem: Problem
    plan: Plan
    time_ms: float
    workspace_bytes: int
    role: Role
    origin: Origin
    tuned_at: str = ""  # ISO 8601 in UTC at a fixed width, so that it sorts as text.
    default_time_ms: float | None = None
    noise: float | None = None  # The samples' robust standard deviation over their median.
    checked_for: str = ""  # The other shapes on which the plan is known to be valid.
    extra: tuple[tuple[str, str], ...] = ()  # Cells of columns that we do not know.
    raw: RawAlgorithm | None = None  # The plan, where Paddle may run it.

    @property
    def m(self) -> int:
        return self.problem.m

    @property
    def k(self) -> int:
        return self.problem.k

    @property
    def n(self) -> int:
        return self.problem.n

    @property
    def key(self) -> Key:
        return self.problem, self.role, self.origin.gpu, self.origin.cublaslt

    @property
    def speedup(self) -> float | None:
        """The default plan's time over this plan's, from races that both ran."""
        if not self.default_time_ms or not self.time_ms:
            return None
        return self.default_time_ms / self.time_ms
