"""Every name, parameter and flag of release 1 is still there, and takes what it took."""

import importlib
import json
from collections import defaultdict
from pathlib import Path

import pytest

from tests import needs
from tests.compat import surface

RELEASE = Path(__file__).with_name("release1")
NAMES = defaultdict(dict)
for module, member, facts in map(json.loads, (RELEASE / "names.jsonl").read_text().splitlines()):
    NAMES[module][member] = facts
FLAGS = dict(map(json.loads, (RELEASE / "flags.jsonl").read_text().splitlines()))


def split(parameters):
    cut = parameters.index("*") if "*" in parameters else len(parameters)
    return parameters[:cut], parameters[cut + 1 :]


def takes_all(new, old):
    """Whether every call that fitted the parameters `old` fits `new`."""
    (old_positional, old_keywords), (positional, keywords) = split(old), split(new)
    kept = all({each, f"{each}="} & set(new) for each in old_positional + old_keywords)
    in_order = [each.rstrip("=") for each in positional[: len(old_positional)]] == [
        each.rstrip("=") for each in old_positional
    ]
    required = [each for each in positional + keywords if "=" not in each and "*" not in each]
    return kept and in_order and set(required) <= set(old)


def keeps(now, then):
    return (
        now.get("async") == then.get("async")
        and now.get("fields") == then.get("fields")
        and set(now.get("bases", ())) >= set(then.get("bases", ()))
        and ("takes" not in then or takes_all(now.get("takes", []), then["takes"]))
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_module_keeps_its_names_and_their_parameters(name):
    if (last := name.rpartition(".")[2]) in ("aiortc", "scapy"):
        needs.module(last)
    module, released, current = importlib.import_module(name), NAMES[name], {}
    for each in released:
        if "." not in each and each in module.__all__:
            current |= surface.describe(each, getattr(module, each))
    assert [member for member in released if member not in current] == []
    changed = {key: current[key] for key, then in released.items() if not keeps(current[key], then)}
    assert changed == {}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    current, released = surface.flags(command.split()[0])[command], FLAGS[command]
    assert set(current) >= set(released)
    assert current.count("ARGUMENT") >= released.count("ARGUMENT")


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b= * c", True),
        ("a= b= d= * c= e=", True),
        ("a b= c=", True),
        ("b= a * c", False),
        ("a b * c", False),
        ("a * b= c", False),
        ("a b= * c d", False),
        ("a x= * c", False),
        ("a b=", False),
    ],
)
def test_the_comparison_of_parameters_can_fail(new, compatible):
    assert takes_all(new.split(), ["a", "b=", "*", "c"]) == compatible


@pytest.mark.parametrize(
    "path",
    [
        "admission.Capacity",
        "keys.Keys",
        "ratelimit.RateLimit",
        "signalling.signalling_app",
        "ticket.Issuer",
    ],
)
def test_modules_that_the_first_manual_named_still_import(path):
    module, _, name = path.partition(".")
    moved = getattr(importlib.import_module(f"instant_connect.{module}"), name)
    assert moved is getattr(importlib.import_module("instant_connect"), name)
