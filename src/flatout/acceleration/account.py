"""What was replaced and how often, and what was left to torch and why."""

import os
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field

_WIDTH = 100
_NAMES_SHOWN = 8


@dataclass
class Account:
    """The record of an `accelerate` block.

    Attributes:
        replaced: Calls, by part and name.
        left: Calls, by part, name and reason.
        notes: By part, what holds for all its calls.
        verified: The calls that were compared with torch's, by part and name.
        differences: A sentence for each of those that failed.
        profile: The lines of the profile, if one was asked for.
    """

    replaced: Counter[tuple[str, str]] = field(default_factory=Counter)
    left: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    notes: dict[str, str] = field(default_factory=dict)
    verified: Counter[tuple[str, str]] = field(default_factory=Counter)
    differences: list[str] = field(default_factory=list)
    profile: list[str] = field(default_factory=list)

    def is_worth_printing(self) -> bool:
        """Of a machine's ranks only the first speaks, unless another has found a difference."""
        return is_first_rank() or bool(self.differences)

    def __str__(self) -> str:
        replaced = _rows({(part, name, ""): n for (part, name), n in self.replaced.items()})
        left = _rows(self.left) + [_row(part, note) for part, note in self.notes.items()]
        lines = ["flatout: replaced", *replaced] if replaced else ["flatout: replaced nothing"]
        if left:
            lines += ["flatout: left to torch", *left]
        if self.differences:
            lines += (f"flatout: verification FAILED: {each}" for each in self.differences)
        elif self.verified:
            count = self.verified.total()
            lines.append(f"flatout: verified against torch: {count:,} call{'s' * (count > 1)}")
        return "\n".join(lines + self.profile)


def is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _rows(counts: dict[tuple[str, str, str], int]) -> list[str]:
    """One for each part and reason, with its most frequent names."""
    grouped: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for (part, name, reason), count in counts.items():
        if count:
            grouped[part, reason][name] += count
    rows = []
    for (part, reason), names in sorted(grouped.items()):
        text = ", ".join(f"{name} ×{count:,}" for name, count in names.most_common(_NAMES_SHOWN))
        if len(names) > _NAMES_SHOWN:
            text += f" and {len(names) - _NAMES_SHOWN} more"
        rows.append(_row(part, f"{text}: {reason}" if reason else text))
    return rows


def _row(part: str, text: str) -> str:
    head = f"  {part:<11}"
    return textwrap.fill(text, _WIDTH, initial_indent=head, subsequent_indent=" " * len(head))
