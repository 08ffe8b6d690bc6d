"""Kernel launches that skip Triton's per-call argument binding."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.runtime import private
from flatout.runtime.backend import interpreting
from flatout.runtime.compiling import compile_kernel, rehearsing
from flatout.runtime.device import device_facts
from flatout.runtime.native import what_triton_lacks

Grid = tuple[int, ...]
_IS_AMD = torch.version.hip is not None
_TYPE_CODES = {"i32": "i", "i64": "l", "fp32": "f", "fp64": "d"}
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

    __slots__ = ("_aligned", "_compiled", "_fixed", "_grid", "_interpreted", "_kernel")

    def __init__(self, kernel: Any, grid: Grid = (1,), /, **fixed: Any) -> None:
        self._kernel = kernel
        self._grid = _three_axes(grid)
        # Triton's default for fusing a multiply with an add depends on its version.
        self._fixed = {"enable_fp_fusion": True, **fixed}
        self._interpreted = interpreting()
        self._compiled: dict[Hashable, _Loaded] = {}
        self._aligned: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any, grid: Grid | None = None) -> None:
        """Run on the current stream. `grid` replaces the fixed one for this call."""
        axes = self._grid if grid is None else _three_axes(grid)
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
        addresses: tuple[int, ...] = ()
        bits = 0
        for tensor in tensors:
            if tensor is not None:
                address = tensor.data_ptr()
                addresses += (address,)
                bits |= address
        if not (bits & 15 or self._interpreted or rehearsing()):
            if self._aligned is None:
                with torch.cuda.device(tensors[0].device):
                    self._aligned = self._bind(tensors, values)
            if self._aligned:
                device, is_only_device, launch, function, warps, shared, codes, fixed = (
                    self._aligned
                )
                if is_only_device or device == torch.cuda.current_device():
                    stream = private.raw_stream(device)
                    parameters = addresses + values + fixed
                    launch(function, programs, 1, 1, warps, shared, codes, parameters, stream)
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

    def _bind(self, tensors: Sequence[Any], values: tuple[Any, ...]) -> tuple[Any, ...]:
        """What Inductor's C++ launcher needs, which takes 4 µs where Triton's takes 6 or 7.

        The result is empty for a kernel that it cannot launch.
        """
        arguments, device = (*tensors, *values), tensors[0].get_device()
        kernel, trailing = self.compile(*arguments), self._trailing(arguments)
        types, settings = private.kernel_interface(kernel)
        parameters = list(_parameters(types, (*arguments, *trailing)))
        given = sum(tensor is not None for tensor in tensors) + len(values)
        scratch_sizes = [size for name, size in settings.items() if name.endswith("scratch_size")]
        parameters += [("O", None)] * len(scratch_sizes)  # Triton appends a pointer for each.
        is_plain = (
            not _IS_AMD
            and private.inductor_launcher() is not None
            and not any(scratch_sizes)
            and not (settings.get("launch_pdl") or settings.get("launch_cooperative_grid"))
            and settings["num_ctas"] == 1
            and settings["shared"] <= device_facts(tensors[0].device).shared_memory_bytes
            and all(code for code, _ in parameters)
            and all(kind in _TYPE_CODES for kind in types[len(tensors) : len(arguments)])
        )
        if not is_plain:
            return ()
        if (kernel.hash, device) not in _handles:
            _handles[kernel.hash, device] = private.load_binary(kernel, device)
        return (
            device,
            torch.cuda.device_count() == 1,
            private.inductor_launcher(),
            _handles[kernel.hash, device],
            settings["num_warps"],
            settings["shared"],
            "".join(code for code, _ in parameters),
            tuple(value for _, value in parameters[given:]),
        )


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
