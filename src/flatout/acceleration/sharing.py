"""Changes to torch that several open blocks need at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedChange(Generic[T]):
    """Made for its first user, and undone after its last, in whatever order they leave.

    Attributes:
        users: In the order in which they came.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self.users: tuple[T, ...] = ()
        self._change = change
        self._undo = ExitStack()
        self._lock = threading.RLock()

    @contextmanager
    def used_by(self, user: T) -> Iterator[None]:
        with self._lock:
            if not self.users:
                self._undo.enter_context(self._change())
            self.users += (user,)
        try:
            yield
        finally:
            with self._lock:
                self.users = tuple(each for each in self.users if each is not user)
                if not self.users:
                    self._undo.close()
