"""Writes docs/reference.md and the listing of public names from the code: `python tests/support/reference.py`."""

import ast
import dataclasses
import enum
import importlib
import inspect
import textwrap
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import splice

PAGE = Path(__file__).parents[2] / "docs/reference.md"
LISTING = Path(__file__).parents[1] / "interface/names.txt"
MODULES = [
    "splice",
    "splice.errors",
    "splice.backend",
    "splice.testing",
    "splice.training",
    "splice.batch",
    "splice.generate",
]

INTRODUCTION = """\
# Reference

<!-- Written by tests/support/reference.py, from the docstrings. -->

Every public name. A program that uses only these keeps working in later releases.
[Coming from onnxruntime](migrating.md) lists the further names that are there for its sake.
"""


class Entry(NamedTuple):
    name: str
    signature: str
    doc: str
    members: tuple = ()


class Spelled(str):
    """A default as it is written in a signature."""

    __repr__ = str.__str__


def entries(module_name):
    module = importlib.import_module(module_name)
    own = [name for name, each in vars(module).items() if getattr(each, "__module__", "") == module_name]
    for name in sorted(getattr(module, "__all__", own), key=str.lower):
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield Entry(name, class_signature(thing), own_doc(thing), tuple(members(thing)))
        elif inspect.isroutine(thing):
            yield Entry(name, signature(thing), inspect.getdoc(thing) or "")
        elif not inspect.ismodule(thing):
            home = importlib.import_module(f"splice.{splice._HOMES[name]}")
            modules = [
                home,
                *(each for each in vars(home).values() if inspect.ismodule(each) and is_ours(each.__name__)),
            ]
            yield Entry(name, "", next((doc for each in modules if (doc := assigned_docs(each).get(name))), ""))


def is_ours(module_name):
    return module_name.startswith("splice")


def class_signature(kind):
    if issubclass(kind, Exception | enum.Enum):
        return f"({', '.join(base.__name__ for base in kind.__bases__)})"
    return "" if getattr(kind, "_is_protocol", False) else signature(kind)


def signature(function):
    """The parameters with their defaults. Annotations are left to the source, where a checker reads them."""

    def plain(parameter):
        default = parameter.default
        if default is splice.HOST:
            default = Spelled("HOST")
        elif isinstance(default, enum.Enum):
            default = Spelled(default.name)
        elif inspect.isroutine(default) or repr(default) == "<factory>":
            default = Spelled("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def members(kind):
    ours = [each for each in kind.__mro__ if is_ours(each.__module__)]
    docs = {name: doc for each in reversed(ours) for name, doc in assigned_docs(each).items()}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in dict.fromkeys([*fields, *getattr(kind, "__members__", ()), *(n for each in ours for n in vars(each))]):
        member = inspect.getattr_static(kind, name, None)
        if (name.startswith("_") and name != "__call__") or type(member).__name__ == "_Gap":
            continue
        if isinstance(member, property):
            yield Entry(name, "", inspect.getdoc(member) or "")
        elif name not in fields and inspect.isroutine(member):
            yield Entry(name, signature(getattr(kind, name)), inspect.getdoc(getattr(kind, name)) or "")
        else:
            yield Entry(name, "", docs.get(name, ""))


def own_doc(kind):
    """A class's docstring as written. Dataclasses make one up for a class without."""
    return ast.get_docstring(parsed(kind).body[0]) or ""


@cache
def parsed(owner):
    return ast.parse(textwrap.dedent(inspect.getsource(owner)))


def assigned_docs(owner):
    """The strings that follow assignments in a class or a module, by the name assigned."""
    body = parsed(owner).body if inspect.ismodule(owner) else parsed(owner).body[0].body
    docs = {}
    for statement, after in pairwise(body):
        is_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
        if is_text and isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            docs[ast.unparse(target)] = inspect.cleandoc(after.value.value)
    return docs


def listing():
    lines = []
    for module in MODULES:
        for entry in entries(module):
            lines.append(f"{module}.{entry.name}{entry.signature}")
            lines += sorted(f"{module}.{entry.name}.{member.name}{member.signature}" for member in entry.members)
    return "\n".join(lines) + "\n"


def page():
    blocks = [INTRODUCTION.rstrip()]
    for module in MODULES:
        blocks.append(f"## {module}")
        for entry in entries(module):
            blocks.append(f"### {entry.name}")
            if entry.signature:
                call = textwrap.fill(entry.name + entry.signature, 110, subsequent_indent="    ")
                blocks.append(f"```\n{call}\n```")
            blocks.append(entry.doc)
            blocks.append("\n".join(map(item, entry.members)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def item(member):
    text = f"- `{member.name}{member.signature}`"
    return f"{text}: {' '.join(member.doc.split())}" if member.doc else text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    LISTING.write_text(listing(), encoding="utf-8")
