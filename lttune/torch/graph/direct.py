"""Inductor's code calls our linear operators directly.

The dispatcher would turn each argument into C++'s form and back, and the runtime would read every
array's layout, which Inductor knows already. Each takes a third of the call's time.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen import custom_extern_kernel_codegen as custom
from torch._inductor.virtualized import V

from lttune.torch.linear import LINEAR, LINEAR_AND_MORE, run_compiled


def _key(node: Any) -> str:
    """Code for a tuple: the arguments in words, and the values of the sizes that may vary."""
    layouts = [array.get_layout() for array in node.inputs]
    described = [(each.size, each.stride, each.dtype, each.device) for each in layouts]
    words = str(node.unflatten_args(described, node.constant_args))
    sizes = dict.fromkeys(size for each in layouts for size in (*each.size, *each.stride))
    varying = [size for size in sizes if getattr(size, "free_symbols", None)]
    return f"({words!r}, {V.graph.wrapper_code.codegen_python_shape_tuple(varying)})"


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    name = f"lttune_{node.op_overload._opname}"
    source = f"from {run_compiled.__module__} import {run_compiled.__name__} as {name}"
    V.graph.wrapper_code.add_import_once(source)
    write_line(f"{node.get_name()} = {name}({', '.join([_key(node), *node.codegen_args()])})")
    for output in node.outputs:  # On a GPU the runtime allocates each, dense and aligned.
        output.skip_size_stride_alignment_checks = output.get_device().type == "cuda"


def call_directly() -> None:
    for op in LINEAR, LINEAR_AND_MORE:
        custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = custom.CustomCodegen(_write_call)
