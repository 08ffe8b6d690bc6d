"""Comparing the first calls of each kind with torch's, on copies of the program's own tensors."""

from __future__ import annotations

import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flatout.acceleration.account import Account
from flatout.acceleration.sharing import SharedChange
from flatout.runtime import gates, private
from flatout.runtime.backend import backend
from flatout.runtime.device import is_capturing
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.integers import span

if TYPE_CHECKING:
    from flatout.acceleration.shadow import Shadow

_CALLS_OF_A_KIND = 2
_CHUNK = 2**24
# One wrong element hides in the norm of a large tensor, so the worst has a bound of its own.
_WORST_ELEMENT_ALLOWANCE = 8
_TIMES_TORCHS_ERROR = 4
_TF32_EPSILON = 2.0**-10
_NEWTON_SCHULZ_TOLERANCE = 0.1  # Of Muon's update, which both sides compute in bfloat16.
_PRODUCTS = ("mm", "addmm", "bmm")
_SELECTIONS = ("topk", "kthvalue", "median", "nanmedian")  # Among ties, any index is right.


class Verifier:
    """A call that differs is entered in the account, and raises `AssertionError`."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._calls: Counter[Hashable] = Counter()
        self._watching: SharedChange[object] = SharedChange(self._watch)

    def watching_ops(self) -> AbstractContextManager[None]:
        return self._watching.used_by(object())

    def step(self, shadow: Shadow, optimizer: Optimizer, kind: str) -> str | None:
        """`shadow.step`. To spare memory, one parameter of each layout in each group is checked."""
        from flatout.optim.executor.shards import local

        if not self._is_due((kind, id(shadow))):
            return shadow.step(optimizer)
        samples = [
            list({_layout(local(x)): x for x in group["params"] if x.grad is not None}.values())
            for group in optimizer.param_groups
        ]
        params = [param for sample in samples for param in sample]
        twins = [_twin(optimizer, kind, samples, widen) for widen in (False, True)]
        starts = [local(param).detach().clone() for param in params] if kind == "Muon" else []
        if refusal := shadow.step(optimizer):
            return refusal

        def outcome(owner: Optimizer, stepped: list[Tensor]) -> list[Tensor]:
            entries = [owner.state.get(param, {}) for param in stepped]
            state = [x[name] for x in entries for name in sorted(x) if isinstance(x[name], Tensor)]
            return [local(tensor).detach() for tensor in (*stepped, *state)]

        def step_twin(twin: Optimizer) -> list[Tensor]:
            inspect.unwrap(type(twin).step)(twin)
            return outcome(twin, [x for group in twin.param_groups for x in group["params"]])

        ours, theirs = outcome(optimizer, params), step_twin(twins[0])
        slack = [0.0] * len(ours)
        for index, start in enumerate(starts):
            slack[index] = _NEWTON_SCHULZ_TOLERANCE * _error(start, theirs[index])
        name = type(optimizer).__name__
        self._judge("optimizer", name, ours, theirs, lambda: step_twin(twins[1]), slack)
        return None

    def clip(
        self, with_kernels: Callable[..., Any], grads: list[Tensor], *settings: Any
    ) -> Tensor | str:
        """`with_kernels(grads, *settings)`. The norm and a gradient of each layout are checked."""
        if not (
            grads
            and all(map(is_ordinary, grads))
            and not is_capturing(grads[0].device)
            and self._is_due((len(grads), _layout(grads[0]), settings[1]))
        ):
            return with_kernels(grads, *settings)
        max_norm, order, _ = settings
        sample = list({_layout(grad): grad for grad in grads}.values())
        before = [grad.clone() for grad in sample]
        their_norm = torch.nn.utils.get_total_norm(grads, order)
        exact_norms = [
            torch.linalg.vector_norm(x, order, dtype=torch.float64) for x in grads if x.numel()
        ]
        if isinstance(norm := with_kernels(grads, *settings), str):
            return norm

        def scaled(total: Tensor, widen: bool) -> list[Tensor]:
            holders = [_with_grad(grad, grad, widen) for grad in before]
            torch.nn.utils.clip_grads_with_norm_(holders, max_norm, total)
            return [total, *(holder.grad for holder in holders)]  # type: ignore[list-item]

        def exact() -> list[Tensor]:
            return scaled(torch.linalg.vector_norm(torch.stack(exact_norms), order), True)

        self._judge(
            "clipping", "clip_grad_norm_", [norm, *sample], scaled(their_norm, False), exact
        )
        return norm

    @backend("reference")  # Both sides' ops are torch's, and stay out of the account.
    @gates.suspended()
    def check_layer(
        self, name: str, ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any
    ) -> None:
        """Both take a module and its input. The result and the input's gradient are checked."""
        self.check_op(name, ours, theirs, args, {}, part="layers")

    def check_op(
        self,
        overload: str,
        ours: Callable[..., Any],
        theirs: Callable[..., Any],
        *call: Any,
        part: str = "ops",
    ) -> None:
        """A watcher for `gates.watching`. It compares results, written arguments and gradients."""
        leaves = private.tree_leaves(call)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        kind = tuple(_layout(x) if isinstance(x, Tensor) else repr(x) for x in leaves)
        if not all(map(is_ordinary, tensors)) or is_capturing(tensors[0].device):
            return
        if not self._is_due((overload, kind, torch.is_grad_enabled())):
            return
        name = overload.partition(".")[0]
        run = functools.partial(_outcome_of_op, name, call)
        if (our_outcome := run(ours)) is None:
            return
        their_outcome = run(theirs)
        # Sums in fp32 drift by the root of their length.
        longest = max(max(tensor.shape, default=1) for tensor in tensors)
        slack = torch.finfo(torch.float32).eps * math.sqrt(longest)
        if name in _PRODUCTS and private.float32_precision() == "tf32":
            slack += 2 * _TF32_EPSILON  # torch may use tensor cores only for aligned operands.
        self._judge(
            "padding" if name in _PRODUCTS else part,
            name,
            our_outcome,
            their_outcome,
            lambda: run(theirs, widen=True),
            [slack] * len(our_outcome),
            " on " + ", ".join(map(_described, tensors)),
        )

    def _watch(self) -> AbstractContextManager[None]:
        return gates.watching(self.check_op)

    def _is_due(self, kind: Hashable) -> bool:
        self._calls[kind] += 1
        return self._calls[kind] <= _CALLS_OF_A_KIND

    @backend("reference")  # Its own ops are torch's, and stay out of the account.
    @gates.suspended()
    def _judge(
        self,
        part: str,
        name: str,
        ours: Sequence[Tensor],
        theirs: Sequence[Tensor],
        in_float64: Callable[[], Sequence[Tensor]],
        slack: Sequence[float] | None = None,
        operands: str = "",
    ) -> None:
        """Where the two differ, it may be torch that has rounded more. Then float64 decides."""
        self._account.verified[part, name] += 1
        exact = functools.cache(in_float64)
        for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            if (mine.shape, mine.dtype) != (other.shape, other.dtype):
                fault = f"gives {_described(mine)}, and torch {_described(other)}"
            elif not mine.is_floating_point():
                if torch.equal(mine, other):
                    continue
                fault = f"differs from torch in {int((mine != other).sum()):,} integers"
            else:
                epsilon = torch.finfo(mine.dtype).eps
                tolerance = 2 * epsilon + 32 * min(epsilon, torch.finfo(torch.float32).eps)
                tolerance += slack[index] if slack else 0
                if (error := _error(mine, other)) <= tolerance:
                    continue
                right = exact()[index]
                allowed = _TIMES_TORCHS_ERROR * _error(other, right) + tolerance
                if _error(mine, right) <= (allowed if math.isfinite(allowed) else tolerance):
                    continue
                fault = (
                    f"differs from torch by {error:.1e}, where rounding explains {tolerance:.0e}"
                )
            self._account.differences.append(f"{name}{operands} {fault}")
            raise AssertionError(f"flatout: {self._account.differences[-1]}")


