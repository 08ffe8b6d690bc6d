"""A case's inputs, and the check of a candidate's result against the reference's."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.bench.case import Candidate, Case
from flatout.runtime.integers import span
from flatout.runtime.private import tree_leaves, tree_map_only

Inputs = Sequence[Any]  # Nested containers of tensors and other values.

# One wrong element hides in the norm of a large tensor, so the worst has a bound of its own.
_WORST_ELEMENT_ALLOWANCE = 8


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def make_inputs(case: Case, seed: int, device: torch.device) -> Inputs:
    """The case's inputs under `seed`. The global generators are left as they were."""
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if is_cuda else []):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        made = case.inputs()
    if isinstance(made, Tensor):
        return (made,)
    if not isinstance(made, tuple | list):
        raise TypeError(f"inputs gave a {type(made).__name__}; it must be a tuple of arguments")
    return tuple(made)


def copy_inputs(inputs: Inputs) -> Inputs:
    """A deep copy, with the same strides, offsets and shared storage."""
    return copy.deepcopy(tree_map_only(Tensor, _as_leaf, inputs))


def widen(inputs: Inputs) -> Inputs:
    """A copy in float64, for the reference. It stays on the CPU where the device has none."""

    def widen_tensor(tensor: Tensor) -> Tensor:
        source = tensor.detach().cpu() if tensor.is_mps else tensor.detach()
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        dtype = torch.complex128 if tensor.is_complex() else dtype
        return source.to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, widen_tensor, inputs)


def new_values(case: Case, inputs: Inputs, seed: int, device: torch.device) -> Inputs:
    """Inputs that are laid out as `inputs` are, with other values in the tensors."""
    renewed, drawn = copy_inputs(inputs), make_inputs(case, seed, device)
    if _layouts(drawn) == _layouts(inputs) and not same_values(drawn, inputs):
        refill(renewed, drawn)
        return renewed
    # Fixed inputs may have structure (sorted, positive, symmetric) that scaling keeps.
    floats = (tensor for tensor in tensors_in(renewed) if tensor.is_floating_point())
    for tensor in {tensor.untyped_storage().data_ptr(): tensor for tensor in floats}.values():
        tensor.new_empty(0).set_(tensor.untyped_storage()).mul_(0.75)
    return renewed


def refill(target: Inputs, source: Inputs) -> None:
    """Copy values in, without the version bump that would tip off a cache."""
    for old, new in zip(tensors_in(target), tensors_in(source), strict=True):
        old.untyped_storage().copy_(new.untyped_storage())


def same_values(first: Any, second: Any) -> bool:
    left, right = tensors_in(first), tensors_in(second)
    return len(left) == len(right) and all(
        a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
        for a, b in zip(left, right, strict=True)
    )


def fingerprint(case: Case, inputs: Inputs) -> str:
    """Changes when the workload does, so that results of different work are not compared."""
    shapes = [(tuple(t.shape), t.stride(), str(t.dtype)) for t in tensors_in(inputs)]
    workload = (shapes, case.bytes, case.flops, sorted(case.parameters.items()))
    return hashlib.sha256(repr(workload).encode()).hexdigest()[:16]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else tensor.detach().requires_grad_()


def _layouts(inputs: Inputs) -> list[tuple[Any, ...]]:
    return [
        (t.shape, t.stride(), t.storage_offset(), t.dtype, t.untyped_storage().nbytes())
        for t in tensors_in(inputs)
    ]


class WrongResultError(Exception):
    """A candidate's result cannot be trusted. The message says why."""


class BrokenReferenceError(Exception):
    """The case's reference raised, so nothing can be checked."""


