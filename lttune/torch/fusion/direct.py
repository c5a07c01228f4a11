"""Inductor's code calls our linear operators directly. It needs PyTorch 2.11 or later.

The dispatcher would turn each argument into C++'s form and back, for a third of the call's time.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen import custom_extern_kernel_codegen as custom
from torch._inductor.virtualized import V

from lttune.torch.linear import LINEAR, LINEAR_AND_SUMS, run_operator


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    name = f"lttune_{node.op_overload._opname}"
    source = f"from {run_operator.__module__} import {run_operator.__name__} as {name}"
    V.graph.wrapper_code.add_import_once(source)
    write_line(f"{node.get_name()} = {name}({', '.join(node.codegen_args())})")


def call_directly() -> None:
    for op in LINEAR, LINEAR_AND_SUMS:
        custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = custom.CustomCodegen(_write_call)
