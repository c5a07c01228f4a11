"""The options that name a workload. A command gets them as one Request."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from lttune.cli import values
from lttune.cli.paths import FILE
from lttune.core.variant import SCALES
from lttune.workloads.grids import parse_list
from lttune.workloads.models import preset_names
from lttune.workloads.request import Request

_Command = Callable[..., None]
_Option = Callable[[_Command], _Command]


def _sizes(name: str, help_text: str) -> _Option:
    def parse(text: str) -> list[int]:
        return parse_list(name, text)

    return click.option(
        f"--{name.lower()}", f"{name.lower()}s", type=parse, metavar="LIST", help=help_text
    )


_SIZES = (
    _sizes("M", "Tokens: 1,2,8 or START:STOP:STEP or a mix.  [default: 37 values, 1 to 32768]"),
    _sizes("K", "Inputs; forms a grid with --n."),
    _sizes("N", "Outputs."),
    click.option(
        "--shapes",
        "shapes_file",
        type=FILE,
        help="A CSV file with K, N and, optionally, M; a cache; a cuBLASLt log; TunableOp's CSV.",
    ),
)
_MODEL = (
    click.option(
        "--model",
        metavar="MODEL",
        help="A transformers or diffusers model: its config.json, its folder or its pipeline's, "
        f"or its name on the hub (owner/model). Or one of {', '.join(preset_names())}.",
    ),
    click.option(
        "--tp", type=click.IntRange(1), metavar="N", help="The model's tensor parallelism."
    ),
    click.option(
        "--lm-head",
        is_flag=True,
        help="Include the output head, or a diffusion model's small layers.",
    ),
    click.option(
        "--separate", is_flag=True, help="Keep q, k, v, gate and up apart, as transformers does."
    ),
    click.option(
        "--dtype",
        type=values.dtype,
        metavar="DTYPE",
        help="The inputs': int8, bf16, fp16 or fp8; with --groups or --experts also fp32 or fp64.  "
        "[default: a file's or a quantised model's own, else int8]",
    ),
    click.option("--bias", is_flag=True, help="A float GEMM adds a bias."),
    click.option(
        "--scales",
        type=click.Choice(SCALES, case_sensitive=False),
        help="An fp8 GEMM has a scale for each tensor, or for each row.  "
        "[default: an fp8 model's own, else tensor]",
    ),
)
_GROUPS = (
    click.option(
        "--groups",
        type=int,
        metavar="N",
        help="Tune gather_gemm_scatter for a rulebook of N groups. M counts its pairs.",
    ),
    click.option(
        "--experts",
        type=int,
        metavar="N",
        help="Tune gather_gemm_scatter for N experts. M is tokens times experts a token.",
    ),
)


def _as_request(*options: _Option) -> _Option:
    def add(command: _Command) -> _Command:
        @functools.wraps(command)
        def with_request(**arguments: Any) -> None:
            names = [field.name for field in fields(Request) if field.name in arguments]
            command(Request(**{name: arguments.pop(name) for name in names}), **arguments)

        decorated: _Command = with_request
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return add


workload_options = _as_request(*_SIZES, *_MODEL, *_GROUPS)
model_options = _as_request(*_MODEL)


def model_flags(request: Request) -> list[str]:
    """The words that `model_options` made the request from."""
    words = []
    for field in fields(request):
        if value := getattr(request, field.name):
            flag = f"--{field.name.replace('_', '-')}"
            words += [flag] if value is True else [flag, str(value)]
    return words
