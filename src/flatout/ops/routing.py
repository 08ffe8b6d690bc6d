"""The way from a public function to a launch, or else to torch, which is the same in every family.

1. A CPU tensor goes straight to torch, and `recall` repeats a call that has run before. On small
   tensors there is time for nothing more. Ops with more arguments are `attempted` instead.
2. The family's cached planner gives a plan for the layouts, or None for a call that is invalid,
   that no kernel covers, or that eager does as well.
3. The plan runs: through `remember` into new tensors, or through `Plan.execute` into an `out`.
   A call that needs gradients goes through the family's autograd function, or `KernelMode`.
4. `fall_back` gives any other call to torch, which also raises the errors.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flatout.ops.layout import Layout, describe
from flatout.runtime.backend import Backend, backend, current_backend
from flatout.runtime.checks import KERNEL_FLOATS, wrap_dim
from flatout.runtime.dispatch import PLAIN_TYPES, EagerMode, is_ordinary
from flatout.runtime.gates import Replacements
from flatout.runtime.memo import CallMemo
from flatout.runtime.private import is_in_functorch
from flatout.runtime.tapes import taped

KERNEL_DTYPES = frozenset(
    (*KERNEL_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
)

_P = ParamSpec("_P")
_T = TypeVar("_T")

_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
_UNCHANGED = nullcontext()
CALLS = CallMemo()
recall, remember = CALLS.recall, CALLS.remember


def is_traceable(tensor: object) -> bool:
    """`is_ordinary`, as far as `torch.compile` can tell."""
    return type(tensor) in PLAIN_TYPES and not is_in_functorch()


def is_for_the_cpu(tensor: object) -> bool:
    """Whether torch gets the call whatever its other arguments, so that they need no look."""
    return type(tensor) in PLAIN_TYPES and tensor.is_cpu and current_backend() != "triton"  # type: ignore[attr-defined]


def attempted(attempt: Callable[..., _T], input: Any, *arguments: Any) -> _T | None:
    """`attempt(input, *arguments)`, from a tape once it has one. None leaves the call to torch."""
    if type(input) not in PLAIN_TYPES or is_compiling() or is_for_the_cpu(input):
        return None
    return taped(attempt.__name__, attempt, input, *arguments)


def has_at_least(fewest: int, tensor: Tensor) -> bool:
    """Whether `tensor` is large enough for a kernel. For the `triton` backend, any is."""
    return tensor.numel() >= fewest or current_backend() == "triton"


def needs_grad(*values: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )


def plain_dim(dim: object, tensor: Tensor) -> int:
    """`dim` counted from the front. As in torch, it may be a NumPy integer or a tensor of one."""
    return wrap_dim("dim", operator.index(dim) if isinstance(dim, Tensor) else dim, tensor.ndim)


def takes_aliases(op: Callable[_P, _T]) -> Callable[_P, _T]:
    """Lets `op` take the keywords that torch has for `dim` and `keepdim`."""
    aliases = _ALIASES | ({"other": "dim"} if op.__name__ in ("max", "min") else {})

    def with_aliases(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        for alias in aliases if kwargs else ():
            if alias in kwargs:
                if aliases[alias] in kwargs:
                    raise TypeError(f"{op.__name__} got {alias} and {aliases[alias]}; give one")
                kwargs[aliases[alias]] = kwargs.pop(alias)
        return op(*args, **kwargs)

    # `torch.compile` limits the recompiles of each code object, so the ops must not share one.
    with_aliases.__code__ = with_aliases.__code__.replace(co_name=op.__name__)
    return functools.wraps(op)(with_aliases)


def fall_back(function: Callable[..., Any], *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Let torch do the call, or raise its error. The `triton` backend allows only the error."""
    if not is_compiling() and current_backend() == "triton":
        result = function(*args, **kwargs)
        if isinstance(args[0], Tensor) and args[0].numel() and _first(result).numel():
            # RuntimeError is torch's type for an `out` that does not fit.
            raise (ValueError if out is None else RuntimeError)(
                f"backend 'triton' has no kernel for these arguments of {function.__name__}; "
                "use 'auto'"
            )
    return function(*args, **kwargs) if out is None else function(*args, **kwargs, out=out)


