"""The parts of one `accelerate` block or `flatout run`, which are switched on and off by name."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from flatout.acceleration import clipping, dispatcher, layers, optimizers
from flatout.acceleration.account import Account
from flatout.acceleration.compiling import Compiler
from flatout.acceleration.settings import Settings
from flatout.acceleration.verifying import Verifier
from flatout.runtime.private import UnsupportedVersionError


class Session:
    """Switch parts only while no backward pass is running."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.account = account = Account()
        verifier = Verifier(account) if settings.verify else None
        self._parts: dict[str, Callable[[], AbstractContextManager[None]]] = {
            "optimizer": functools.partial(optimizers.replaced, account, verifier),
            "clipping": functools.partial(clipping.replaced, account, verifier),
            "padding": functools.partial(dispatcher.padded_products, account, verifier),
            "ops": functools.partial(dispatcher.replaced_ops, account, verifier, settings),
            "layers": functools.partial(layers.replaced, account, verifier),
            "compile": Compiler(account, pads="padding" in settings.parts()).compiling,
        }
        self._on: dict[str, ExitStack] = {}
        self._profiling = ExitStack()

    def start(self) -> None:
        if self.settings.profile:
            from flatout.acceleration.profiling import Profiler

            profiler = Profiler(self.settings, self.account, self.switch)
            self._profiling.enter_context(profiler.watching())
        self.switch(self.settings.parts())

    def finish(self) -> None:
        self.switch(())
        self._profiling.close()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The parts, for a while. What has been compiled or planned serves the next time too."""
        try:
            self.switch(self.settings.parts())
            yield
        finally:
            self.switch(())

    def switch(self, parts: Collection[str]) -> None:
        """Have exactly these on."""
        for part in [part for part in reversed(self._on) if part not in parts]:
            self._on.pop(part).close()
        for part in [part for part in parts if part not in self._on]:
            self._on[part] = ExitStack()
            try:
                self._on[part].enter_context(self._parts[part]())
            except UnsupportedVersionError as error:
                self.account.notes[part] = str(error)
