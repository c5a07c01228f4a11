"""The manual matches the code. tests/gpu/test_docs.py runs its examples."""

import ast
import builtins
import inspect
import re
import shlex
from operator import attrgetter

import pytest

import lttune
from lttune.cli import main
from tests.manual import PAGES, PROGRAMS, ROOT, blocks

each_page = pytest.mark.parametrize("page", sorted(PAGES))


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_links_and_paths_lead_somewhere(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    paths = re.findall(r"`((?:lttune|cuda_src|tests)/[\w/.]*)`", text)
    assert [path for path in paths if "skinny" not in path and not (ROOT / path).exists()] == []
    assert page == "README.md" or f"]({page})" in PAGES["README.md"].read_text()


@each_page
def test_commands_have_the_flags_that_they_are_shown_with(page):
    for line in re.findall(r"^lttune .*", "".join(blocks(page, "sh")), re.M):
        _, name, *words = shlex.split(line.partition(" -- ")[0], comments=True)
        known = {flag for option in main.commands[name].params for flag in option.opts}
        assert {word for word in words if word.startswith("-")} <= known


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example_defines_its_names_and_calls_what_there_is(name):
    nodes = list(ast.walk(ast.parse(PROGRAMS[name])))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.alias | ast.FunctionDef | ast.arg):
            defined.add(getattr(node, "name", None) or node.arg)
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if re.fullmatch(r"lttune[\w.]+", called):
            function = attrgetter(called.removeprefix("lttune."))(lttune)
            inspect.signature(function).bind(
                *node.args, **{k.arg: k for k in node.keywords if k.arg}
            )
    assert {node.id for node in names} <= {*dir(builtins), *(n.split(".")[0] for n in defined)}


@pytest.mark.parametrize("module", ["lttune", "lttune.torch"])
def test_the_reference_has_every_public_name_with_its_parameters(module):
    section = PAGES["docs/reference/api.md"].read_text().split(f"## `{module}`\n")[1]
    shown = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \|", section.split("\n## ")[0], re.M))
    public = pytest.importorskip(module)
    assert {name: re.findall(r"\w+", parameters) for name, parameters in shown.items()} == {
        name: list(inspect.signature(getattr(public, name)).parameters)
        for name in public.__all__
        if name != "Error"
    }