def _first(result: Tensor | Sequence[Tensor]) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


class KernelMode(EagerMode):
    """Runs kernels for the ATen ops called inside it, below torch's own autograd and autocast."""

    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        attempt = self._replacements.get(func.name().removeprefix("aten::"))
        if attempt is None:
            return func(*args, **kwargs)
        result = attempt(*args, **kwargs)
        return fall_back(func, *args, **kwargs) if result is None else result


def backend_to_save() -> Backend | None:
    """For `forward` to keep, since autograd's threads do not inherit the backend."""
    return None if is_compiling() else current_backend()


def saved_backend(name: Backend | None) -> AbstractContextManager[None]:
    is_in_force = name is None or (name == "auto" and current_backend() == "auto")
    return _UNCHANGED if is_in_force else backend(name)  # type: ignore[arg-type]


class Plan:
    """Launches prepared for given layouts. This is the base of those whose ops take `out=`."""

    run: Callable[..., None]  # Takes the inputs, and then one tensor for each of the results.

    def __init__(self, *results: Layout) -> None:
        self.results = results
        self.allocators = [result.allocator() for result in results]

    def as_function(self, kind: Callable[..., Any] | None) -> Callable[[Tensor], Any]:
        """This as a function of one tensor. It returns one tensor, or a pair made into a `kind`."""
        run, allocate, allocate_indices = self.run, self.allocators[0], self.allocators[-1]

        def single(source: Tensor) -> Tensor:
            target = allocate()
            run(source, target)
            return target

        def pair(source: Tensor) -> Any:
            target, indices = allocate(), allocate_indices()
            run(source, target, indices)
            return kind and kind((target, indices))

        return single if kind is None else pair

    def execute(
        self, inputs: Sequence[Any], out: Any = None, *, in_place: bool = False
    ) -> list[Tensor] | None:
        """Run, and return the results, or None if torch must deal with this `out`.

        `in_place` says that the kernel may write over an input with the result's own layout.
        """
        if out is None:
            targets = [allocate() for allocate in self.allocators]
            self.run(*inputs, *targets)
            return targets

        outs = list(out) if isinstance(out, tuple | list) and len(self.results) > 1 else [out]
        sources = [each for each in inputs if isinstance(each, Tensor)]
        if len(outs) != len(self.results) or not all(
            _can_receive(each, result, sources)
            for each, result in zip(outs, self.results, strict=True)
        ):
            return None
        targets = []
        for each, result, allocate in zip(outs, self.results, self.allocators, strict=True):
            if each.shape != result.shape:
                each.resize_(result.shape).as_strided_(result.shape, result.strides)
            is_free = in_place or not any(share_memory(each, source) for source in sources)
            targets.append(each if is_free and each.stride() == result.strides else allocate())
        self.run(*inputs, *targets)
        for each, target in zip(outs, targets, strict=True):
            if each is target:
                torch.autograd.graph.increment_version(each)
            else:
                each.copy_(target)
        return outs


def _can_receive(out: Any, result: Layout, sources: Sequence[Tensor]) -> bool:
    """Whether torch would write `result` to `out` with no cast, warning or error."""
    return (
        is_ordinary(out)
        and (out.dtype, out.device) == (result.dtype, result.device)
        and (out.shape == result.shape or not out.numel())
        and all(stride or size < 2 for size, stride in zip(out.shape, out.stride(), strict=True))
        and not needs_grad(out)
        and (not out.is_inference() or torch.is_inference_mode_enabled())
        and all(
            (out.data_ptr(), describe(out)) == (source.data_ptr(), describe(source))
            for source in sources
            if share_memory(out, source)
        )
    )


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether their storages overlap, as two do that wrap one buffer."""
    one, other = first.untyped_storage(), second.untyped_storage()
    ends = (one.data_ptr() + one.nbytes(), other.data_ptr() + other.nbytes())
    return max(one.data_ptr(), other.data_ptr()) < min(ends)
