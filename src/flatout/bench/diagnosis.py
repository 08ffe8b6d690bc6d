"""What `flatout doctor` finds out about this machine."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from flatout.bench.machine import installed_version, resolve_device, versions
from flatout.bench.measuring import one_line
from flatout.bench.monitor import Monitor
from flatout.bench.spot_checks import SPOT_CHECKS, SpotCheck
from flatout.runtime.backend import (
    current_backend,
    interpreting,
    triton_installed,
    use_kernel,
    why_no_kernels,
)
from flatout.runtime.device import device_facts
from flatout.runtime.progress import progress

# Each feature's kernels, whether they need tensor cores, and what runs in their place.
_FEATURES = {
    "optim": ("fused multi-tensor kernels", False, "PyTorch reference"),
    "optim's matrix products": ("tensor-core kernels", True, "PyTorch reference"),
    "sparse_coding": ("tensor-core kernels", True, "PyTorch reference"),
    "embedding": ("tensor-train kernels", True, "PyTorch reference"),
    "ops": ("kernels, or torch's own op where that is as fast", False, "torch's own ops"),
    "padding": ("padded products where they are faster", False, "torch's own products"),
}
_OPTIONAL = {
    "matplotlib": ("plots", "pip install '.[report]'"),
    "jinja2": ("the report page", "pip install '.[report]'"),
    "scikit-learn": ("the estimators and `flatout pad train`", "pip install '.[learn]'"),
    "heavyball": ("the HeavyBall peer in benchmarks", "pip install '.[peers]'"),
    "nvidia-ml-py": ("warnings of throttling in benchmarks", "pip install nvidia-ml-py"),
}


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    advice: str = ""
    broken: bool = False  # Calls will fail or be wrong, rather than just be slower.


def diagnose() -> list[Finding]:
    device = resolve_device(None)
    monitor = Monitor.of(device)
    software = ", ".join(f"{name} {version}" for name, version in versions(monitor).items())
    return [
        Finding("Versions", software),
        *_devices(monitor),
        *_backend(device),
        *_optional_packages(),
    ]


def _devices(monitor: Monitor) -> Iterator[Finding]:
    for index in range(torch.cuda.device_count()):
        card = device_facts(torch.device("cuda", index))
        yield Finding(
            f"cuda:{index}",
            f"{card.name}, capability {card.capability[0]}.{card.capability[1]}, "
            f"{card.multiprocessors} multiprocessors, {card.memory_bytes / 2**30:.0f} GiB",
        )
    if others := monitor.other_processes():
        yield Finding("Other users", f"{others} on this card", "Benchmark on an idle card.")
    if torch.cuda.is_available():
        return
    if torch.version.cuda or torch.version.hip:
        advice = "For kernels, check `nvidia-smi`, the driver's version and CUDA_VISIBLE_DEVICES."
        yield Finding("GPU", "torch finds none", advice)
    else:
        advice = "For kernels, install a CUDA build of torch on a machine with an NVIDIA GPU."
        yield Finding("GPU", "none: this is a CPU build of torch", advice)


def _backend(device: torch.device) -> Iterator[Finding]:
    try:
        use_kernel(torch.empty(0, device=device))
    except ValueError as error:
        yield Finding("Backend", str(error), "Unset FLATOUT_BACKEND.", broken=True)
    else:
        yield from _paths(device)
        yield from _kernels(device)


def _paths(device: torch.device) -> Iterator[Finding]:
    for feature, (on_kernels, tensor_cores, on_reference) in _FEATURES.items():
        if current_backend() != "auto":
            path = on_kernels if current_backend() == "triton" else on_reference
            yield Finding(feature, f"{path}: the backend is set to {current_backend()!r}")
        elif reason := _why_no_kernels(device, tensor_cores):
            yield Finding(feature, f"{on_reference}: {reason}")
        else:
            yield Finding(feature, f"{on_kernels}: tensors on the GPU get them")


def _kernels(device: torch.device) -> Iterator[Finding]:
    if not triton_installed():
        advice = "For kernels, run `pip install triton`. It exists for Linux only."
        yield Finding("Kernels", "not checked: Triton is not installed", advice)
    elif device.type == "cuda" or interpreting():
        with progress("Checking kernels", len(SPOT_CHECKS)) as advance:
            for check in SPOT_CHECKS:
                yield _check_kernels(check, device)
                advance(1)
    else:
        advice = "To check the kernels on the CPU, run `TRITON_INTERPRET=1 flatout doctor`."
        yield Finding("Kernels", "not checked: there is no GPU", advice)


def _why_no_kernels(device: torch.device, tensor_cores: bool) -> str | None:
    if device.type != "cuda":
        return "there is no GPU"
    return why_no_kernels(device.index or 0, tensor_cores)


def _check_kernels(check: SpotCheck, device: torch.device) -> Finding:
    subject = f"Kernels: {check.family}"
    is_asked_for = interpreting() or current_backend() == "triton"
    if not is_asked_for and (reason := _why_no_kernels(device, check.tensor_cores)):
        return Finding(subject, f"not checked: {reason}")
    try:
        error = check.error(device)
    except Exception as failure:
        return Finding(subject, one_line(failure), _kernel_advice(), broken=True)
    if not error <= check.tolerance:
        text = f"WRONG: off by {error:.1e}, where {check.tolerance:g} is allowed"
        advice = "Set FLATOUT_BACKEND=reference, and report this with the versions above."
        return Finding(subject, text, advice, broken=True)
    return Finding(subject, f"right to {error:.0e}, {'interpreted' if interpreting() else device}")


def _kernel_advice() -> str:
    if interpreting():
        return "Triton 3.6's interpreter needs an older NumPy: pip install 'numpy<2.4'."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler and Python's headers: install gcc and python3-dev."
    return (
        "Check that Python's headers are installed and that TRITON_CACHE_DIR is writable, then "
        "reinstall torch with the Triton that it pins. Until then, set FLATOUT_BACKEND=reference."
    )


def _optional_packages() -> Iterator[Finding]:
    for package, (purpose, command) in _OPTIONAL.items():
        version = installed_version(package)
        advice = "" if version else f"For {purpose}, run `{command}`."
        yield Finding(package, version or "not installed", advice)
