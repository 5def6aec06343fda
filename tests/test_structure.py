"""Rules for the source that keep it readable."""

import ast
import graphlib
import importlib
import inspect
from collections import defaultdict
from pathlib import Path
from typing import get_args, get_type_hints

import grimp

import minimal_agents
from minimal_agents import events
from tests.compatibility import surface

ROOT = Path(minimal_agents.__file__).parent
STANDARD = {"_replace", "_asdict", "_exit"}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("minimal_agents", cache_dir=None)  # it sees lazy imports too
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_no_package_reaches_a_private_attribute_of_another():
    defined, used = defaultdict(set), []
    for path in ROOT.rglob("*.py"):
        package = path.relative_to(ROOT).parts[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                defined[package].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[package].add(node.id)
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                if ast.unparse(node.value) not in ("self", "cls", "super()"):
                    used.append((package, node.attr, f"{path.name}:{node.lineno}"))
                elif isinstance(node.ctx, ast.Store):
                    defined[package].add(node.attr)
    assert [use for use in used if use[1] not in defined[use[0]] | STANDARD] == []


def test_every_public_class_and_function_has_a_docstring():
    found = {}
    for path, name in surface.exported():
        found[name] = value = getattr(importlib.import_module(f"minimal_agents{path}"), name)
        for member, inner in vars(value).items() if isinstance(value, type) else ():
            method = inspect.isfunction(inner) or isinstance(inner, property | classmethod)
            if method and member[0] != "_":
                found[f"{name}.{member}"] = getattr(value, member)

    def docstring(value):  # a method may inherit one; a class must have its own
        own = isinstance(value, type) and ast.parse(inspect.getsource(value)).body[0]
        return ast.get_docstring(own) if own else inspect.getdoc(value)

    assert [name for name, value in found.items() if callable(value) and not docstring(value)] == []


def test_each_events_type_is_the_one_that_a_type_checker_narrows_by():
    for kind in (*get_args(events.AnyEvent), *get_args(events.Delta)):
        (literal,) = get_args(get_type_hints(kind)["type"])
        assert get_args(literal) == (kind.__struct_config__.tag,)
        assert getattr(events, kind.__name__) is kind
