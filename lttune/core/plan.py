"""How a problem is run: a cuBLASLt algorithm, or one of our kernels with its parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

from lttune.core.cublaslt_names import CLUSTER_SHAPES, INNER_SHAPES, STAGES, TILES


@dataclass(frozen=True, slots=True)
class LtPlan:
    """A cuBLASLt algorithm: its id and the eight attributes that configure it."""

    algo_id: int
    swizzle: int = 0
    custom_option: int = 0
    tile: int = 0
    split_k: int = 1
    reduction: int = 0
    stages: int = 0
    cluster_shape: int = 0
    inner_shape: int = 0

    @property
    def family(self) -> str:
        return f"algorithm {self.algo_id}"

    @property
    def settings(self) -> dict[str, int]:
        return dict(zip(_LT_SETTINGS, _lt_values(self), strict=False))

    def changed(self, settings: Mapping[str, int]) -> "LtPlan":
        return LtPlan(self.algo_id, *map(settings.get, _LT_SETTINGS, _lt_values(self)))

    def __str__(self) -> str:
        words = [TILES.get(self.tile, f"tile {self.tile}")] if self.tile else []
        if self.cluster_shape:
            cluster = CLUSTER_SHAPES.get(self.cluster_shape, f"id {self.cluster_shape}")
            words.append(f"cluster {cluster.removesuffix('x1')}")
        if self.split_k not in (0, 1):
            words.append(f"split-K {'auto' if self.split_k == -1 else self.split_k}")
        if self.stages and "AUTO" not in STAGES.get(self.stages, ""):
            words.append(f"stages {STAGES.get(self.stages, self.stages)}")
        if self.inner_shape:
            words.append(INNER_SHAPES.get(self.inner_shape, f"inner shape {self.inner_shape}"))
        if self.swizzle:
            words.append("swizzled")
        if self.custom_option:
            words.append(f"option {self.custom_option}")
        return f"cuBLASLt {self.algo_id}: {', '.join(words) or 'untiled'}"


_LT_SETTINGS = tuple(field.name for field in fields(LtPlan)[1:])
_lt_values = attrgetter(*_LT_SETTINGS)


@dataclass(frozen=True, slots=True)
class KernelPlan:
    """One of our kernels. `params` is sorted by name, so equal plans compare equal."""

    kernel: str
    params: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, kernel: str, **params: int) -> "KernelPlan":
        return cls(kernel, tuple(sorted(params.items())))

    @classmethod
    def parse(cls, kernel: str, params: str) -> "KernelPlan":
        """The inverse of `params_text`. Raises ValueError."""
        if not re.fullmatch(r"\w+", kernel):
            raise ValueError(f"kernel is {kernel!r}, not a kernel's name")
        if not re.fullmatch(r"(\w+=-?\d+( +|$))*", params):
            raise ValueError(f"params is {params!r}, not a list such as 'tile_m=64 tile_n=32'")
        pairs = (pair.split("=") for pair in params.split())
        return cls(kernel, tuple(sorted((name, int(value)) for name, value in pairs)))

    @property
    def params_text(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.params)

    @property
    def family(self) -> str:
        return self.kernel

    @property
    def settings(self) -> dict[str, int]:
        return dict(self.params)

    def changed(self, settings: Mapping[str, int]) -> "KernelPlan":
        return KernelPlan.of(self.kernel, **{**self.settings, **settings})

    def __str__(self) -> str:
        settings = self.settings
        words = []
        if {"tile_m", "tile_n"} <= settings.keys():
            words.append(f"{settings['tile_m']}x{settings['tile_n']}")
        cluster = settings.get("cluster_m", 1), settings.get("cluster_n", 1)
        if cluster != (1, 1):
            words.append(f"cluster {cluster[0]}x{cluster[1]}")
        if settings.get("split_k", 1) > 1:
            words.append(f"split-K {settings['split_k']}")
        words += [flag for flag in ("swapped", "pingpong") if settings.get(flag)]
        return f"lttune {self.kernel}: {', '.join(words) or self.params_text}"


Plan = LtPlan | KernelPlan


class RawAlgorithm(NamedTuple):
    """A cublasLtMatmulAlgo_t as it lies in memory. Only the library can make one, on a GPU."""

    cudart: int  # The CUDA runtime that the library was built with, which Paddle checks.
    words: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Fit:
    """What a plan takes on a call that it can run."""

    workspace_bytes: int = 0
    waves: float = 0.0  # Blocks over the most that the GPU holds at once; 0 if unknown.
    raw: RawAlgorithm | None = None  # Given only by a backend that has the library at hand.
