"""Optimizers that drive other optimizers, and that torch's schedulers take for their own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.classic import AdamW
from flatout.optim.executor.shards import add_over_shards, local, local_like, sharding_of
from flatout.runtime import private
from flatout.runtime.checks import check_choice, check_number
from flatout.runtime.faults import raise_pending_fault

Closure = Callable[[], Any]
Factory = Callable[..., torch.optim.Optimizer]

_ASCENT = ("adaptive", "normalize")  # They say what `ball` means, so a checkpoint has them.


class _JointState(MutableMapping[Tensor, Any]):
    """Several optimizers' `state` as one. A change reaches the optimizer of that parameter."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def __getitem__(self, param: Tensor) -> Any:
        return self._holder(param)[param]

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        self._holder(param)[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        del self._holder(param)[param]

    def __contains__(self, param: object) -> bool:
        return any(param in optimizer.state for optimizer in self._optimizers)

    def __iter__(self) -> Iterator[Tensor]:
        return (param for optimizer in self._optimizers for param in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self[param] if param in self else default  # noqa: SIM401 - a look-up would add it.

    def _holder(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for optimizer in self._optimizers:
            groups = optimizer.param_groups
            if param in optimizer.state or any(x is param for g in groups for x in g["params"]):
                return optimizer.state
        raise KeyError(param)


class _Wrapper(torch.optim.Optimizer):
    """Shows its optimizers' parameter groups as its own, so a scheduler sets theirs."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        # Schedulers look here for the settings that every group has.
        defaults = {
            name: value
            for name, value in optimizers[0].defaults.items()
            if all(name in optimizer.defaults for optimizer in optimizers)
        }
        self.__setstate__({"defaults": defaults})  # The hook tables, without groups of our own.

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    # Properties, because loading a checkpoint replaces an optimizer's groups and state.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        return _JointState(self.optimizers)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def train(self, mode: bool = True) -> Self:
        """Switch those optimizers that have a training and an evaluation mode."""
        for optimizer in self.optimizers:
            switch = getattr(optimizer, "train" if mode else "eval", None)
            if switch is not None:
                switch()
        return self

    def eval(self) -> Self:
        return self.train(False)


class SplitOpt(_Wrapper):
    """Several optimizers, each with its own parameters, used as one.

    It takes any `torch.optim.Optimizer`, and shows their parameter groups as its own, so torch's
    schedulers attach to it. Give `torch.distributed.checkpoint` its `optimizers`, not itself.

    Args:
        specs: A dict for each optimizer: `params`, `optimizer` (its class) and its keywords.
            Those without parameters are dropped. Only the first is given the closure, so one that
            needs it must come first.
    """

    def __init__(self, specs: Iterable[Mapping[str, Any]]) -> None:
        builds = []
        for index, spec in enumerate(specs):
            if not isinstance(spec, Mapping) or not {"params", "optimizer"} <= spec.keys():
                raise ValueError(f"specs[{index}] must be a dict with 'params' and 'optimizer'")
            keywords = dict(spec)
            params, factory = _listed(keywords.pop("params")), keywords.pop("optimizer")
            if params:
                builds.append((factory, params, keywords))
        if not builds:
            raise ValueError("specs has no parameters; it needs at least one")
        super().__init__([factory(params, **keywords) for factory, params, keywords in builds])
        params = [param for group in self.param_groups for param in group["params"]]
        if len(set(params)) < len(params):
            raise ValueError("specs lists a parameter twice; each must have one optimizer")
        for optimizer in self.optimizers[1:]:
            if _needs_closure(optimizer):
                raise ValueError(
                    f"specs has a {type(optimizer).__name__} that needs the closure; it must come "
                    "first, because only the first optimizer is given that"
                )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("a SplitOpt takes no new groups; add this to one of its `optimizers`")

    def step(self, closure: Closure | None = None) -> Any:
        """Step each optimizer in order. The first one evaluates `closure`."""
        raise_pending_fault()
        first, *others = self.optimizers
        if closure is None:
            loss = first.step()
        else:
            loss = first.step(_clearing(others, closure) if _needs_closure(first) else closure)
        for optimizer in others:
            optimizer.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _check_mapping(state_dict)
        saved = state_dict.get("optimizers")
        if not isinstance(saved, list) or len(saved) != len(self.optimizers):
            raise ValueError(
                f"state_dict must list the checkpoints of {len(self.optimizers)} optimizers "
                "under 'optimizers'"
            )
        # A later optimizer may refuse its part, and then none may have changed.
        before = [optimizer.state_dict() for optimizer in self.optimizers]
        for loaded, (optimizer, part) in enumerate(zip(self.optimizers, saved, strict=True)):
            try:
                optimizer.load_state_dict(part)
            except Exception:
                for changed, old in zip(self.optimizers[:loaded], before, strict=False):
                    changed.load_state_dict(old)
                raise


class SAMWrapper(_Wrapper):
    """Sharpness-aware minimisation (arXiv 2010.01412): step with the gradient of a point uphill.

    That point is p + ball·g/‖g‖, with one norm over all parameters. `step` needs a closure, which
    it runs twice. The groups are those of the wrapped optimizer, so torch's schedulers attach.

    Args:
        params: The parameters to move uphill.
        wrapped_optimizer: An optimizer over them, or what makes one from them, such as a class.
        ball: How far uphill. It becomes a setting of each group, which a schedule may change.
        adaptive: Measure that distance relative to each weight (arXiv 2102.11600).
        normalize: Go exactly that far. Otherwise `ball` is a step size along the gradient.
    """

    def __init__(
        self,
        params: ParamsT,
        wrapped_optimizer: torch.optim.Optimizer | Factory = AdamW,
        ball: float = 0.05,
        *,
        adaptive: bool = False,
        normalize: bool = True,
    ) -> None:
        balls, groups = _balls_and_groups(params, ball)
        if callable(wrapped_optimizer):
            wrapped_optimizer = wrapped_optimizer(groups)
        if not isinstance(wrapped_optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"wrapped_optimizer is a {type(wrapped_optimizer).__name__}; "
                "it must be an optimizer or an optimizer's class"
            )
        super().__init__([wrapped_optimizer])
        if not balls.keys() <= {x for group in self.param_groups for x in group["params"]}:
            raise ValueError("params has a parameter that wrapped_optimizer does not step")
        wanted = [{balls[x] for x in group["params"] if x in balls} for group in self.param_groups]
        if any(len(values) > 1 for values in wanted):
            raise ValueError("ball differs within a group of wrapped_optimizer; each takes one")
        for group, values in zip(self.param_groups, wanted, strict=True):
            group["ball"] = values.pop() if values else ball
        self.defaults |= {"ball": ball, "adaptive": adaptive, "normalize": normalize}
        self._climbers = set(balls)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_climbers": self._climbers}

    @property
    def wrapped_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizers[0]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = {"ball": self.defaults["ball"], **param_group}
        check_number("ball", group["ball"], at_least=0)
        self.wrapped_optimizer.add_param_group(group)
        self._climbers.update(self.param_groups[-1]["params"])

    def step(self, closure: Closure | None = None) -> Any:
        """Evaluate `closure` here and uphill, step from here, and return the loss uphill."""
        if closure is None:
            raise ValueError("closure is None; SAM needs one that calls backward, to run it twice")
        raise_pending_fault()
        self.zero_grad()
        with torch.enable_grad():
            closure()
        balls = {
            param: group["ball"]
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None and param in self._climbers
        }
        params = list(balls)
        weights = [local(param).detach() for param in params]
        originals = [weight.clone() for weight in weights]
        try:
            if params:
                private.foreach_add_(weights, self._ascent(balls, weights))
            self.zero_grad()
            with torch.enable_grad():
                loss = closure()
        finally:
            if params:
                private.foreach_copy_(weights, originals)
        del originals
        self.wrapped_optimizer.step()
        return loss

    @torch.no_grad()
    def _ascent(self, balls: dict[Tensor, float], weights: list[Tensor]) -> list[Tensor]:
        params, adaptive = list(balls), self.defaults["adaptive"]
        # The gradients are about to be dropped, so they serve as scratch unless they are narrow.
        moves = [_widened(local_like(param, param.grad)) for param in params]
        if adaptive:
            private.foreach_mul_(moves, weights)
        if self.defaults["normalize"]:
            length = _whole_norm(params, moves).clamp_min(1e-12)
            for device in {move.device for move in moves}:
                private.foreach_div_([x for x in moves if x.device == device], length.to(device))
        if adaptive:
            private.foreach_mul_(moves, weights)
        private.foreach_mul_(moves, list(balls.values()))
        return moves

    def state_dict(self) -> dict[str, Any]:
        ascent = {name: self.defaults[name] for name in _ASCENT}
        return {"wrapped": self.wrapped_optimizer.state_dict(), **ascent}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _check_mapping(state_dict)
        saved = state_dict.get("wrapped")
        if not isinstance(saved, dict):
            raise ValueError("state_dict must have the optimizer's checkpoint under 'wrapped'")
        for group in _saved_groups(saved):
            check_number("ball", group.get("ball"), at_least=0)
        ascent = {name: state_dict[name] for name in _ASCENT if name in state_dict}
        for name, value in ascent.items():
            check_choice(name, value, (False, True))
        self.wrapped_optimizer.load_state_dict(saved)
        self.defaults |= ascent


def _saved_groups(saved: Mapping[str, Any]) -> list[Any]:
    """A checkpoint's parameter groups, also if it is a SplitOpt's."""
    parts = saved.get("optimizers", [saved])
    return [group for part in parts for group in part.get("param_groups", ())]


def _balls_and_groups(
    params: ParamsT, default: float
) -> tuple[dict[Tensor, float], list[dict[str, Any]]]:
    """Each parameter's `ball`, and `params` as groups without it."""
    check_number("ball", default, at_least=0)
    listed = _listed(params)
    groups = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
    groups = [{**group, "params": _listed(group["params"])} for group in groups]
    balls: dict[Tensor, float] = {}
    for group in groups:
        ball = group.pop("ball", default)
        check_number("ball", ball, at_least=0)
        balls |= {x[1] if isinstance(x, tuple) else x: ball for x in group["params"]}
    if not balls:
        raise ValueError("params is empty; it needs at least one parameter")
    return balls, groups


def _clearing(optimizers: list[torch.optim.Optimizer], closure: Closure) -> Closure:
    """An optimizer that runs the closure twice clears only its own gradients in between."""

    def afresh() -> Any:
        for optimizer in optimizers:
            optimizer.zero_grad()
        return closure()

    return afresh


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    uses_hessian = any(group.get("hessian_approx") for group in optimizer.param_groups)
    return uses_hessian or isinstance(optimizer, SAMWrapper | torch.optim.LBFGS)


def _check_mapping(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict is a {type(state_dict).__name__}; it must be a dict")


def _listed(params: Any) -> list[Any]:
    return [params] if isinstance(params, Tensor) else list(params)


def _widened(grad: Tensor) -> Tensor:
    return grad.to_dense().to(torch.promote_types(grad.dtype, torch.float32))


def _whole_norm(params: list[Tensor], shards: list[Tensor]) -> Tensor:
    """The norm of all the tensors of which this rank has `shards`."""
    norms = defaultdict(list)
    for param, norm in zip(params, private.foreach_norm(shards), strict=True):
        norms[sharding_of(param)].append(norm.to(shards[0].device))
    squares = {sharding: torch.stack(each).square().sum() for sharding, each in norms.items()}
    for sharding, square in squares.items():
        if sharding is not None:
            add_over_shards(sharding, square)
    return torch.stack(list(squares.values())).sum().sqrt()
