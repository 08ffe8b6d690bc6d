"""What PSGD's classes do around a step: look ahead in the schedule, and probe the Hessian."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor.members import GradOf, own_grad
from flatout.optim.executor.noise import parameter_seed
from flatout.optim.matrix import hessian
from flatout.optim.matrix.base import MatrixOptimizer
from flatout.optim.matrix.probes import Draws, normal
from flatout.optim.matrix.psgd_rules import check_psgd_group
from flatout.optim.matrix.schedules import advanced, fit_probability
from flatout.optim.options import check_betas
from flatout.runtime.precision import working_dtype


class Fitting(MatrixOptimizer):
    _pairs: hessian.Pairs | None = None

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_betas(group, 2)

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        check_psgd_group(group)

    def _is_hessian_step(self, step: int, interval: int) -> bool:
        return (step - 1) % interval == 0

    def _evaluate(self, closure: hessian.Closure) -> Any:
        self._pairs = None
        probes = {param: _probe(param, seed, step) for param, seed, step in self._to_probe()}
        if not probes:
            return super()._evaluate(closure)
        groups = [group for group in self.param_groups if group["hessian_approx"]]

        def afresh() -> Any:
            self.zero_grad()
            return closure()

        if any(group["finite_differences"] for group in groups):
            loss, self._pairs = hessian.by_finite_differences(afresh, probes)
            return loss
        try:
            loss, self._pairs = hessian.by_double_backward(afresh, probes)
        except RuntimeError as error:
            if not all(group["fallback_to_finite_differences"] for group in groups):
                raise
            # An error of the closure's own comes again here, before any setting is changed.
            loss, self._pairs = hessian.by_finite_differences(afresh, probes)
            warnings.warn(f"using finite differences from now on: {error}", stacklevel=2)
            for group in groups:
                group["finite_differences"] = True
        return loss

    def _step(self, grad_of: GradOf = own_grad) -> None:
        pairs, self._pairs = self._pairs, None
        if list(self._to_probe()) and pairs is None:
            raise ValueError("closure is None; hessian_approx needs one that calls backward")
        token = hessian.current_pairs.set(pairs)
        try:
            super()._step(grad_of)
        finally:
            hessian.current_pairs.reset(token)

    def _to_probe(self) -> Iterator[tuple[Tensor, int, int]]:
        """Each parameter whose coming step fits to the Hessian, with a seed and that step's number.

        A user's schedule is tried here too, so that a bad one raises before anything is written.
        """
        position = 0
        for group in self.param_groups:
            uses_hessian = group.get("hessian_approx")
            if uses_hessian or callable(group["preconditioner_update_probability"]):
                for index, param in enumerate(group["params"], position):
                    schedule, due = advanced(self.state.get(param, {}), fit_probability(group))
                    step, wanted = schedule["refresh_step"], uses_hessian and param.requires_grad
                    if wanted and due and self._is_hessian_step(step, group["hvp_interval"]):
                        yield param, parameter_seed(~group["seed"], index), step
            position += len(group["params"])


def _probe(param: Tensor, seed: int, step: int) -> Tensor:
    draws = Draws(*(param.new_full((1,), number, dtype=torch.int32) for number in (seed, step)))
    probe = normal(draws, param.numel(), working_dtype(param.dtype))
    return probe.view(param.shape).to(param.dtype)
