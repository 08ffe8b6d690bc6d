"""Kernel launches that skip Triton's per-call argument binding."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flatout.runtime import helper, private
from flatout.runtime.backend import interpreting
from flatout.runtime.compiling import compile_kernel, rehearsing
from flatout.runtime.device import device_facts
from flatout.runtime.dispatch import recording
from flatout.runtime.native import what_triton_lacks

Grid = tuple[int, ...]
_IS_AMD = torch.version.hip is not None
_TYPE_CODES = {"i32": "i", "i64": "l", "fp32": "f", "fp64": "d"}
_WORDS = {"O": "Q", "i": "q", "l": "q", "f": "f4x", "d": "d"}  # For `struct`, by type code.
# Takes tensors, values and a count of programs. Returns False if Triton must make the launch.
_Direct = Callable[[Sequence[Any], tuple[Any, ...], int], bool]
# A compiled kernel, its launcher, its handle, and the arguments before and after a call's own.
# Triton unloads a kernel that is collected, so a handle is never kept without its kernel.
_Loaded = tuple[Any, Any, int, tuple[Any, ...], tuple[Any, ...]]
_handles: dict[tuple[str, int], int] = {}  # By a kernel's hash and its device. None is unloaded.


class Launch:
    """A kernel with its grid and its fixed arguments, to be built once and called often.

    Keywords give what never changes: sizes, strides, constexprs and compiler options such as
    `num_warps`. A call gives the kernel's leading parameters: tensors, numbers, `None`, tensor
    descriptors, or tuples of these. The first is a tensor on the device to run on.

        launch = Launch(scale_kernel, (ceil_div(length, 1024),), length=length, BLOCK=1024)
        launch(source, target, 2.0)

    Build launches in a `cached` function of whatever the keywords come from.
    """

    __slots__ = ("_compiled", "_direct", "_fixed", "_grid", "_interpreted", "_kernel")

    def __init__(self, kernel: Any, grid: Grid = (1,), /, **fixed: Any) -> None:
        self._kernel = kernel
        self._grid = _three_axes(grid)
        # Triton's default for fusing a multiply with an add depends on its version.
        self._fixed = {"enable_fp_fusion": True, **fixed}
        self._interpreted = interpreting()
        self._compiled: dict[Hashable, _Loaded] = {}
        self._direct: _Direct | Literal[False] | None = None

    def __call__(self, *arguments: Any, grid: Grid | None = None) -> None:
        """Run on the current stream. `grid` replaces the fixed one for this call."""
        axes = self._grid if grid is None else _three_axes(grid)
        if (recorder := recording()) is not None:
            recorder.note_launch(*self._for_tape(axes, arguments))
        if self._interpreted:
            if not rehearsing():
                self._interpret(axes, arguments)
            return
        device = arguments[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(*arguments, grid=grid)
            return
        if rehearsing():
            self.compile(*arguments)
            return

        traits: list[Hashable] = [device]
        values = _lower(arguments, traits)
        key = tuple(traits)
        entry = self._compiled.get(key)
        if entry is None:
            entry = self._compiled[key] = self._load(arguments)
        _, run, function, metadata, trailing = entry
        stream = private.raw_stream(device)
        run(*axes, stream, function, *metadata, *values, *trailing)

    def run(self, tensors: Sequence[Any], *values: Any, programs: int | None = None) -> None:
        """A cheaper call on a one-axis grid, for a caller who vouches for the arguments.

        Each call has tensors of the same dtypes on the same device, with `None` in the same places,
        and then only values that the kernel does not specialise on. So only alignment is looked at.
        `programs` replaces the fixed grid for this call.
        """
        if programs is None:
            programs = self._grid[0]
        if not (self._interpreted or rehearsing() or recording()):
            if self._direct is None:
                self._bind(tensors, values)
            if self._direct and self._direct(tensors, values, programs):
                return
        self(*tensors, *values, grid=(programs,))

    def compile(self, *arguments: Any) -> Any:
        """Triton's compiled kernel for these arguments, without running it."""
        with _saying_what_to_install():
            return compile_kernel(self._kernel, *arguments, grid=self._grid, **self._fixed)

    def _load(self, arguments: Sequence[Any]) -> _Loaded:
        compiled = self.compile(*arguments)
        with _saying_what_to_install():
            return compiled, *private.load_kernel(compiled), self._trailing(arguments)

    def _trailing(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        defaults = list(private.kernel_defaults(self._kernel).items())[len(arguments) :]
        return tuple(self._fixed.get(name, default) for name, default in defaults)

    def _interpret(self, axes: Grid, arguments: Sequence[Any]) -> None:
        import numpy

        with numpy.errstate(all="ignore"):  # A GPU makes its NaNs and infinities in silence.
            self._kernel[axes](*arguments, **self._fixed)

    def _bind(self, tensors: Sequence[Any], values: tuple[Any, ...]) -> None:
        """Find out, from a call with aligned tensors, whether Triton's launcher can be spared."""
        present = [tensor for tensor in tensors if tensor is not None]
        if any(tensor.data_ptr() & 15 for tensor in present):
            return
        arguments, given = (*tensors, *values), len(present) + len(values)
        self._direct = False
        if binary := self._binary(arguments):
            has_fixed_tensors = any(isinstance(x, Tensor) for _, x in binary.parameters[given:])
            kinds = binary.types[len(tensors) : len(arguments)]
            if not has_fixed_tensors and all(kind in _TYPE_CODES for kind in kinds):
                self._direct = _direct_launcher(binary, tensors[0].get_device(), given)

    def _for_tape(self, axes: Grid, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The arguments of `Recorder.note_launch`."""
        binary = None if self._interpreted or 0 in axes else self._binary(arguments)
        if binary is None:
            return None, []
        settings = (binary.function, *axes, 32 * binary.warps, binary.shared_bytes)
        return settings, [
            value if isinstance(value, Tensor) else struct.unpack("q", _word(code, value))[0]
            for code, value in binary.parameters
        ]

    def _binary(self, arguments: Sequence[Any]) -> "_Binary | None":
        """The kernel for these arguments, loaded, unless only Triton can launch it."""
        device = arguments[0].device
        with torch.cuda.device(device):
            kernel = self.compile(*arguments)
            types, settings = private.kernel_interface(kernel)
            parameters = list(_parameters(types, (*arguments, *self._trailing(arguments))))
            scratch = [size for name, size in settings.items() if name.endswith("scratch_size")]
            parameters += [("O", None)] * len(scratch)  # Triton appends a pointer for each.
            is_plain = (
                not _IS_AMD
                and private.inductor_launcher() is not None
                and not any(scratch)
                and not (settings.get("launch_pdl") or settings.get("launch_cooperative_grid"))
                and settings["num_ctas"] == 1
                and settings["shared"] <= device_facts(device).shared_memory_bytes
                and all(code for code, _ in parameters)
            )
            if not is_plain:
                return None
            key = (kernel.hash, arguments[0].get_device())
            if key not in _handles:
                _handles[key] = private.load_binary(kernel, key[1])
        return _Binary(_handles[key], settings["num_warps"], settings["shared"], types, parameters)


class _Binary(NamedTuple):
    function: int
    warps: int
    shared_bytes: int
    types: tuple[Any, ...]
    parameters: list[tuple[str, Any]]  # A type code and a value for each.


def _word(code: str, value: Any) -> bytes:
    return bytes(8) if value is None else struct.pack(_WORDS[code], value)


def _direct_launcher(binary: _Binary, device: int, given: int) -> _Direct:
    """Launches through the helper, or else through Inductor's launcher: both are in C++."""
    function, warps, shared, _, parameters = binary
    codes = "".join(code for code, _ in parameters)
    fixed = tuple(value for _, value in parameters[given:])
    is_only_device = torch.cuda.device_count() == 1
    inductor_launcher: Any = private.inductor_launcher()
    raw_stream = private.raw_stream

    # As `struct Kernel` in `helper.cpp`.
    packed = struct.pack("6Q", _driver_launcher(), function, 32 * warps, shared, given, len(codes))
    packed += bytes(8 * given)
    packed += b"".join(_word(*each) for each in parameters[given:]) + codes.encode()
    helper.request()

    def launch(tensors: Sequence[Any], values: tuple[Any, ...], programs: int) -> bool:
        if not (is_only_device or device == torch.cuda.current_device()):
            return False
        stream, native = raw_stream(device), helper.loaded
        if native and native.launch(packed, tensors, values, programs, stream):
            return True
        addresses: tuple[int, ...] = ()
        for tensor in tensors:
            if tensor is not None:
                addresses += (address := tensor.data_ptr(),)
                if address & 15:
                    return False
        words = addresses + values + fixed
        inductor_launcher(function, programs, 1, 1, warps, shared, codes, words, stream)
        return True

    return launch


@functools.cache
def _driver_launcher() -> int:
    """The address of `cuLaunchKernel`."""
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value or 0


@contextlib.contextmanager
def _saying_what_to_install() -> Iterator[None]:
    """Only after a failure, since what is in Triton's cache needs no compiler."""
    try:
        yield
    except Exception as error:
        if advice := what_triton_lacks():
            raise RuntimeError(advice) from error
        raise


def _parameters(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
    """The launcher's code, if it has one, and the value of each parameter of a compiled kernel."""
    if isinstance(types, tuple):
        for kind, value in zip(types, values, strict=True):
            yield from _parameters(kind, value)
    elif types != "constexpr":
        yield "O" if types.startswith("*") else _TYPE_CODES.get(types, ""), values


def _three_axes(grid: Grid) -> Grid:
    return (*grid, 1, 1)[:3]


def _lower(arguments: Sequence[Any], traits: list[Hashable]) -> list[Any]:
    """The values to pass. Whatever Triton specialises a kernel on is appended to `traits`."""
    values = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            # An address spares the launcher from asking the driver about the tensor.
            address = argument.data_ptr()
            traits += (argument.dtype, not address & 15)
            if _IS_AMD:  # There, offsets into a storage of under 2 GB are 32-bit.
                traits.append(argument.untyped_storage().nbytes() < 2**31)
            values.append(address)
            continue
        kind = type(argument)
        if kind is int:
            traits += (argument == 1, not argument & 15, -(2**31) <= argument < 2**31)
            traits.append(argument < 2**63)
        elif kind is float or kind is bool or argument is None:
            traits.append(kind.__name__)
        elif isinstance(argument, tuple):
            traits.append((len(argument),))
            argument = tuple(_lower(argument, traits))
        elif hasattr(argument, "block_shape"):
            traits.append((argument.base.dtype, *argument.block_shape))
        else:
            raise TypeError(f"a kernel cannot take a {kind.__name__}")
        values.append(argument)
    return values
