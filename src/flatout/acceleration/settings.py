"""What was asked of `accelerate` or `flatout run`. Reading this must not load torch."""

from collections.abc import Iterable
from dataclasses import dataclass

PARTS = ("optimizer", "clipping", "padding", "ops", "layers")


@dataclass(frozen=True)
class Settings:
    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    verify: bool = False
    compile: bool = False
    profile: bool = False
    output: str | None = None  # An absolute path, since the program may change its directory.

    def check(self) -> None:
        if unknown := [name for name in (*self.only, *self.exclude) if name not in PARTS]:
            from flatout.ops.acceleration import FAMILIES
            from flatout.runtime.checks import check_choice

            for name in unknown:
                check_choice("a part", name, (*PARTS, *FAMILIES))
        if self.output is not None:
            from flatout.acceleration.page import check_folder

            if not self.profile:
                raise ValueError("an output folder is given; it is for a profile, so ask for one")
            check_folder(self.output)

    def parts(self) -> list[str]:
        """Those to switch on. A family of ops that is named in `only` brings `"ops"`."""
        named = [name if name in PARTS else "ops" for name in self.only] or PARTS
        chosen = [part for part in PARTS if part in named and part not in self.exclude]
        return [*chosen, "compile"] if self.compile else chosen

    def families(self, known: Iterable[str]) -> list[str]:
        is_everything = not self.only or "ops" in self.only
        return [x for x in known if (is_everything or x in self.only) and x not in self.exclude]


def split_names(given: str | Iterable[str]) -> tuple[str, ...]:
    """Each string may hold several names, with commas between them."""
    strings = [given] if isinstance(given, str) else given
    return tuple(name.strip() for each in strings for name in str(each).split(","))
