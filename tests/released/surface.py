"""What a program can name: every public call with its parameters, and every command with its flags.

After a release, record it with: python -m tests.released.surface > tests/data/released/surface.json
"""

import inspect
import json

import click

import lttune
import lttune.errors
import lttune.torch
from lttune.cli import main

# Only what the docs show is promised. A class may define these, or inherit them.
_METHODS = {
    "Cache": ("__iter__", "__len__", "lookup"),
    "Int8Linear": ("__init__", "from_linear", "forward", "explain"),
    "Kernel": ("__init__", "tune", "__call__"),
    "Routing": ("__init__",),
    "Rulebook": ("__init__",),
}


def _parameters(function):
    """In order. The name of *args and **kwargs is no part of a call."""
    return [
        [p.name * ("VAR" not in p.kind.name), p.kind.name, repr(p.default) * (p.default != p.empty)]
        for p in inspect.signature(function).parameters.values()
    ]


def calls():
    found = {}
    public = {f"{m.__name__}.{n}": getattr(m, n) for m in (lttune, lttune.torch) for n in m.__all__}
    public["Cache"] = lttune.load.__annotations__["return"]
    for name, value in public.items():
        if not inspect.isclass(value):
            found[name] = _parameters(value)
            continue
        for method in _METHODS.get(value.__name__, ()):
            found[f"{name}.{method}"] = _parameters(getattr(value, method))
    return found


def commands():
    def describe(parameter):
        choices = parameter.type.choices if isinstance(parameter.type, click.Choice) else ()
        return {"required": parameter.required, "choices": list(map(str, choices))}

    return {
        name: {flag: describe(parameter) for parameter in command.params for flag in parameter.opts}
        for name, command in main.commands.items()
    }


def errors():
    return {
        name: [base.__name__ for base in value.__mro__]
        for name, value in vars(lttune.errors).items()
        if inspect.isclass(value) and issubclass(value, Exception)
    }


if __name__ == "__main__":
    sections = (
        f'"{section.__name__}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section().items())
        + "\n}"
        for section in (calls, commands, errors)
    )
    print("{" + ",\n".join(sections) + "}")
