"""The classes of the PSGD family: their settings, and the Hessian probes around a step."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.executor.batch import GradOf, own_grad
from flatout.optim.executor.noise import parameter_seed
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.matrix.preconditioner import next_schedule
from flatout.optim.matrix.probes import Draws, normal
from flatout.optim.matrix.psgd import hessian
from flatout.optim.matrix.psgd.kronecker import MEMORY_SAVE_MODES
from flatout.optim.matrix.psgd.low_rank import LowRankStage
from flatout.optim.matrix.psgd.rules import (
    DenseRule,
    FitExtras,
    Kronecker,
    KroneckerRotation,
    LatherRule,
    PsgdRule,
    fit_probability,
)
from flatout.runtime.checks import FLOATS, check_choice, check_integer, check_number
from flatout.runtime.precision import working_dtype

_SHARED: dict[str, Any] = {
    "preconditioner_update_probability": None,
    "momentum_into_precond_update": True,
    "precond_grad_accum": False,
    "precond_lr": 0.1,
    "precond_init_scale": None,
    "precond_init_scale_scale": 1.0,
    "precond_init_scale_power": None,
    "q_dtype": None,
}
_FACTORS = {
    "max_size_triangular": 2048,
    "min_ndim_triangular": 2,
    "memory_save_mode": None,
    "merge_dims": False,
    "split": False,
    "lower_bound_beta": 0.9,
    "dampening": 1e-9,
    "precond_update_power_iterations": 2,
    "cuda_graphs": True,
}
_HESSIAN = {
    "hessian_approx": False,
    "hvp_interval": 1,
    "finite_differences": False,
    "fallback_to_finite_differences": True,
}
PRO_SETTINGS = _SHARED | _FACTORS | {"exp_avg_input": True, "cached": False}
KRON_SETTINGS = PRO_SETTINGS | _HESSIAN | {"store_triu_as_line": True, "delayed": False}
LATHER_SETTINGS = _SHARED | _FACTORS | _HESSIAN | {"store_triu_as_line": True}
LOW_RANK_SETTINGS = _SHARED | _HESSIAN | {"exp_avg_input": True, "delayed": False, "rank": None}
_CLIPPED = {"update_clipping": "trust_region"}


class PSGD(MatrixOptimizer, betas=2):
    """Looks ahead in the schedule before a step, and probes the Hessian if that step needs it."""

    _pairs: hessian.Pairs | None = None  # From the closure, until the step takes them.

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        self._build(params, options, lr=lr, betas=betas, weight_decay=weight_decay)

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        _check_fitting(group)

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

    def _step(self, grad_of: GradOf = own_grad, extras: Any = None) -> None:
        pairs, self._pairs = self._pairs, None
        if list(self._to_probe()) and pairs is None:
            raise ValueError("closure is None; hessian_approx needs one that calls backward")
        pairs = pairs or {}
        super()._step(grad_of, FitExtras(pairs, self._pooled_moments(grad_of, pairs)))

    def _pooled_moments(self, grad_of: GradOf, pairs: hessian.Pairs) -> dict[Tensor, Tensor]:
        """None: each parameter starts at the scale of its own gradient."""
        return {}

    def _to_probe(self) -> Iterator[tuple[Tensor, int, int]]:
        """Each parameter whose coming step fits to the Hessian, with a seed and that step's number.

        A user's schedule is tried here too, so that a bad one raises before anything is written.
        """
        position = 0
        for group in self.param_groups:
            uses_hessian = group.get("hessian_approx")
            if uses_hessian or callable(group["preconditioner_update_probability"]):
                for index, param in enumerate(group["params"], position):
                    schedule, due = next_schedule(self.state.get(param, {}), fit_probability(group))
                    step, wanted = schedule["refresh_step"], uses_hessian and param.requires_grad
                    if wanted and due and self._is_hessian_step(step, group["hvp_interval"]):
                        yield param, parameter_seed(~group["seed"], index), step
            position += len(group["params"])


class PSGDKron(PSGD, rule=PsgdRule(Kronecker()), keywords=KRON_SETTINGS | _CLIPPED):
    """Momentum times Q'Q along each axis, with triangular factors Q fitted to whiten it.

    For a matrix (Li, arXiv 1512.04202), with the momentum m and a factor for each axis:

        p ← p·(1 − lr·weight_decay) − lr·clip(Q₁'Q₁·m·Q₂'Q₂)

    A fit is one step of gradient descent on the factors. Its random probes depend only on `seed`,
    the parameter's position and the step, so replicas and resumed runs agree. Q grows while
    gradients vanish, so the update is bounded for when they return.

    Args:
        params: Floating-point tensors of any shape, or groups of them.
        lr: The learning rate, which may be a tensor.
        betas: The first is the momentum's decay. Only `LATHER` uses the second.
        weight_decay: Decoupled from the gradient.
        **options: The keywords below, and the options of every Flatout optimizer, of which
            `update_clipping` defaults to `"trust_region"`.

    Keyword Args:
        preconditioner_update_probability (float | Callable | None): The share of steps that fit, or
            a pure function of the step that gives it. Nothing is random: 0.25 is every fourth step.
            By default 1 for a thousand steps, then falling to 0.03.
        precond_lr (float): The step size of a fit (0.1).
        lower_bound_beta (float): The decay of the curvature bound that divides it (0.9).
        precond_update_power_iterations (int): For estimating that curvature (2).
        dampening (float): Noise added to what is fitted, which bounds Q (1e-9).
        precond_init_scale (float | None): Q's first size. By default (s·mean(g⁴)^(−1/8))^k of the
            first gradient, or 1 if that vanishes.
        precond_init_scale_scale (float): s (1).
        precond_init_scale_power (float | None): k (0.5).
        exp_avg_input (bool): Precondition the momentum and not the gradient (true).
        momentum_into_precond_update (bool): Fit to that, and not to the gradient (true).
        precond_grad_accum (bool): Fit to the mean since the last fit (false).
        delayed (bool): Precondition first and fit afterwards (false).
        max_size_triangular (int): A longer axis gets a diagonal factor (2048).
        min_ndim_triangular (int): So do tensors with fewer axes than this (2).
        memory_save_mode (str | None): So does the longest axis (`"one_diag"`), only a strictly
            longest one (`"smart_one_diag"`), all but the shortest (`"one_triu"`), or all
            (`"all_diag"`).
        merge_dims (bool): As in `SOAP`, with `max_size_triangular` as the limit (false).
        split (bool): Likewise (false).
        store_triu_as_line (bool): Store only the factors' triangles (true).
        q_dtype (torch.dtype | str | None): Store them in this dtype, rounded to nearest (fp32).
        cached (bool): Keep Q'Q between fits: faster when they are rare, for more memory (false).
        hessian_approx (bool): Fit to Hessian-vector products (false). `step` then needs a closure,
            and clears the gradients before it.
        hvp_interval (int): One step in this many takes a product; other fits use gradients (1).
        finite_differences (bool): Run the closure twice in place of a double backward (false).
        fallback_to_finite_differences (bool): Do so once a double backward has failed (true).
        cuda_graphs (bool): As in `Muon` (true).
        process_group (ProcessGroup | None): As in `Muon`.
    """


class PSGDPRO(PSGD, rule=DenseRule(), keywords=PRO_SETTINGS):
    """`PSGDKron` with dense factors, whose fit needs no inverse.

    There is no trust region. The update's entries are held to 10, and its root mean square to 2.
    It has `PSGDKron`'s keywords, except `store_triu_as_line`, `delayed` and those for the Hessian.
    """


class QSGD(PSGDPRO, rule=DenseRule(root=True)):
    """`PSGDPRO` that multiplies by each Q, not by Q'Q.

    Its limits are in units of √rms(momentum), which is the usual size of its update.
    """


class LATHER(
    PSGD, rule=LatherRule(KroneckerRotation()), keywords=LATHER_SETTINGS | _CLIPPED | {"eps": 1e-8}
):
    """Adam in the eigenbases of `PSGDKron`'s Q'Q. The first step finds them and moves nothing.

    It has `PSGDKron`'s keywords, except `exp_avg_input`, `cached` and `delayed`.

    Keyword Args:
        eps (float): Adam's, above 0 (1e-8).
    """


class PSGDLRA(
    PSGD, rule=PsgdRule(LowRankStage()), keywords=LOW_RANK_SETTINGS | _CLIPPED | {"eps": 1e-8}
):
    """PSGD with Q = (I + U·W')·diag(d) over a whole group, seen as one vector (arXiv 2402.11858).

    It has `PSGDKron`'s keywords for the schedule, the first scale, what is fitted to and the
    Hessian, and `precond_lr`, `q_dtype`, `delayed` and `process_group`.

    Keyword Args:
        rank (int | None): The columns of U and W, each as long as the group. By default log₂ of
            that length, so the state is large.
        eps (float): The least curvature by which a fit divides, above 0 (1e-8).
    """


def _probe(param: Tensor, seed: int, step: int) -> Tensor:
    draws = Draws(*(param.new_full((1,), number, dtype=torch.int32) for number in (seed, step)))
    probe = normal(draws, param.numel(), working_dtype(param.dtype))
    return probe.view(param.shape).to(param.dtype)


def _check_fitting(group: dict[str, Any]) -> None:
    probability = group["preconditioner_update_probability"]
    if probability is not None and not callable(probability):
        check_number("preconditioner_update_probability", probability, at_least=0, at_most=1)
    check_number("precond_lr", group["precond_lr"], at_least=0, below=1)
    check_number("precond_init_scale_scale", group["precond_init_scale_scale"], above=0)
    for name in ("precond_init_scale", "precond_init_scale_power"):
        if group[name] is not None:
            check_number(name, group[name], above=0)
    if isinstance(group["q_dtype"], str):
        group["q_dtype"] = getattr(torch, group["q_dtype"], group["q_dtype"])
    check_choice("q_dtype", group["q_dtype"], (None, *FLOATS))
    if "hvp_interval" in group:
        check_integer("hvp_interval", group["hvp_interval"], at_least=1)
    if "rank" in group:
        if group["rank"] is not None:
            check_integer("rank", group["rank"], at_least=1)
        return
    for name in ("max_size_triangular", "min_ndim_triangular"):
        check_integer(name, group[name], at_least=1)
    name = "precond_update_power_iterations"
    check_integer(name, group[name], at_least=0)
    check_choice("memory_save_mode", group["memory_save_mode"], MEMORY_SAVE_MODES)
    check_number("lower_bound_beta", group["lower_bound_beta"], at_least=0, at_most=1)
    check_number("dampening", group["dampening"], at_least=0)
