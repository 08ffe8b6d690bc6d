"""What a run is measured on: the device, the software, the ceilings, and what disturbs them."""

import contextlib
import datetime
import functools
import importlib.metadata
import platform
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import flatout
from flatout.bench.results import Ceilings, Environment
from flatout.runtime.backend import interpreting, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.device import device_facts
from flatout.runtime.timing import DeviceTimer, call_time

# Bits of NVML's clock event reasons. The others, such as being idle, do not spoil a measurement.
_THROTTLES = {
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "its power brake",
}


class Monitor:
    """Watches a card for throttling and for other users. It only reads: nothing is ever set.

    It does nothing off NVIDIA cards, or without nvidia-ml-py.
    """

    def __init__(self, nvml: Any = None, handle: Any = None) -> None:
        self._nvml = nvml
        self._handle = handle

    @staticmethod
    def of(device: torch.device) -> "Monitor":
        if device.type != "cuda":
            return Monitor()
        try:
            import pynvml
        except ImportError:
            return Monitor()
        try:
            pynvml.nvmlInit()
            # CUDA and NVML number cards differently.
            uuid = torch.cuda.get_device_properties(device).uuid
            return Monitor(pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
        except pynvml.NVMLError:
            return Monitor()

    @property
    def driver_version(self) -> str | None:
        return None if self._nvml is None else str(self._nvml.nvmlSystemGetDriverVersion())

    def other_processes(self) -> int:
        # Containers renumber processes, so ours is told apart only by the count.
        return max(len(self._read("nvmlDeviceGetComputeRunningProcesses") or ()) - 1, 0)

    def cool_down(self) -> None:
        """Wait up to 2 s for throttling to end: a burst of matmuls sets it off for about 1 s."""
        deadline = time.monotonic() + 2
        while self._throttles() and time.monotonic() < deadline:
            time.sleep(0.05)

    @contextlib.contextmanager
    def watching(self, warnings: list[str]) -> Iterator[Callable[[], None]]:
        """Yield a function that takes a reading. What the readings show is added to `warnings`."""
        causes: list[set[str]] = []
        yield lambda: causes.append(self._throttles())

        if throttled := sum(map(bool, causes)):
            named = " and ".join(sorted(set().union(*causes)))
            warnings.append(
                f"the card was slowed by {named} in {throttled} of {len(causes)} rounds"
            )
        if others := self.other_processes():
            warnings.append(f"other processes were using the card: {others}")

    def _throttles(self) -> set[str]:
        mask = self._read("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        return {cause for bit, cause in _THROTTLES.items() if mask & bit}

    def _read(self, query: str) -> Any:
        if self._nvml is None:
            return None
        try:
            return getattr(self._nvml, query)(self._handle)
        except self._nvml.NVMLError:  # Not every card answers every query.
            return None


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        return device if device.index is not None else torch.device(torch.cuda.current_device())
    if device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_available()):
        return torch.device(device.type)
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["mps"] * torch.backends.mps.is_available()
    raise ValueError(f"device is {str(name)!r}; this machine has {', '.join(present)}")


def describe(device: torch.device, monitor: Monitor) -> Environment:
    is_cuda = device.type == "cuda"
    kernels = "interpreter" if interpreting() else "triton"
    return Environment(
        device=device.type,
        card=device_facts(device).name if is_cuda else _processor_name(),
        path=kernels if use_kernel(torch.empty(0, device=device)) else "reference",
        versions=versions(monitor),
        commit=_commit(),
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        float32_matmul_precision=torch.backends.cuda.matmul.fp32_precision,
        l2_bytes=device_facts(device).l2_bytes if is_cuda else None,
    )


def versions(monitor: Monitor) -> dict[str, str]:
    found = {
        "flatout": flatout.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": installed_version("triton"),
        "cuda": torch.version.cuda,
        "driver": monitor.driver_version,
    }
    return {name: str(version) for name, version in found.items() if version}


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@cached
def measure_ceilings(device: torch.device) -> Ceilings:
    """The memory and matmul rates that plain PyTorch reaches at its best, on random data.

    They are from an in-place multiply over 1 GiB and a bf16 product of 8192³; off CUDA, from
    128 MiB and fp32 768³.
    """
    is_cuda = device.type == "cuda"
    generator = torch.Generator(device).manual_seed(0)
    free = torch.cuda.mem_get_info(device)[0] if is_cuda else 0
    length = min(1 << 30, free // 4) // 4 if is_cuda else 1 << 25
    values = torch.rand(length, device=device, generator=generator)
    # An in-place multiply reads and writes each byte once. copy_ is slower inside a graph.
    bandwidth = 2 * values.nbytes / _seconds(functools.partial(values.mul_, 1.0001), device)

    side, dtype = (8192, torch.bfloat16) if is_cuda else (768, torch.float32)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype, generator=generator)
    rate = 2 * side**3 / _seconds(lambda: left @ right, device)

    floor = _seconds(values[:1].zero_, device, calls=1) if is_cuda else None
    return Ceilings(bytes_per_second=bandwidth, flops_per_second=rate, timer_floor=floor)


def _seconds(work: Callable[[], object], device: torch.device, calls: int = 4) -> float:
    work()
    if device.type != "cuda":
        return min(call_time(work, device) for _ in range(3))
    timer = DeviceTimer(work, device, calls)
    return min(timer() for _ in range(7))  # A disturbed ceiling would flatter every candidate.


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _commit() -> str | None:
    """The commit of the repository that the command runs in, marked if it has changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
