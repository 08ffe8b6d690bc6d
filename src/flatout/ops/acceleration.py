"""Putting the kernels in the place of torch's own, in its dispatcher."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from flatout.ops import differentiable
from flatout.ops.elementwise import api as elementwise
from flatout.ops.elementwise import copying
from flatout.ops.indexing import api as indexing
from flatout.ops.normalization import api as normalization
from flatout.ops.reduction import api as reduction
from flatout.ops.resizing import api as resizing
from flatout.ops.sampling import api as sampling
from flatout.ops.scan import api as scan
from flatout.ops.scatter import api as scatter
from flatout.ops.selection import api as selection
from flatout.ops.softmaxes import api as softmaxes
from flatout.runtime import private
from flatout.runtime.backend import current_backend, interpreting, triton_installed
from flatout.runtime.checks import check_choice
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.gates import Dense, Gate, gate_site

_FAMILIES = {
    "scan": scan.REPLACEMENTS,
    "reduction": reduction.REPLACEMENTS,
    "elementwise": elementwise.REPLACEMENTS,
    "index": indexing.REPLACEMENTS,
    "grid_sample": sampling.REPLACEMENTS,
    "copy": copying.REPLACEMENTS,
    "selection": selection.REPLACEMENTS,
    "scatter": scatter.REPLACEMENTS,
    "softmax": softmaxes.COMPOSITES,
    "normalization": normalization.COMPOSITES,
    "interpolate": resizing.COMPOSITES,
}
# These take the whole of an op that torch would cut into several, and bring their own gradients.
_ABOVE_AUTOGRAD = ("softmax", "normalization", "interpolate")
# Each stops only calls that its family would hand back. The other families hand back few.
_GATES = {
    "reduction": Gate(reduction.FEWEST_ELEMENTS),
    "elementwise": Gate(elementwise.FEWEST_ELEMENTS, Dense.IF_MIXED),
    "copy": Gate(copying.FEWEST_ELEMENTS, Dense.IF_WIDENING),
    "selection": Gate(selection.FEWEST_ELEMENTS),
    "scatter": Gate(scatter.FEWEST_ELEMENTS),
    "softmax": Gate(differentiable.FEWEST_ELEMENTS),
    "normalization": Gate(differentiable.FEWEST_ELEMENTS),
}

# A number that torch has wrapped in a tensor reaches Python unwrapped.
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_lock = threading.Lock()
_open_blocks: Counter[str] = Counter()
_registrations: dict[str, ExitStack] = {}


@contextmanager
def accelerate(*families: str) -> Iterator[None]:
    """Make torch's own calls on CUDA tensors reach the kernels that win, inside a `with` block.

    The kernels are registered in torch's dispatcher, so functions, methods, modules, operators and
    backward passes all reach them. In-place and `out=` forms are not replaced, but for `copy_` and
    `index_add_`. This holds on every thread. Blocks may nest, and the last one to end restores
    torch's kernels.

    Small calls, and dense ones that torch does as well, go straight to torch, by a filter in C++
    that takes some seconds to build on a machine's first use. It is left out if the backend is
    `"triton"` when the block begins.

    Args:
        *families: Any of `"scan"`, `"reduction"`, `"elementwise"`, `"index"`, `"grid_sample"`,
            `"copy"`, `"selection"`, `"scatter"`, `"softmax"`, `"normalization"` and
            `"interpolate"`. By default all are replaced.

    Raises:
        ValueError: For an unknown family.
    """
    for family in families:
        check_choice("family", family, _FAMILIES)
    with ExitStack() as stack:
        for family in families or _FAMILIES:
            stack.enter_context(_replaced(family))
        yield


@contextmanager
def _replaced(family: str) -> Iterator[None]:
    with _lock:
        if not _open_blocks[family]:
            _registrations[family] = _register(family)
        _open_blocks[family] += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks[family] -= 1
            if not _open_blocks[family]:
                _registrations.pop(family).close()


def _register(family: str) -> ExitStack:
    """Closing the result restores torch's kernels."""
    device = "CPU" if interpreting() else "CUDA"
    all_keys = [device, f"Autograd{device}"] if family in _ABOVE_AUTOGRAD else [device]
    library = torch.library.Library("aten", "IMPL")
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in _FAMILIES[family]:
            undo.callback(private.forget_dispatch, overload)
        undo.callback(private.unregister, library)
        for overload, attempt in _FAMILIES[family].items():
            keys = [key for key in all_keys if private.has_aten_kernel(f"aten::{overload}", key)]
            gate = _gate_for(family, overload)
            # Take torch's kernels first, since a replacement hides them for both keys.
            kernels = {key: _with_fallback(overload, key, attempt) for key in keys}
            sites = [(undo.enter_context(gate_site(overload, key)), gate) for key in keys if gate]
            for key, kernel in kernels.items():
                library.impl(overload, kernel, key, with_keyset=True)
            for add, each in sites:
                add(each)
        return undo.pop_all()


def _gate_for(family: str, overload: str) -> Gate | None:
    has_kernels = triton_installed() and (interpreting() or torch.cuda.device_count())
    gate = _GATES.get(family) if has_kernels and current_backend() != "triton" else None
    if gate and overload in elementwise.COSTLY:
        return Gate(gate.fewest)
    return gate


def _with_fallback(overload: str, key: str, attempt: Callable[..., Any]) -> Callable[..., Any]:
    original = torch.library.get_kernel(f"aten::{overload}", key)
    name = overload.partition(".")[0]

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        result = attempt(*args, **kwargs) if is_ordinary(args[0]) else None
        if result is not None:
            return result
        if name in elementwise.TAKES_NUMBERS and not all(isinstance(arg, Tensor) for arg in args):
            return _with_number(name, *args, **kwargs)
        if name == "copy_" and not isinstance(args[1], Tensor):
            dtype = _WIDEST[type(args[1])]
            args = (args[0], torch.tensor(args[1], dtype=dtype, device="cpu"), *args[2:])
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _with_number(name: str, first: Any, second: Any, **options: Any) -> Tensor:
    """A saved kernel takes no Python number for a tensor. The op's `out=` form does."""
    dtype = elementwise.result_dtype(name, first, second)
    device = next((each.device for each in (first, second) if isinstance(each, Tensor)), "cpu")
    out = torch.empty(0, dtype=dtype, device=device)
    return getattr(torch, name)(first, second, **options, out=out)
