"""What came for streams that have no channel yet, as a pre-negotiated one may open late."""

from collections.abc import Iterator
from enum import Enum, auto

from warp.sctp.events import Message
from warp.sctp.reassembly import OVERHEAD


class Reset(Enum):
    """The peer closed the channel that the messages before this one belong to."""

    UNANSWERED = auto()
    ANSWERED = auto()
    """Our own stream has been reset in return, or is being."""


Item = Message | Reset


class Held:
    __slots__ = ("_items", "size")

    def __init__(self) -> None:
        self._items: dict[int, list[Item]] = {}
        self.size = 0
        """What it all costs in the receive window."""

    def __contains__(self, id: object) -> bool:
        return id in self._items

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def resets(self, id: int) -> int:
        return sum(isinstance(item, Reset) for item in self._items.get(id, ()))

    def add(self, id: int, item: Item) -> None:
        self._items.setdefault(id, []).append(item)
        self.size += _cost(item)

    def take(self, id: int) -> list[Item]:
        items = self._items.pop(id, [])
        self.size -= sum(map(_cost, items))
        return items

    def drop_ended(self, id: int) -> None:
        """Forget what belongs to channels that have closed without ever opening here."""
        items = self._items.get(id, [])
        while Reset.ANSWERED in items:
            end = items.index(Reset.ANSWERED) + 1
            self.size -= sum(map(_cost, items[:end]))
            del items[:end]
        if not items:
            self._items.pop(id, None)


def _cost(item: Item) -> int:
    return OVERHEAD + (len(item.data) if isinstance(item, Message) else 0)
