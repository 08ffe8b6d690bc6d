"""`flatout.accelerate`. It is imported with the package, so it loads the rest only when used."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flatout.acceleration.account import Account


@contextmanager
def accelerate(
    *,
    only: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    verify: bool = False,
    compile: bool = False,
    profile: bool = False,
    output: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Iterator[Account]:
    """Speed up the torch code inside a `with` block, as `flatout run` does a whole program.

    It holds on every thread, and also for models and optimizers that were built before the block.
    Blocks may nest. When the last one ends, torch is as it was.

    Args:
        only: The parts to use: any of `"optimizer"`, `"clipping"`, `"padding"`, `"ops"` and
            `"layers"`, and the families of `ops.accelerate`. By default, all.
        exclude: Parts or families to leave to torch.
        verify: Compare the first calls of each kind with torch's, on the same tensors.
        compile: Give models' repeated blocks, and their head and loss, to `torch.compile`.
        profile: Time some steps with and without each part, and list the edits that would help.
        output: A folder, in which to write the profile as `profile.html`.
        quiet: Do not print the account on stderr when the block ends.

    Yields:
        The account, which is complete when the block has ended. Its `replaced` counts calls by
        part and name, its `left` by part, name and reason, and `str()` gives what is printed.

    Raises:
        ValueError: For an unknown part, or an `output` that cannot be used.
        AssertionError: With `verify`, from a call that differs by more than rounding.
    """
    from flatout.acceleration.session import Session
    from flatout.acceleration.settings import Settings, split_names

    folder = None if output is None else os.path.abspath(output)  # noqa: PTH100
    settings = Settings(split_names(only), split_names(exclude), verify, compile, profile, folder)
    settings.check()
    session = Session(settings)
    try:
        session.start()
        yield session.account
    finally:
        session.finish()
        if not quiet and session.account.is_worth_printing():
            print(session.account, file=sys.stderr)
    if session.account.differences:  # The program has caught what the call raised.
        raise AssertionError(session.account.differences[0])
