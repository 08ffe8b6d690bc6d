"""HeavyBall's common flags and conventions, and where these classes depart from its own.

docs/migration.md has the differences that change an ordinary run. These are the rest.

Arguments that are ignored:

- `compile_step` and `promote`: a step is always fused, and computed in at least fp32.
- `multi_tensor`, except by `PSGDLRA`. `foreach` is its alias, with a `FutureWarning`.
- As in HeavyBall: `r` and `weight_lr_power` of `RMSprop` and `MSAMLaProp`, `eps` of `Muon` and
  `Scion`, `precond_grad_accum` of the SOAP family, and `decoupled_weight_decay` of `SOAPNAdam`.

Arguments that are refused:

- `orig_shapes` that are no longer the parameters'. For matrix optimizers, shard with FSDP2.
- A `storage_dtype` other than float32, bfloat16, float16 or float64.
- `chainable.use_default`, which is not there: leave the argument out.
- `hessian_approx`, `hvp_interval` and the finite-difference switches, except in `PSGDKron`,
  `LATHER` and `PSGDLRA`.
- As in HeavyBall, `palm` and `beta2_scale` in `SGD`, `AdEMAMix`, `Scion` and the PSGD family.
- Flatout's own options, such as `max_grad_norm` and `seed`. The matrix classes do take
  `process_group`, and all but `PSGDLRA` take `cuda_graphs`.
- Positional arguments after `warmup_steps` in the elementwise classes, and after `weight_decay` in
  the matrix ones. Name those.

Where HeavyBall fails, and these classes do not:

- Once gradients stop, the slow average of the AdEMAMix classes has its quotient clipped to ±3.
- After a run of zero gradients, the updates of `PSGDPRO`, `QSGD`, `KLShampoo` and `HeavyKLShampoo`
  are bounded. If PSGD's first gradient is all zeros, Q starts at scale 1.
- `HyperBallAdamW` gives the plain step to a matrix that starts at zero.
- Weights loaded in mid-run under `SFAdamW`, `MSAMLaProp` or `param_ecc` are trained on.
- `SFAdamW.eval()` gives the average also under a scheduler that moves β1. A step in eval mode
  raises `RuntimeError`, also in `MSAMLaProp`.
- With fp16 storage or `ecc`, squares are kept in bf16, where small ones do not vanish.
- These work: SOAP's `use_precond_schedule`; a 0-D parameter in SOAP, or in PSGD with `merge_dims`;
  float64 weights with fp32 state in either; and torch's schedulers on `SAMWrapper` and `SplitOpt`.
- `mars` leaves `.grad` alone.
- A load keeps the fp32 state of bf16 weights, and unpickles nothing.

Where results differ slightly:

- A non-square gradient leaves part of SOAP's first basis arbitrary, and the two may choose it
  differently.
- If a parameter's first gradient comes late, only that parameter sits out a step of `ADOPT` or
  `SUDSAdamW`; in HeavyBall its whole group does. SOAP does not decay it on that step.
- After a step on which a parameter had no gradient, its averages are weighted differently in
  `SFAdamW` and in the factors of the SOAP family.
- In the matrix classes but `PSGDLRA`, a clipping function of your own is called for each stack of
  same-shape tensors, not once for the group. HeavyBall's global clippings still see the group.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from flatout.compat.heavyball import checkpoints
from flatout.optim import Optimizer, rules
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor.batch import GradOf
from flatout.optim.executor.shards import is_sharded
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.modern import check_family_settings
from flatout.optim.options import Conventions, check_hyper
from flatout.optim.rules import Rule, Step, Value
from flatout.optim.rules.options import first_beta
from flatout.runtime.checks import check_choice
from flatout.runtime.private import foreach_add_

_FLAGS = {
    "cautious_weight_decay": False,
    "warmup_steps": 0,
    "multi_tensor": True,
    "storage_dtype": "float32",
    "mars": False,
    "caution": False,
    "mars_gamma": 0.0025,
    "gradient_clipping": None,
    "update_clipping": None,
    "palm": False,
    "beta2_scale": 0.8,
    "compile_step": False,
    "promote": False,
    "ecc": None,
    "param_ecc": None,
    "orig_shapes": None,
    "consume_grad": True,
}
_STORAGE_DTYPES = {
    name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")
}


def _clip_at(size: Callable[[Value], Value], limit: float, x: Value, step: Step) -> Value:
    return x * (limit / rules.maximum(size(x), limit))


_CLIPPINGS: dict[str, Rule] = {
    "l2_clip_": rules.CLIPPINGS["l2"],
    "rmsnorm_clip_": rules.CLIPPINGS["rms"],
    "global_l2norm_clip": rules.CLIPPINGS["global_l2"],
    "global_rmsnorm_clip": rules.CLIPPINGS["global_rms"],
    "trust_region_clip_": rules.CLIPPINGS["trust_region"],
    "mu_law_compress": rules.CLIPPINGS["mu_law"],
    "a_law_compress": rules.CLIPPINGS["a_law"],
    "softsign_compress": rules.CLIPPINGS["softsign"],
    # Despite their names, these two clip to a tiny norm.
    "l2_normalization_": functools.partial(_clip_at, rules.norm, 1e-8),
    "rmsnorm_normalize_": functools.partial(_clip_at, rules.rms, 1e-6),
}


class _ListFunction(Stage):
    """A user's clipping, which maps a list of tensors to a list of tensors."""

    together = True

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor] | None]) -> None:
        self._function = function

    def __call__(self, stack: Stack, updates: Tensor) -> Tensor:
        pieces = updates.split([param.numel() for param in stack.params])
        shaped = [piece.view(p.shape) for piece, p in zip(pieces, stack.params, strict=True)]
        results = self._function(shaped)
        return updates if results is None else torch.cat([x.reshape(-1) for x in results])


