"""What an optimizer's class declares, the options that all take, and the checks on settings."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypedDict

import numpy
import torch
from torch import Tensor

from flatout.optim.executor.batch import GradOf
from flatout.optim.executor.formats import check_storage
from flatout.optim.rules import CLIPPINGS, Rule, Step, Value, descend, identity
from flatout.runtime.checks import check_choice, check_integer, check_number

Betas = tuple[float | Tensor, float | Tensor]


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes. Each may also be set for one group.

    Attributes:
        maximize: Ascend.
        warmup_steps: Step t multiplies lr by t / max(t, `warmup_steps` + 1).
        max_grad_norm: Clip as `clip_grad_norm_` does, over all groups that set it, with no sync.
        gradient_clipping: A name in `rules.CLIPPINGS`, or a rule, to run before the class's rule.
        update_clipping: The same, to run after it.
        caution: Zero the update where its sign is not the gradient's, and scale up the rest
            (arXiv 2411.16085).
        cautious_weight_decay: Decay only where the weight and the update have the same sign.
        mars: g ← g + γ·β1/(1 − β1)·(g − the last g) (arXiv 2411.10438). For the paper's clip, add
            `gradient_clipping="l2"`.
        mars_gamma: γ, by default 0.0025.
        palm: β2 = 1 − t^−`beta2_scale`, for rules that average g² (arXiv 2204.02311).
        beta2_scale: By default 0.8.
        ema_decay: Keep a moving average of the weights, for `Optimizer.ema_weights`.
        state_dtype: The moments' dtype: by default the parameter's, but fp32 for fp16.
            `torch.int8` and `torch.int4` give codes of that many bits, with a scale for every 32.
            Where fp16 is asked for, averages of squares are kept in bf16, whose range they need.
        offload_state: Keep the state that has the parameter's shape in pinned host memory, and
            stream it through the GPU during a step.
        ecc: Keep moments as a 16-bit float and an integer correction: `"bf16+8"`, `"bf16+16"`,
            `"fp16+8"` or `"fp16+16"`. It overrides `state_dtype`.
        param_ecc: The same for the weights, which the constructor converts to 16 bits. Weights
            that are loaded later start with no correction. Those written through `.data`, before
            every step, or between compiled steps keep the old one: at most half their last place.
        stochastic_rounding: Round at random when writing bf16, corrections and codes, as is the
            default. fp16 always rounds to nearest.
        seed: The rounding noise is a hash of this (0), the parameter's position, the step and the
            element. So replicas, shards and resumed runs round alike, with no generator.
    """

    maximize: bool
    warmup_steps: int
    max_grad_norm: float | None
    gradient_clipping: str | Rule | None
    update_clipping: str | Rule | None
    caution: bool
    cautious_weight_decay: bool
    mars: bool
    mars_gamma: float
    palm: bool
    beta2_scale: float
    ema_decay: float | None
    state_dtype: torch.dtype | None
    offload_state: bool
    ecc: str | None
    param_ecc: str | None
    stochastic_rounding: bool
    seed: int


# A group has `offload_state` only if it was given: `torch.distributed.checkpoint` cannot load a
# checkpoint that lacks one of the optimizer's keys.
DEFAULTS: Options = {
    "maximize": False,
    "warmup_steps": 0,
    "max_grad_norm": None,
    "gradient_clipping": None,
    "update_clipping": None,
    "caution": False,
    "cautious_weight_decay": False,
    "mars": False,
    "mars_gamma": 0.0025,
    "palm": False,
    "beta2_scale": 0.8,
    "ema_decay": None,
    "state_dtype": None,
    "ecc": None,
    "param_ecc": None,
    "stochastic_rounding": True,
    "seed": 0,
}

_SWITCHES = [name for name, default in DEFAULTS.items() if isinstance(default, bool)]