def _error(values: Tensor, reference: Tensor) -> float:
    """Relative to the reference's size. Infinite, unless both have the same NaNs and infinities."""
    if not values.numel():
        return 0.0
    chunks = (tensor.reshape(-1).split(_CHUNK) for tensor in (values, reference))
    measures = []
    for mine, right in zip(*chunks, strict=True):
        mine, right = mine.to(right.device, torch.float64), right.double()
        is_same = (mine == right) | (mine.isnan() & right.isnan())
        gaps = (mine - right).masked_fill(is_same, 0).abs()
        sizes = right.nan_to_num(0, 0, 0).abs()
        measures.append(
            torch.stack([gaps.square().sum(), sizes.square().sum(), gaps.max(), sizes.max()])
        )
    table = torch.stack(measures)
    (gap, size), (worst, largest) = table[:, :2].sum(0).tolist(), table[:, 2:].amax(0).tolist()
    if not gap:
        return 0.0
    if not (size and math.isfinite(gap)):
        return math.inf
    return max(math.sqrt(gap / size), worst / largest / _WORST_ELEMENT_ALLOWANCE)


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _copy(tensor: Tensor, widen: bool) -> Tensor:
    """With the same strides and alignment, so that it takes the same kernel."""
    dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
    if not tensor.numel():
        return tensor.detach().to(dtype, copy=True)
    steps, offset = tensor.stride(), tensor.storage_offset() % 16
    length = span(tensor.shape, steps)
    memory = torch.empty(offset + length, dtype=dtype, device=tensor.device)
    memory[offset:] = tensor.detach().as_strided((length,), (1,))
    return memory.as_strided(tensor.shape, steps, offset).detach()