def snapshot(result: Any) -> Any:
    """A copy of `result` as the current stream sees it now, with the same strides."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            # A subclass could put the work off until it is looked at.
            raise WrongResultError(f"returns a {type(tensor).__name__}, not a plain tensor")
        if tensor.layout != torch.strided:
            return tensor.detach().to_dense()
        # Only what it spans, since it may be a small view of a large storage.
        memory = tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))
        return memory.clone().as_strided(tensor.shape, tensor.stride())

    return tree_map_only(Tensor, copy_tensor, result)


class Checker:
    """Holds the right answers for one set of inputs, so that no candidate inherits their memory."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self._case = case
        self._inputs = inputs
        self._answers: dict[Callable[..., Any], list[Tensor]] = {}

    @property
    def expects_only_zeros(self) -> bool:
        return any(not any(map(torch.any, answer)) for answer in self._answers.values())

    def error_of(self, candidate: Candidate, result: Any) -> float:
        """The largest relative error among the result's tensors, if all are within tolerance."""
        expected = self.answer_for(candidate)
        actual = self._observed(result)
        if len(actual) != len(expected):
            raise WrongResultError(f"returns {len(actual)} tensors, not {len(expected)}")
        tolerance = self._case.tolerance if candidate.tolerance is None else candidate.tolerance
        errors = []
        for got, want in zip(actual, expected, strict=True):
            self._check_form(got, want)
            errors.append(self._error(got.to(want.device), want, tolerance))
        return max(errors)

    def answer_for(self, candidate: Candidate) -> list[Tensor]:
        reference = candidate.reference or self._case.reference
        if reference not in self._answers:
            try:
                answer = self._observed(reference(*widen(self._inputs)))
            except Exception as error:
                raise BrokenReferenceError(f"the reference raised {error!r}") from error
            if not answer:
                raise BrokenReferenceError("the reference returns nothing to check against")
            self._answers[reference] = answer
        return self._answers[reference]

    def _observed(self, result: Any) -> list[Tensor]:
        if self._case.observe is not None:
            result = self._case.observe(result, widen(self._inputs))
        leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
        return [
            torch.as_tensor(leaf, dtype=torch.float64 if type(leaf) is float else None).detach()
            for leaf in leaves
        ]

    def _check_form(self, got: Tensor, want: Tensor) -> None:
        if got.shape != want.shape:
            raise WrongResultError(f"has shape {tuple(got.shape)}, not {tuple(want.shape)}")
        if (_is_inexact(got) != _is_inexact(want)) or (
            not _is_inexact(want) and got.dtype != want.dtype
        ):
            raise WrongResultError(f"has dtype {got.dtype}, where the reference has {want.dtype}")
        if self._case.same_strides and any(
            size > 1 and mine != theirs
            for size, mine, theirs in zip(got.shape, got.stride(), want.stride(), strict=True)
        ):
            raise WrongResultError(f"has strides {got.stride()}, not {want.stride()}")

    def _error(self, got: Tensor, want: Tensor, tolerance: float | None) -> float:
        if not _is_inexact(want):
            if mismatches := int((got != want).sum()):
                raise WrongResultError(f"{mismatches:,} of {want.numel():,} integers differ")
            return 0.0

        rounded = want.to(got.dtype)  # It may rightly overflow.
        finite = rounded.isfinite()
        agrees = torch.where(
            finite, got.isfinite(), (got == rounded) | (got.isnan() & want.isnan())
        )
        if mismatches := int((~agrees).sum()):
            raise WrongResultError(
                f"{mismatches:,} of {want.numel():,} values differ in being NaN or infinite, "
                "or were never written"
            )
        wide = torch.complex128 if want.is_complex() or got.is_complex() else torch.float64
        want = torch.where(finite, want.to(wide), 0)
        difference = torch.where(finite, got.to(wide) - want, 0)
        error = _relative(difference, want, 2)
        bound = self._default_tolerance(got.dtype) if tolerance is None else tolerance
        if not error <= bound:
            raise WrongResultError(
                f"error {error:.1e} is above {bound:.1e}" if got.any() else "returns zeros"
            )
        if tolerance is None and want.numel():
            worst = _relative(difference, want, math.inf)
            if worst > _WORST_ELEMENT_ALLOWANCE * bound:
                raise WrongResultError(f"one element is off by {worst:.1e} of the largest")
        return error

    def _default_tolerance(self, dtype: torch.dtype) -> float:
        """Two roundings of the result, plus a random walk along the longest axis."""
        tensors = tensors_in(self._inputs)
        result_eps = torch.finfo(dtype).eps
        input_eps = [torch.finfo(tensor.dtype).eps for tensor in tensors if _is_inexact(tensor)]
        # A candidate must not earn a looser bound by answering in a narrower dtype.
        eps = min(result_eps, max(input_eps, default=result_eps))
        if dtype == torch.float64 and input_eps:  # Python floats say nothing of their precision.
            eps = max(input_eps)
        length = max((size for tensor in tensors for size in tensor.shape), default=1)
        return 2 * eps + min(eps, torch.finfo(torch.float32).eps) * (32 + math.sqrt(length))


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _relative(difference: Tensor, want: Tensor, order: float) -> float:
    size, scale = (float(torch.linalg.vector_norm(x, order)) for x in (difference, want))
    return size / scale if scale else size
