"""Compiles the kernels that a piece of user code would launch, with no GPU.

The compiler and the interpreter cannot share a process, so the work is done in a child.
"""

import importlib
import inspect
import multiprocessing
import os
import re
import runpy
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import flatout
from flatout.runtime import device
from flatout.runtime.compiling import rehearsing
from support.launches import launching_through

CARDS = {
    75: device.DeviceFacts("T4", (7, 5), 40, 65_536, 4 << 20, 16 << 30),
    80: device.DeviceFacts("A100", (8, 0), 108, 166_912, 40 << 20, 80 << 30),
    86: device.DeviceFacts("A10", (8, 6), 72, 101_376, 6 << 20, 24 << 30),
    90: device.DeviceFacts("H100", (9, 0), 132, 232_448, 50 << 20, 80 << 30),
    100: device.DeviceFacts("B200", (10, 0), 148, 232_448, 126 << 20, 180 << 30),
    120: device.DeviceFacts("RTX 5090", (12, 0), 170, 101_376, 96 << 20, 32 << 30),
    "gfx942": device.DeviceFacts("MI300X", (9, 4), 304, 65_536, 4 << 20, 192 << 30, False),
}


def cards_named(names):
    """Keys of `CARDS`, from "all" or a list such as "sm_75,gfx942". sm_90 is always among them."""
    known = {card if isinstance(card, str) else f"sm_{card}": card for card in CARDS}
    return {90, *(known[name] for name in (known if names == "all" else names.split(",")))}


@dataclass(frozen=True)
class Compiled:
    name: str
    shared_memory_bytes: int
    # The rest is read only for sm_90.
    registers: int | None = None
    spilled_bytes: int | None = None
    ptx: str | None = None

    def __repr__(self):
        return f"<{self.name}: {self.registers} registers, {self.spilled_bytes} bytes spilled>"

    @property
    def has_wide_loads(self):
        return bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.(cg|bulk)", self.ptx))

    @property
    def uses_tensor_cores(self):
        return "wgmma" in self.ptx or "mma.sync" in self.ptx


class Compiler:
    def __init__(self, cards):
        self._cards = cards

    def __enter__(self):
        # One child a card, because launch settings are cached by device.
        context = multiprocessing.get_context("spawn")
        self._children = {
            card: ProcessPoolExecutor(1, context, _pose_as, (card,)) for card in self._cards
        }
        return self

    def __exit__(self, *exception):
        for child in self._children.values():
            child.shutdown()

    def __call__(self, program, *arguments):
        """Run `program(*arguments)` with every launch compiled instead, and return the sm_90 ones.

        `program` is a top-level function that calls Flatout on CPU tensors; `torch.empty` makes
        full-sized ones cheaply. Each kernel must compile for every card and fit its shared memory.
        """
        job = (inspect.getfile(program), program.__name__, arguments)
        pending = {card: child.submit(_compile, *job) for card, child in self._children.items()}
        for card, future in pending.items():
            assert future.result(), "no kernel was launched"
            for kernel in future.result():
                assert kernel.shared_memory_bytes <= CARDS[card].shared_memory_bytes, (
                    f"{kernel.name} needs too much shared memory on the {CARDS[card].name}"
                )
        return pending[90].result()

    def run(self, program):
        """Run `program()` where kernels compile for sm_90, with nothing else replaced."""
        self._children[90].submit(_run, inspect.getfile(program), program.__name__).result()


def _pose_as(card):
    os.environ.pop("TRITON_INTERPRET", None)
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(spec=["get_current_device", "get_current_stream", "get_current_target"])
    driver.get_current_device.return_value = 0
    driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = (
        GPUTarget("cuda", card, 32) if CARDS[card].is_nvidia else GPUTarget("hip", card, 64)
    )
    triton.runtime.driver.set_active(driver)
    device._interpreter_facts = CARDS[card]

    # The kernels must see that this is no interpreter, and `use_kernel` must accept CPU tensors.
    importlib.import_module("flatout.runtime.kernel_helpers")
    importlib.import_module("flatout.runtime.backend").interpreting = lambda: True


def _run(path, name):
    runpy.run_path(path)[name]()


def _compile(path, name, arguments):
    kernels = {}

    def compile_instead(launch, *arguments):
        if not rehearsing():  # What only a rehearsal launches is of no interest.
            kernel = launch.compile(*arguments)
            kernels[kernel.hash] = kernel

    with launching_through(compile_instead), flatout.backend("triton"):
        runpy.run_path(path)[name](*arguments)
    return [_describe(kernel) for kernel in kernels.values()]


def _describe(kernel):
    import triton

    if kernel.metadata.target.arch != 90:
        return Compiled(kernel.name, kernel.metadata.shared)
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, kernel.metadata.shared, registers, stack, kernel.asm["ptx"])