class HeavyBall(Conventions):
    """HeavyBall's flags and clippings, and its way of stepping.

    Averages are stored debiased and in fp32, all parameters of a group share one step count, and
    `step()` consumes the gradients.
    """

    clippings: ClassVar[Mapping[str, Rule]] = _CLIPPINGS
    defaults: ClassVar[Mapping[str, Any]] = _FLAGS | {"debiased": True}

    def accept(self, owner: str, options: dict[str, Any], lacks: Collection[str]) -> dict[str, Any]:
        if "foreach" in options:
            warnings.warn("foreach is deprecated; use multi_tensor", FutureWarning, stacklevel=5)
            options["multi_tensor"] = options.pop("foreach")
        for name in options:
            if name not in _FLAGS or name in lacks:
                raise TypeError(f"{owner} got an unexpected keyword argument {name!r}")
        return options

    def check_group(self, group: dict[str, Any]) -> None:
        name = str(group["storage_dtype"]).removeprefix("torch.")
        check_choice("storage_dtype", name, _STORAGE_DTYPES)
        group["state_dtype"] = _STORAGE_DTYPES[name]
        _check_shapes(group)
        super().check_group(group)
        check_family_settings(group)
        check_hyper("mars_gamma", group["mars_gamma"], below=1)

    def clipping(self, choice: Any) -> Rule:
        if choice is None or isinstance(choice, str):
            return super().clipping(choice)
        return lambda update, step: step._whole(_ListFunction(choice), update)

    def prepare(self, update: Value, step: Step) -> Value:
        if step.enabled("mars"):  # Its factor is β1·γ/(1 − γ), where the paper's is γ·β1/(1 − β1).
            gamma = step.hyper("mars_gamma")
            step.override("mars_gamma", gamma * (1 - first_beta(step)) / (1 - gamma))
        return update

    def after_step(self, optimizer: Optimizer, grad_of: GradOf) -> None:
        for group in optimizer.param_groups:
            idle = [param for param in group["params"] if grad_of(param) is None]
            if idle and optimizer._backward_hooks is None:
                _count_missed_step(optimizer, idle)
            if group["consume_grad"]:
                for param in group["params"]:
                    param.grad = None

    def converted(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        is_theirs = "heavyball" in checkpoint
        return checkpoints.converted(optimizer, checkpoint) if is_theirs else checkpoint


def _check_shapes(group: dict[str, Any]) -> None:
    """Check `orig_shapes`, and drop them: ids mean nothing in a checkpoint."""
    shapes = group["orig_shapes"] or {}
    if not isinstance(shapes, Mapping):
        raise TypeError(f"orig_shapes is {shapes!r}; it must come from capture_param_shapes")
    for param in group["params"]:
        if not is_sharded(param) and tuple(shapes.get(id(param), param.shape)) != param.shape:
            raise ValueError(
                f"orig_shapes has {shapes[id(param)]} for a parameter of shape "
                f"{tuple(param.shape)}; it must keep its shape, as it does under FSDP2"
            )
    group["orig_shapes"] = None


def _count_missed_step(optimizer: Optimizer, params: list[Tensor]) -> None:
    counts: dict[torch.device, list[Tensor]] = {}
    for param in params:
        state = optimizer.state[param]
        if STEP not in state:
            state[STEP] = torch.zeros((), dtype=torch.float32, device=param.device)
        counts.setdefault(state[STEP].device, []).append(state[STEP])
    overflow = vars(optimizer).get("found_inf")
    for device, tensors in counts.items():
        if overflow is None:
            foreach_add_(tensors, 1)
        else:
            taken = (overflow == 0).reshape(()).to(device, torch.float32)
            foreach_add_(tensors, [taken] * len(tensors))