class Conventions:
    """What a library's optimizers have in common. These are Flatout's; `compat` has HeavyBall's."""

    clippings: ClassVar[Mapping[str, Rule]] = CLIPPINGS
    defaults: ClassVar[Mapping[str, Any]] = {}  # Group settings besides `DEFAULTS`.

    def accept(self, owner: str, options: dict[str, Any], lacks: Collection[str]) -> dict[str, Any]:
        """The settings for the common keywords that class `owner` was given. Others raise."""
        check_options(options)
        return options

    def check_group(self, group: dict[str, Any]) -> None:
        check_group(group, self.clippings)

    def clipping(self, choice: Any) -> Rule:
        """The rule for a value of `gradient_clipping` or `update_clipping`."""
        return self.clippings[choice] if isinstance(choice, str) else choice or identity

    def prepare(self, update: Value, step: Step) -> Value:
        """The rule that comes before all others."""
        return update

    def after_step(self, optimizer: Any, grad_of: GradOf) -> None:
        """Called when `optimizer` has stepped all its groups."""

    def converted(self, optimizer: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """`checkpoint` in Flatout's form, if the library itself wrote it."""
        return checkpoint


@dataclass(frozen=True)
class Recipe:
    """What a named optimizer declares, as keywords of its `class` statement.

        class Lion(Optimizer, rule=rules.lion, betas=2):
            def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), **options):
                self._build(params, options, lr=lr, betas=betas)

    A subclass inherits what it leaves out, and adds to `keywords`, `extras` and `fixed`.

    Attributes:
        rule: Maps the gradient to the update.
        apply: Moves the parameter by the update.
        keywords: Settings, with defaults, that arrive in `**options`. The signature shows them.
        extras: Further keywords for the signature, which the class takes out in its own `_build`.
        fixed: Entries of every group that no argument sets.
        betas: How many `betas` a group must have, if it has any.
        lacks: Common keywords of the conventions that this class refuses.
        like_torch: `torch.optim` has the class too, and keeps the same state.
    """

    rule: Rule = identity
    apply: Rule = descend
    keywords: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    betas: int | None = None
    conventions: Conventions = field(default_factory=Conventions)
    lacks: tuple[str, ...] = ()
    takes_sparse: bool = False
    like_torch: bool = False

    def extended(self, declared: dict[str, Any]) -> Self:
        for name in declared.keys() & {"keywords", "extras", "fixed"}:
            declared = {**declared, name: {**getattr(self, name), **declared[name]}}
        return replace(self, **declared)

    def settings(
        self, owner: str, options: Mapping[str, Any], named: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The groups' defaults, from a constructor's `**options` and its `named` arguments."""
        own = {name: options.get(name, default) for name, default in self.keywords.items()}
        common = {name: value for name, value in options.items() if name not in own}
        common = self.conventions.accept(owner, common, self.lacks)
        return {**self.conventions.defaults, **own, **named, **common, **self.fixed}

    def signature(self, constructor: Callable[..., None]) -> inspect.Signature:
        """That of `constructor`, with `keywords` and `extras` before its `**options`."""
        _, *named = inspect.signature(constructor).parameters.values()
        if named and named[-1].kind is inspect.Parameter.VAR_KEYWORD:
            named[-1:-1] = (
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
                for name, default in {**self.keywords, **self.extras}.items()
                if all(name != parameter.name for parameter in named)
            )
        return inspect.Signature(named)


def plain(setting: Any) -> Any:
    """NumPy's numbers and arrays, and a configuration's lists, as Python's own."""
    if isinstance(setting, numpy.ndarray | numpy.generic):
        setting = setting.tolist()
    elif type(setting) is list:
        return list(map(plain, setting))
    if isinstance(setting, Sequence) and not isinstance(setting, str | bytes):
        return tuple(map(plain, setting))
    return setting


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse keywords that a constructor has collected, but that are not options."""
    for name in options:
        if name not in Options.__annotations__:
            raise TypeError(
                f"got an unexpected keyword argument {name!r}; "
                f"the options are {', '.join(Options.__annotations__)}"
            )


def check_hyper(name: str, value: object, **bounds: float) -> None:
    """`value` is a number or a one-element tensor, within `check_number`'s bounds."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; it must have one element")
        value = value.item()
    check_number(name, value, **bounds)


def check_betas(group: Mapping[str, Any], count: int | None = None) -> None:
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or count not in (None, len(betas)):
        raise ValueError(f"betas is {betas!r}; it must be a tuple of {count or 'some'} numbers")
    for index, beta in enumerate(betas):
        check_hyper(f"betas[{index}]", beta, at_least=0, below=1)


def check_clipping(name: str, choice: object, clippings: Mapping[str, Rule]) -> None:
    if not callable(choice):
        check_choice(name, choice, (*clippings, None))


def check_group(group: Mapping[str, Any], clippings: Mapping[str, Rule]) -> None:
    """Check the options, and the hyperparameters that mean the same in every optimizer."""
    for name in ("lr", "weight_decay", "eps", "momentum", "mars_gamma"):
        if name in group:
            check_hyper(name, group[name], at_least=0)
    if "betas" in group:
        check_betas(group)
    for name in _SWITCHES:
        check_choice(name, group[name], (False, True))
    check_choice("offload_state", group.get("offload_state", False), (False, True))
    check_integer("warmup_steps", group["warmup_steps"], at_least=0)
    check_integer("seed", group["seed"])
    check_hyper("beta2_scale", group["beta2_scale"], above=0)
    if group["max_grad_norm"] is not None:
        check_hyper("max_grad_norm", group["max_grad_norm"], above=0)
    if group["ema_decay"] is not None:
        check_hyper("ema_decay", group["ema_decay"], above=0, below=1)
    for name in ("gradient_clipping", "update_clipping"):
        check_clipping(name, group[name], clippings)
    check_storage(group.__getitem__)

    momentum = group.get("momentum") if group.get("beta") is None else group["beta"]
    if group["mars"] and "betas" not in group and not 0 < (momentum or 0) < 1:
        raise ValueError("mars is True; it needs betas, or a momentum above 0 and below 1")
    if group["palm"] and len(group.get("betas", ())) < 2 and "alpha" not in group:
        raise ValueError("palm is True; it needs an optimizer with a second moving average")
