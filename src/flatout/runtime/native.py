"""The machine's C compiler: for Triton's launchers, the CPU's fused loops, and two helpers."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import torch

from flatout.runtime.backend import current_backend
from flatout.runtime.cache import cached
from flatout.runtime.private import triton_cache

C_TYPES = {torch.float32: "float", torch.float64: "double"}

# Without fused multiply-adds, every processor gives the same bits, so unlike replicas agree.
_EXACT = ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
_FAST = ["-O3", "-fopenmp-simd"]
if platform.machine() == "x86_64":  # Every 64-bit Arm has its vector unit by default.
    _FAST += ["-march=native", "-mprefer-vector-width=512"]
_TRIAL = "double trial(double x) { return exp(x); }"


@cached
def build(source: str) -> ctypes.CDLL:
    """C `source`, after `loops.h`, built for this processor and loaded. It leaves no file."""
    text = _header() + source
    with _built(text, [*_EXACT, *_FAST, "-x", "c", "-", "-lm"]) as library:
        return ctypes.CDLL(str(library))


def build_against_torch(source: str, *libraries: str) -> ctypes.PyDLL:
    """C++ `source` that includes torch's headers and Python's, loaded.

    It links to `c10` and to these other `libraries` of torch. That takes seconds, so the result is
    kept in Triton's cache, as its launchers are.
    """
    root = Path(torch.__file__).parent
    flags = ["-O2", "-std=c++20", "-DNDEBUG", f"-I{root}/include", f"-I{_python_headers()}"]
    flags += [f"-I{root}/include/torch/csrc/api/include"]
    flags += ["-x", "c++", "-", f"-L{root}/lib"]
    flags += [f"-l{name}" for name in ("c10", *libraries, "stdc++")]
    builds = (torch.__version__, torch.version.git_version, sys.version, platform.libc_ver())
    key = hashlib.sha256(repr((source, flags, builds, platform.machine())).encode()).hexdigest()
    cache = triton_cache(key)
    if (path := cache.get_file("helper.so")) is None:
        with _built(source, flags) as library:
            path = cache.put(library.read_bytes(), "helper.so")
    return ctypes.PyDLL(path)


@contextlib.contextmanager
def _built(source: str, flags: list[str]) -> Iterator[Path]:
    if not _compiler():
        raise RuntimeError("there is no C compiler")
    with tempfile.TemporaryDirectory(prefix="flatout-") as folder:
        library = Path(folder, "built.so")
        command = [*_compiler(), "-shared", "-fPIC", *flags, "-o", str(library)]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the C compiler failed: {done.stderr.strip()}")
        yield library


@functools.cache
def has_cxx_compiler() -> bool:
    """Slim images often have a C compiler, for Triton, without its C++ half."""
    return bool(_compiler() and any(map(shutil.which, ("g++", "clang++", "c++"))))


def is_chosen() -> bool:
    """Whether work on CPU tensors goes to loops in C, where a feature has them."""
    return current_backend() == "auto" and not why_no_builds()


@functools.cache
def why_no_builds() -> str | None:
    """What keeps `build` from working here, if anything does."""
    if os.name != "posix":
        return "C code is built only on Linux and macOS"
    try:
        build(_TRIAL)
    except (OSError, RuntimeError) as error:  # No headers, say, or nowhere to run a library from.
        return str(error).splitlines()[0]
    return None


def what_triton_lacks() -> str | None:
    """A sentence on what to install, if Triton cannot build its launchers. Slim images lack it."""
    missing = {}
    if not _compiler():
        missing["a C compiler"] = "gcc libc6-dev"
    if not (_python_headers() / "Python.h").exists():
        missing["Python's headers"] = "python{}.{}-dev".format(*sys.version_info)
    if not missing:
        return None
    return (
        f"Triton needs {' and '.join(missing)}, which this machine lacks. On Debian or Ubuntu, run "
        f"`apt-get install {' '.join(missing.values())}`, or else set FLATOUT_BACKEND=reference."
    )


def _python_headers() -> Path:
    return Path(sysconfig.get_config_var("INCLUDEPY"))


def _header() -> str:
    # Threads of our own would compete with torch's, which spin for a while after each of its ops.
    start_team = getattr(ctypes.CDLL(None), "GOMP_parallel", 0)
    address = ctypes.cast(start_team, ctypes.c_void_p).value or 0
    text = resources.files(__package__).joinpath("loops.h").read_text("utf-8")
    return f"#define THREAD_POOL {address}ul\n{text}"


def _compiler() -> list[str]:
    """The command that Triton would choose, or nothing."""
    # Without Apple's tools, its gcc is a stub that opens a window to install them.
    if (
        sys.platform == "darwin"
        and subprocess.run(["xcode-select", "-p"], capture_output=True).returncode
    ):
        return []
    choices = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["gcc"], ["clang"]]
    return next((command for command in choices if shutil.which(command[0])), [])
