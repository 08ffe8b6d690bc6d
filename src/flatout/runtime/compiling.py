"""Keeps a first call short: its kernels compile side by side, and later processes find them fast.

Triton's cache is keyed by a hash of its whole installation, which reads 200 to 400 MB in every
process. So each kernel is entered there a second time, under the sizes and dates of those files.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from flatout.runtime import private

_MOST_THREADS = 8  # Triton's front end is Python, so more would only wait for each other.


class _Builds:
    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._begun: set[str] = set()

    def begin(self, key: str, build: Callable[[], object]) -> None:
        if key not in self._begun:
            self._begun.add(key)
            self._pool.submit(build)  # If it fails, the real launch tries again, and raises.


class _PostponedError(Exception):
    """Leaves Triton's `warmup` before it remembers a kernel that is not there yet."""


_builds: ContextVar[_Builds | None] = ContextVar("flatout_rehearsal", default=None)
rehearsing = _builds.get


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Launches inside it do not run. Their kernels compile side by side, and are ready after it.

    torch's ops do run, on memory that no kernel has filled. So they must write only scratch memory,
    and take no address or decision from what they read.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        token = _builds.set(_Builds(pool))
        try:
            yield
        finally:
            _builds.reset(token)


def compile_kernel(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
    """Triton's compiled kernel for these arguments. In a rehearsal it may be None."""
    with contextlib.suppress(private.UnsupportedVersionError):
        private.replace_compiler(kernel, _find_or_build)
    try:
        return kernel.warmup(*arguments, **keywords)
    except _PostponedError:
        return None


def _find_or_build(source: Any, **settings: Any) -> Any:
    import triton

    try:
        identity = _installation() + private.kernel_identity(source, **settings)
        key = hashlib.sha256(identity.encode()).hexdigest()
        compiled = private.find_kernel(source, key)
    except private.UnsupportedVersionError:
        return triton.compile(source, **settings)
    if compiled is not None:
        return compiled

    def build() -> Any:
        compiled = triton.compile(source, **settings)
        private.enter_kernel(compiled, key)
        return compiled

    if builds := rehearsing():
        builds.begin(key, build)
        raise _PostponedError
    return build()


@functools.cache
def _installation() -> str:
    """It changes whenever a file that Triton's own key covers is written."""
    import triton

    root = Path(triton.__file__).parent
    files = [*root.glob("_C/libtriton.*"), *root.glob("runtime/*.py")]
    files += (
        x for part in ("backends", "compiler", "language") for x in (root / part).rglob("*.py")
    )
    states = ((file, file.stat()) for file in sorted(files))
    marks = [(str(file), x.st_size, x.st_mtime_ns, x.st_ctime_ns) for file, x in states]
    return f"{triton.__version__} {marks}"
