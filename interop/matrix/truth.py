"""What really happened in a cell, which the harness knows and no capture shows."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

from interop.matrix.call import Evidence, other
from interop.matrix.cases import SIDES, Side
from interop.net.network import SERVER_IP

FILE = "truth.json"
VERSION = 1


class Drop(NamedTuple):
    time: float
    """As it left, on the clock of the captures."""
    sender: Side
    size: int
    reason: str
    """`script`, `loss`, `mtu` or `blocked`."""


@dataclass(frozen=True, slots=True)
class Truth:
    case: str
    rtt: float
    deceived: Side | None
    """The side that was told a wrong fingerprint."""
    states: dict[Side, str]
    sent: dict[Side, int]
    arrived: dict[Side, int]
    """How many of the messages that a side sent reached the other's application."""
    problem: str | None
    drops: tuple[Drop, ...]
    greeted: float | None = None

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        drops = (
            Drop(
                crossing.datagram.time,
                "server" if crossing.datagram.source[0] == SERVER_IP else "client",
                len(crossing.datagram.payload),
                crossing.lost,
            )
            for crossing in evidence.crossings
            if crossing.lost
        )
        return cls(
            case=evidence.case.name,
            rtt=evidence.rtt,
            deceived=evidence.case.deceived,
            states={side: evidence.status[side].state for side in SIDES},
            sent={side: len(evidence.sent[side]) for side in SIDES},
            arrived={side: len(evidence.status[other(side)].messages) for side in SIDES},
            problem=evidence.problem,
            drops=tuple(drops),
            greeted=evidence.greeted,
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        fields = json.loads((directory / FILE).read_bytes())
        if fields.pop("version") != VERSION:
            raise ValueError(f"{directory / FILE} is not of version {VERSION}")
        return cls(**fields | {"drops": tuple(Drop(*drop) for drop in fields["drops"])})

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})
