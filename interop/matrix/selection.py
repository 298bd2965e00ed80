"""From what a user typed to stacks, pairs and cases. Raises `ValueError` with what is wrong."""

import fnmatch
import re
import shlex
from collections.abc import Collection, Iterable, Sequence

from interop.matrix.runner import Pair
from interop.peers.stacks import STACKS, Stack, command_stack, image_stack

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,39}")
"""A peer's name becomes that of a directory."""


def outside_stacks(commands: Iterable[str], images: Iterable[str]) -> dict[str, Stack]:
    stacks: dict[str, Stack] = {}
    for option, texts in (("--command", commands), ("--image", images)):
        for text in texts:
            name, _, value = (part.strip() for part in text.partition("="))
            name = name.lower()
            if not (_NAME.fullmatch(name) and value):
                raise ValueError(
                    f"{option} takes NAME={option[2:].upper()}, with a name of up to 40 letters, "
                    f"digits, dots and dashes; got {text!r}"
                )
            if name in stacks or name in STACKS:
                raise ValueError(f"the name {name} is taken")
            try:
                stacks[name] = (
                    image_stack(name, value)
                    if option == "--image"
                    else command_stack(name, shlex.split(value))
                )
            except ValueError as error:
                raise ValueError(f"{option} {name}: {error}") from error
    return stacks


def match(kind: str, patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that these shell-style patterns, or lists of them, select; in the names' order."""
    chosen: set[str] = set()
    for text in patterns:
        for pattern in text.lower().replace(",", " ").split() or [""]:
            if not (found := fnmatch.filter(names, pattern)):
                raise ValueError(f"there is no {kind} {pattern!r}; choose from {', '.join(names)}")
            chosen.update(found)
    return [name for name in names if name in chosen]


def pair_up(columns: Sequence[str], against: Sequence[str]) -> list[Pair]:
    """Each column's peer as the client and then as the server, with no pair twice."""
    both_ways = (
        pair for ours in against for theirs in columns for pair in ((theirs, ours), (ours, theirs))
    )
    return list(dict.fromkeys(both_ways))
