"""What a program can rely on in a module or a command, as data that two releases can compare.

At a release, `python -m tests.compat.surface DIRECTORY` records it.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import typer

OURS = ("warp", "instant_connect", "interop")
PROTOCOLS = {"__aenter__", "__aiter__", "__iter__", "__len__"}


def parameters(function):
    """Such as `["a", "b=", "*", "c="]`. Defaults may change, so only their presence counts."""
    listed = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        listed.append(stars + each.name + "=" * (each.default is not each.empty))
    return listed


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in OURS


@cache
def _attributes(cls):
    """The public names that a class of ours defines, or sets on its instances."""
    names = {*vars(cls), *vars(cls).get("__annotations__", ())}
    if inspect.isfunction(init := vars(cls).get("__init__")) and not dataclasses.is_dataclass(cls):
        names |= set(re.findall(r"self\.(\w+)(?=(?:: [^=\n]+)? = |, )", inspect.getsource(init)))
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def _describe_function(function):
    return {"async": inspect.iscoroutinefunction(function), "takes": parameters(function)}


def describe(name, value):
    """The facts of one public name, by the name of the member that they concern."""
    if inspect.isfunction(value):
        return {name: _describe_function(value)}
    if not inspect.isclass(value):
        return {name: {}}
    facts = {name: {}}
    if issubclass(value, BaseException):
        facts[name]["bases"] = [base.__name__ for base in value.__mro__[1:-3]]
    if issubclass(value, tuple):
        facts[name]["fields"] = list(value._fields)
    elif inspect.isfunction(value.__init__) and not issubclass(value, enum.Enum):
        facts[name]["takes"] = parameters(value.__init__)[1:]
    for member in sorted(set().union(*map(_attributes, filter(_is_ours, value.__mro__)))):
        found = getattr(value, member, None)
        method = inspect.isfunction(found) or inspect.ismethod(found)
        facts[f"{name}.{member}"] = _describe_function(found) if method else {}
    return facts


def _flags(path, command):
    words = [
        word if word.startswith("-") else "ARGUMENT"
        for each in command.params
        for word in (*each.opts, *getattr(each, "secondary_opts", ()))
    ]
    found = {path: words}
    for name, inner in getattr(command, "commands", {}).items():
        found |= _flags(f"{path} {name}", inner)
    return found


def flags(name):
    """The options of a command and of each of its subcommands."""
    (entry,) = entry_points(group="warp.commands", name=name)
    return _flags(name, typer.main.get_command(entry.load()))


def _record(directory, modules):
    lines = [
        json.dumps([module.__name__, member, facts])
        for module in map(importlib.import_module, modules)
        for name in module.__all__
        for member, facts in describe(name, getattr(module, name)).items()
    ]
    (directory / "names.jsonl").write_text("\n".join(lines) + "\n")
    commands = sorted(entry_points(group="warp.commands").names)
    lines = [json.dumps(item) for name in commands for item in flags(name).items()]
    (directory / "flags.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    page = Path("docs/api.md").read_text()
    _record(Path(sys.argv[1]), re.findall(r"^### (\S+)", page, re.MULTILINE))
