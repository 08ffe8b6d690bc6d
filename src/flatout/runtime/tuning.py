"""Launch settings as data: a table for each card, and a safe rule for cards that have none.

A feature declares a `Setting` beside the code that uses it. Its value on a card comes from the
first of these that has one: the table that `flatout tune` wrote, the shipped table of that card or
of one with its compute capability, and the setting's own rule.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from flatout.runtime.backend import Family, why_no_kernels
from flatout.runtime.cache import cached, forget_plans
from flatout.runtime.device import DeviceFacts, device_facts
from flatout.runtime.files import BadFileError, JsonFormat, StrPath, validated

T = TypeVar("T")

SHIPPED = Path(__file__).parent / "cards"
_FILE = JsonFormat("flatout-tuning", version=1, size_limit=1 << 20)

Stored = int | dict[str, int]


@dataclass(frozen=True)
class Table:
    """What was measured on one card. `reference` has the families that are faster in PyTorch."""

    card: str
    capability: tuple[int, int]
    multiprocessors: int
    software: str
    settings: dict[str, Stored] = field(default_factory=dict)
    reference: tuple[str, ...] = ()

    @staticmethod
    def blank(card: DeviceFacts, software: str = "") -> "Table":
        return Table(card.name, card.capability, card.multiprocessors, software)

    def save(self, path: StrPath) -> None:
        _FILE.write(path, asdict(self), indent=1)

    @staticmethod
    def load(path: StrPath) -> "Table":
        return validated(path, _FILE.read(path), Table)


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    """Something that changes a kernel's speed, and its results by no more than rounding.

    Attributes:
        name: Its family of kernels, a dot, and its own name.
        choices: Integers, or named tuples of them. Stored tables name these, so none is removed.
        safe: Gives a choice that runs on any card with these facts. By default it is the first.
    """

    name: str
    choices: Sequence[T]
    safe: Callable[[DeviceFacts], T] | None = None

    def on(self, device: torch.device) -> T:
        return _value(self, device_facts(device))

    def safe_on(self, card: DeviceFacts) -> T:
        return self.choices[0] if self.safe is None else self.safe(card)


def stored(choice: Any) -> Stored:
    """A choice as a table holds it."""
    return choice if isinstance(choice, int) else dict(zip(choice._fields, choice, strict=True))


@cached
def _value(setting: Setting[T], card: DeviceFacts) -> T:
    for path, table in tables_for(card):
        if setting.name in table.settings:
            value, allowed = table.settings[setting.name], list(map(stored, setting.choices))
            if value not in allowed:
                raise BadFileError(path, f"has {value} for {setting.name}; it must be in {allowed}")
            return setting.choices[allowed.index(value)]
    return setting.safe_on(card)


def prefers_reference(card: DeviceFacts, family: Family) -> bool:
    """That depends on the card's size as well, so only its own table can say."""
    own = (table for _, table in tables_for(card) if table.card == card.name)
    return family in next(own, Table.blank(card)).reference


# Finding tables.

_pinned: Table | None = None


def users_path(card: DeviceFacts, kind: str = "json") -> Path:
    """Where `flatout tune` keeps a file about `card`."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    folder = os.environ.get("FLATOUT_TUNING") or Path(config, "flatout")
    return Path(folder, f"{re.sub('[^a-z0-9]+', '-', card.name.lower()).strip('-')}.{kind}")


def files_for(card: DeviceFacts, kind: str) -> list[Path]:
    """The user's file and the shipped one, as far as they exist and can be reached."""
    own = users_path(card, kind)
    return list(filter(os.path.isfile, (own, SHIPPED / own.name)))


@functools.cache
def tables_for(card: DeviceFacts) -> list[tuple[Path, Table]]:
    """Those that count for `card`, the most fitting first."""
    if _pinned is not None:
        return [(users_path(card), _pinned)]
    tables = [(path, Table.load(path)) for path in files_for(card, "json")]
    for path, table in tables:
        if (table.card, table.capability) != (card.name, card.capability):
            raise BadFileError(path, f"is a table for {table.card}, and this is {card.name}")
    paths = [path for path in sorted(SHIPPED.glob("*.json")) if len(path.suffixes) == 1]
    shipped = [(path, Table.load(path)) for path in paths if card.is_nvidia]
    siblings = [(path, table) for path, table in shipped if table.capability == card.capability]
    siblings.sort(key=lambda each: abs(each[1].multiprocessors - card.multiprocessors))
    return tables + siblings[:1]


def pin(table: Table | None) -> None:
    """Have the whole process use only this table and the safe rules; or with None, files again.

    Optimizers and modules that have already run keep the plans that they have.
    """
    global _pinned
    _pinned = table
    tables_for.cache_clear()
    why_no_kernels.cache_clear()
    forget_plans()
