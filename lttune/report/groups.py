"""Which rows belong under one heading, and in what order."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from lttune.cache.entry import Entry, Role


def operation_name(entry: Entry) -> str:
    problem = entry.problem
    details = ", ".join(filter(None, (problem.out_dtype, problem.variant.replace("_", " "))))
    return f"{problem.op} ({problem.dtype} to {details})"


class Group(NamedTuple):
    machine: str
    role: Role
    operation: str

    @classmethod
    def of(cls, entry: Entry) -> "Group":
        return cls(entry.origin.machine, entry.role, operation_name(entry))

    @property
    def title(self) -> str:
        return f"{self.operation} for {self.role.reader}" if self.role.reader else self.operation

    def __str__(self) -> str:
        return f"{self.title} on {self.machine}"


def grouped(entries: Iterable[Entry]) -> dict[Group, list[Entry]]:
    """The groups in order, each with its rows by layer and then M."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (Group.of(entry), entry.k, entry.n, entry.m)):
        groups[Group.of(entry)].append(entry)
    return dict(groups)
