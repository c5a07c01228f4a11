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


def second_choices(entries: Iterable[Entry]) -> set[Group]:
    """The groups whose rows are for other readers, on a machine that has better ones."""
    groups = set(map(Group.of, entries))
    with_best = {group.machine for group in groups if group.role is Role.BEST}
    return {g for g in groups if g.role is not Role.BEST and g.machine in with_best}


def grouped(entries: Iterable[Entry]) -> dict[Group, list[Entry]]:
    """The groups in order, each with its rows by layer and then M."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (Group.of(entry), entry.k, entry.n, entry.m)):
        groups[Group.of(entry)].append(entry)
    return dict(groups)
