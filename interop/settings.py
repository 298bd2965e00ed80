"""A scenario from `NAME=VALUE` text, as `warp simulate --set` and `warp sweep` take it."""

import dataclasses
import difflib
import math
import runpy
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from interop import paths
from interop.simulation import ORDINARY, Switches
from warp.config import Config
from warp.sim import Scenario

_SET_UPS = {"warp": Switches(), "ordinary": ORDINARY}
_SIDES = {"config": ("client", "server"), "client": ("client",), "server": ("server",)}
_TRUTH = dict.fromkeys(("on", "true", "yes", "1"), True) | dict.fromkeys(
    ("off", "false", "no", "0"), False
)
_SWITCHES = {
    "pq" if field.name == "post_quantum" else field.name: field.name
    for field in dataclasses.fields(Switches)
}


def split(setting: str) -> tuple[str, str]:
    """A setting's name, in its one spelling, and the text of its value."""
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not (name and equals and text):
        raise ValueError(f"a setting is NAME=VALUE, such as loss=0.1; got {setting!r}")
    return name.lower().lstrip("-").replace("-", "_").replace("__", "."), text


def parse_scenario(settings: Mapping[str, str]) -> Scenario:
    """Raises `ValueError`, with a message that starts with the setting at fault."""
    if (set_up := settings.get("setup", "warp").lower()) not in _SET_UPS:
        raise ValueError(f"setup must be {' or '.join(_SET_UPS)}")
    switches, path = _SET_UPS[set_up], {}
    fields: dict[str, dict[str, Any]] = {"client": {}, "server": {}}
    defaults = dict(_fields(Config()))
    for name, text in settings.items():
        side, _, field = name.partition(".")
        if paths.is_path_name(name):
            path[name] = text
        elif switch := _SWITCHES.get(name):
            value = _value(name, text, getattr(switches, switch))
            switches = dataclasses.replace(switches, **{switch: value})
        elif side in _SIDES and field in defaults:
            for each in _SIDES[side]:
                fields[each][field.replace(".", "__")] = _value(name, text, defaults[field])
        elif name != "setup":
            raise ValueError(_unknown(name, defaults))
    if switches.dtls not in ("1.2", "1.3"):
        raise ValueError("dtls must be 1.2 or 1.3")
    if switches.post_quantum and switches.dtls == "1.2":
        raise ValueError("pq needs DTLS 1.3: the hybrid group does not exist in 1.2")
    scenario = switches.scenario(paths.parse_link(path))
    client, server = (getattr(scenario, side).replace(**fields[side]) for side in fields)
    if scenario.instant and not server.ice.lite:
        raise ValueError("instant needs an ICE-lite server")
    return dataclasses.replace(scenario, client=client, server=server)


def _fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from _fields(value, f"{field.name}.")
        elif isinstance(value, int | float | str | tuple) or callable(value):
            yield prefix + field.name, value


def _unknown(name: str, defaults: Mapping[str, Any]) -> str:
    names = ["profile", "setup", *paths.PROPERTIES, *_SWITCHES]
    names += [f"config.{field}" for field in defaults]
    close = [each for each in names if each.endswith("." + name.rpartition(".")[2])]
    close += difflib.get_close_matches(name, names, n=1)
    return f"no setting is named {name}" + (f"; did you mean {close[0]}?" if close else "")


def _value(name: str, text: str, default: Any) -> Any:
    """Of the default's type. The items of a tuple are joined by `+`."""
    if callable(default):
        return default if text == "default" else _function(name, text)
    if isinstance(default, bool):
        if text.lower() not in _TRUTH:
            raise ValueError(f"{name} must be on or off")
        return _TRUTH[text.lower()]
    if isinstance(default, tuple):
        like = default[0] if default else ""
        return tuple(_value(name, item, like) for item in text.split("+") if item != "none")
    if isinstance(default, str):
        return text
    try:
        number = type(default)(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        whole = "whole " * isinstance(default, int)
        raise ValueError(f"{name} must be a {whole}number that is not negative")
    return number


@cache
def _function(name: str, text: str) -> Any:
    file, _, function = text.rpartition(":")
    if not file:
        raise ValueError(f"{name} must be FILE.py:FUNCTION, or default")
    try:
        found = runpy.run_path(file).get(function)
    except Exception as error:  # The file is the user's own program, and may raise anything.
        raise ValueError(f"{name}: cannot run {file}: {error}") from error
    if not callable(found):
        raise ValueError(f"{name}: {file} has no function {function}")
    return found