def _with_grad(param: Tensor, grad: Tensor, widen: bool) -> Tensor:
    copy = _copy(param, widen)
    copy.grad = _copy(grad, widen)
    return copy


def _twin(optimizer: Optimizer, kind: str, samples: list[list[Tensor]], widen: bool) -> Optimizer:
    """An optimizer of torch's own class, over copies of some parameters and of their state."""
    from flatout.optim.executor.shards import local, local_like

    groups: list[dict[str, Any]] = []
    state: dict[Tensor, Any] = defaultdict(dict)
    for group, params in zip(optimizer.param_groups, samples, strict=True):
        groups.append(group | {"params": []})
        for param in params:
            copy = _with_grad(local(param), local_like(param, param.grad), widen)
            groups[-1]["params"].append(copy)
            for name, value in optimizer.state.get(param, {}).items():
                if isinstance(value, Tensor):
                    state[copy][name] = _copy(local(value), widen and name != "step")
    twin = object.__new__(getattr(torch.optim, kind))
    vars(twin).update(vars(optimizer), param_groups=groups, state=state)
    del vars(twin)[private.GROUP_LISTER]
    return twin


def _outcome_of_op(name: str, call: Any, op: Callable[..., Any], widen: bool = False) -> Any:
    """Its results, its arguments afterwards and their gradients; or None if it declines."""

    def copy(tensor: Tensor) -> Tensor:
        return _copy(tensor, widen).requires_grad_(tensor.requires_grad)

    with _apart_from_the_program():
        args, kwargs = private.tree_map_only(Tensor, copy, call)
        if widen:
            args, kwargs = private.tree_map_only(torch.dtype, _widened, (args, kwargs))
        if (returned := op(*args, **kwargs)) is None:
            return None
        results, given = (
            [x for x in private.tree_leaves(tree) if isinstance(x, Tensor)]
            for tree in (returned, (args, kwargs))
        )
        if name in _SELECTIONS and len(results) == 2:
            results = _selected(name, results[0], results[1], args, kwargs)
        outputs = [result for result in results if result.grad_fn is not None]
        inputs = [tensor for tensor in given if tensor.requires_grad]
        grads: Sequence[Any] = ()
        if outputs and inputs:
            weights = list(map(_cotangent, outputs))
            grads = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
        return [tensor.detach() for tensor in (*results, *given, *grads)]


@contextmanager
def _apart_from_the_program() -> Iterator[None]:
    """Activation checkpointing must not count what is saved here, nor another thread see it."""
    with (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def _cotangent(output: Tensor) -> Tensor:
    """The same for both sides, exact in every dtype, and not from the program's generator."""
    generator = torch.Generator(output.device).manual_seed(0)
    shape, device = output.shape, output.device
    return torch.randint(1, 8, shape, generator=generator, dtype=output.dtype, device=device)


def _selected(name: str, values: Tensor, indices: Tensor, args: Any, kwargs: Any) -> list[Tensor]:
    """The values, and those that the indices point to, both in order."""
    position = 1 if "median" in name else 2
    dim = kwargs.get("dim", args[position] if len(args) > position else -1)
    if indices.ndim < args[0].ndim:
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    pointed = args[0].detach().gather(dim, indices)
    return [values.detach().sort(dim).values, pointed.sort(dim).values]
