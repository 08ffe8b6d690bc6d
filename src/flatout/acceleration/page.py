"""A profile, as lines for a terminal and as a page."""

from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from typing import NamedTuple

from flatout.runtime.files import (
    BadFileError,
    check_outputs,
    read_bytes,
    write_atomically,
)

_NAME = "profile.html"
_TITLE = b"<title>Flatout profile</title>"


class Edit(NamedTuple):
    share: float
    saving: str
    change: str
    line: str


@dataclass(frozen=True)
class Profile:
    """Times are a step's, in seconds.

    Attributes:
        spread: Half the widest range among one way's rounds.
        savings: By part, how much longer a step takes without it.
    """

    plain_seconds: float
    seconds: float
    spread: float
    rounds: int
    savings: dict[str, float]
    edits: list[Edit]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if abs(seconds) >= 1 else f"{seconds * 1e3:.3g} ms"


def lines(profile: Profile) -> list[str]:
    text = [f"flatout: {_headline(profile)} ({_certainty(profile)})"]
    text += (f"  {part:<11}{_saving(seconds)}" for part, seconds in _ranked(profile))
    if profile.edits:
        text.append("flatout: with an edit")
    for rank, edit in enumerate(profile.edits, 1):
        text += (f"  {rank}. {edit.line}: {edit.saving}", f"     {edit.change}")
    return text


def check_folder(folder: str) -> None:
    """Raise unless the page can be written there, in the place of nothing but an earlier one."""
    path = Path(folder, _NAME)
    check_outputs([(path, lambda _: None)], inputs=[], force=True)
    if path.exists() and _TITLE not in read_bytes(path, size_limit=1 << 20):
        raise BadFileError(path, "is not an earlier profile; write elsewhere")


def write(folder: str, profile: Profile, account: str) -> Path:
    longest = max(profile.plain_seconds, profile.seconds)

    def bar(name: str, seconds: float, text: str, style: str) -> str:
        width = min(max(seconds / longest, 0), 1)
        drawn = f'<div class="{style}" style="width: {width:.1%}"></div>'
        return f"<tr><th>{name}</th><td>{text}</td><td>{drawn}</td></tr>"

    ways = [("torch alone", profile.plain_seconds, "plain"), ("Flatout", profile.seconds, "ours")]
    edits = (
        f"<li><code>{escape(x.line)}</code>: {escape(x.saving)}<br>{escape(x.change)}</li>"
        for x in profile.edits
    )
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    content = template.substitute(
        headline=_headline(profile).capitalize(),
        certainty=_certainty(profile),
        steps="\n".join(bar(name, x, milliseconds(x), style) for name, x, style in ways),
        parts="\n".join(bar(part, x, _saving(x), "ours") for part, x in _ranked(profile)),
        edits="\n".join(edits) or "Nothing that would save 2% or more.",
        account=escape(account),
    )
    check_folder(folder)
    write_atomically(path := Path(folder, _NAME), content)
    return path


def _headline(profile: Profile) -> str:
    ours, plain = profile.seconds, profile.plain_seconds
    times = f"{milliseconds(ours)}, and {milliseconds(plain)} with torch alone"
    return f"a step takes {times}: {plain / ours:.2f}×"


def _certainty(profile: Profile) -> str:
    if profile.rounds == 1:
        return "one round"
    return f"{profile.rounds} rounds, ±{milliseconds(profile.spread)}"


def _ranked(profile: Profile) -> list[tuple[str, float]]:
    return sorted(profile.savings.items(), key=lambda item: -item[1])


def _saving(seconds: float) -> str:
    return f"{'saves' if seconds >= 0 else 'costs'} {milliseconds(abs(seconds))}"
