"""Paths as the command line names them: properties in its units, and profiles."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from warp.sim import Link

MAX_RTT_MS = 20_000


class _Property(NamedTuple):
    low: float
    high: float
    unit: str
    """The command line's. `Link` has seconds and bits a second."""
    off: str | None = None
    """The word for `Link`'s None."""


_FRACTION = _Property(0, 1, "")
_TIME = _Property(0, MAX_RTT_MS, " ms")
_WHEN = _Property(0, 86_400_000, " ms")
PROPERTIES = {
    "rtt": _TIME,
    "loss": _FRACTION,
    "burst": _Property(1, 10_000, " datagrams", "none"),
    "bandwidth": _Property(1, 100_000_000, " kbit/s", "unlimited"),
    "queue": _TIME,
    "jitter": _TIME,
    "reorder": _FRACTION,
    "duplicate": _FRACTION,
    "mtu": _Property(68, 65_535, " bytes", "unlimited"),
}

PROFILES = {
    # WebPageTest's connectivity profiles, from www/settings/connectivity.ini.sample at 0c6c27a.
    "fios": {"rtt": "4", "bandwidth": "20000", "up.bandwidth": "5000"},
    "cable": {"rtt": "28", "bandwidth": "5000", "up.bandwidth": "1000"},
    "dsl": {"rtt": "50", "bandwidth": "1500", "up.bandwidth": "384"},
    "3g-fast": {"rtt": "150", "bandwidth": "1600", "up.bandwidth": "768"},
    "3g": {"rtt": "300", "bandwidth": "1600", "up.bandwidth": "768"},
    "3g-slow": {"rtt": "200", "bandwidth": "780", "up.bandwidth": "330"},
    "edge": {"rtt": "840", "bandwidth": "240", "up.bandwidth": "200"},
    "dial-up": {"rtt": "120", "bandwidth": "49", "up.bandwidth": "30"},
    "2g": {"rtt": "1300", "bandwidth": "35", "up.bandwidth": "32"},
    # The worst column of the measurements in draft-hancke-webrtc-sped.
    "sped-draft": {"rtt": "200", "loss": "0.25"},
}


def is_path_name(name: str) -> bool:
    return name == "profile" or name.rpartition(":")[2].removeprefix("up.") in PROPERTIES


def parse_link(settings: Mapping[str, str]) -> Link:
    """Names are `profile`, a property, `up.` and one for the client's direction, and any but the
    first after `MS:` for a change at that time. Raises `ValueError`."""
    stages: dict[float, dict[str, str]] = {0: {}}
    for timed, text in settings.items():
        time, _, name = timed.rpartition(":")
        if name != "profile":
            stages.setdefault(_number("a change's time", time or "0", _WHEN), {})[name] = text
    if (profile := settings.get("profile")) and profile.lower() not in PROFILES:
        raise ValueError(f"no profile is named {profile}; there are {', '.join(PROFILES)}")
    down: dict[str, Any] = {}
    up: dict[str, Any] = {}
    _apply(PROFILES[profile.lower()] if profile else {}, down, up)
    links = []
    for start, changes in sorted(stages.items()):
        _apply(changes, down, up)
        links.append((start, Link(**down, uplink=None if up == down else Link(**up))))
    return dataclasses.replace(links[0][1], changes=tuple(links[1:]))


def _apply(changes: Mapping[str, str], down: dict[str, Any], up: dict[str, Any]) -> None:
    for name in sorted(changes, key=lambda name: name.startswith("up.")):
        field, text = name.removeprefix("up."), changes[name]
        kind = PROPERTIES[field]
        value = None if text.lower() == kind.off else _number(name, text, kind)
        up[field] = int(value) if value and field == "mtu" else value
        if field == name:
            down[field] = up[field]


def _number(name: str, text: str, kind: _Property) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if kind.low <= value <= kind.high:
        return {" ms": value / 1000, " kbit/s": value * 1000}.get(kind.unit, value)
    if kind is _FRACTION:
        raise ValueError(f"{name} must be a fraction from 0 to 1, such as 0.25 for 25%")
    word = f", or {kind.off}" if kind.off else ""
    raise ValueError(f"{name} must be from {kind.low} to {kind.high}{kind.unit}{word}")
