"""HeavyBall 3.2.1's checkpoints, rewritten as Flatout's for the usual loader to check and copy.

HeavyBall keeps a dict for each block of a parameter, with keys such as `update_by_adam_exp_avg_0`:
a transform, its variable, and its place in the chain. Counts belong to the group, and the refresh
schedule to the optimizer.
"""

import itertools
import math
import pickletools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.optim import Optimizer, checkpoint
from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor.formats import CORRECTION, PARAM, StateDict
from flatout.optim.executor.shards import is_fsdp1_piece, is_sharded
from flatout.optim.linalg import packing
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.matrix.preconditioner import Group, Preconditioner, Region, Shape, StateSpec
from flatout.optim.matrix.psgd.low_rank import LowRankStage, rank_of
from flatout.optim.matrix.soap.rules import ShampooRotation
from flatout.runtime.checks import check_number

Block = dict[str, Any]  # One block's state, under Flatout's names.

_SOAPS = {
    "SOAP": "soap",
    "SOLP": "soap_laprop",
    "SOAPNAdam": "soap_nadam",
    "SOAPAdEMAMix": "soap_ademamix",
    "KLSOAP": "kl_soap",
    "KLShampoo": "kl_shampoo",
}
# The transforms that keep state in each class, as regular expressions.
_TRANSFORMS = {
    "SGD": "heavyball_momentum",
    "AdamW": "adam",
    "AdamC": "adamc",
    "NAdam": "nadam",
    "ADOPT": "adopt",
    "AdEMAMix": "ademamix",
    "UnscaledAdamW": "unscaled_adam",
    "SUDSAdamW": "suds",
    "RMSprop": "exp_avg_sq",
    "SFAdamW": "exp_avg_sq|schedule_free",
    "MSAMLaProp": "exp_avg_sq|msam",
    "HyperBallAdamW": "exp_avg_sq|hyperball",
    **dict.fromkeys(("LaProp", "SignLaProp", "OrthoLaProp", "LaPropOrtho", "MuonLaProp"), "laprop"),
    "Muon": "exp_avg|nesterov_ema|nesterov_momentum|heavyball_momentum",
    "MuonAdamW": "exp_avg|nesterov_ema|adam",
    "Scion": "exp_avg|scion_auto_norm",
    **_SOAPS,
    **{f"Heavy{name}": f"heavy_{transform}" for name, transform in _SOAPS.items()},
    "PSGDKron": "exp_avg|psgd",
    **dict.fromkeys(("PSGDPRO", "QSGD"), "exp_avg|psgd_pro"),
    "PSGDLRA": "exp_avg|psgd_lra",
    "LATHER": "lather",
}
# Flatout's name for each of their variables, or None for those that it does without.
_VARIABLES = {
    **{name: name for name in ("exp_avg", "exp_avg_sq", "exp_avg_slow", "momentum", "z", "d")},
    "exp_avg_fast": "exp_avg",
    "mu_product": "mu_product",
    "mars_old_grad": "previous_grad",
    "fisher_approx": "top_direction",
    "init_norm": "radius",
    "GG": "factor",
    "Q": "q",
    "Q_basis": "basis",
    "running_lower_bound": "bound",
    "precond_grad_accum": "fit_total",
    "U": "u",
    "V": "w",
    **dict.fromkeys(("Q_cache", "step", "scion_state")),
}
_OF_STAGES = frozenset({"factor", "q", "basis", "bound", "fit_total", "u", "w", "d"})
_MARKERS = re.compile(r"step|is_initialized|_warmup_\d+")
_BOOKKEEPING = (
    *("step", "step_count", "param_count", "base_lr", "prev_lr", "weight_sum", "precond_step"),
    *("is_preconditioning", "is_cached", "sqrt", "beta1", "beta2"),
)
# Only these tell apart some classes that run the same transforms.
_TELLING_SETTINGS = ("nesterov", "heavyball_momentum", "scale")
_HESSIAN_SETTINGS = ("hessian_approx", "hvp_interval", "fallback_to_finite_differences")
_DEFAULT_SCHEDULE = [
    *("functools", "partial", "heavyball.utils", "_inner_precond_update_prob_schedule"),
    *("max_prob", 1.0, "min_prob", 0.03, "decay", 0.999, "flat_start", 1000),
]
_LITERALS = ("SHORT_BINUNICODE", "BINUNICODE", "BINFLOAT", "BININT", "BININT1", "BININT2")


def converted(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """HeavyBall's checkpoint as one of Flatout's. Neither argument is changed."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    has_owners = isinstance(optimizer, MatrixOptimizer) and optimizer._owners.matrices
    if has_owners or any(is_sharded(param) or is_fsdp1_piece(param) for param in params):
        raise ValueError(
            "HeavyBall's checkpoint cannot be loaded into an optimizer that is spread over ranks; "
            "load it in one process, and save it again"
        )
    saved_groups = checkpoint.saved_groups(saved, optimizer.param_groups)
    groups, state, kind = [], {}, optimizer._kind()
    if kind not in _TRANSFORMS:
        raise ValueError("HeavyBall's checkpoint of a chain of your own cannot be loaded")
    try:
        shared = _mapping("'heavyball'", saved["heavyball"])
        for theirs, own in zip(saved_groups, optimizer.param_groups, strict=True):
            settings = _settings(theirs, own, shared, kind)
            checkpoint.check_kind(settings, own, optimizer.defaults)
            group = checkpoint.merged_group(settings, own)
            optimizer._check_group(group)
            count = _number("step_count", theirs.get("step_count", 0))
            for key, param, program in zip(
                theirs["params"], own["params"], optimizer._programs(group), strict=True
            ):
                blocks = _blocks(saved["state"].get(key, {}), kind)
                entry = _state(blocks, param, program, group, theirs, shared)
                state[key] = {STEP: count, **entry}
            groups.append(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"HeavyBall's checkpoint does not fit this {kind}: {error}") from error
    return {"state": state, "param_groups": groups}


def with_balls(wrapped: Any, balls: Sequence[Any]) -> Any:
    """The checkpoint inside a `SAMWrapper`'s, with `ball` in each group, as Flatout has it."""
    wrapped = _mapping("the checkpoint's 'wrapped'", wrapped)
    if "optimizers" in wrapped:
        return {"optimizers": [with_balls(part, balls) for part in wrapped["optimizers"]]}
    groups = wrapped.get("param_groups", ())
    if len(set(balls)) != 1 and not all("ball" in group for group in groups):
        raise ValueError(
            f"the checkpoint's ball is {balls}, and it does not say for which parameters; "
            "it must be one value"
        )
    ball = {"ball": balls[0]} if len(set(balls)) == 1 else {}
    return {**wrapped, "param_groups": [{**group, **ball} for group in groups]}


def _settings(theirs: Mapping[str, Any], own: Group, shared: Mapping[str, Any], kind: str) -> Group:
    differing = [name for name in _TELLING_SETTINGS if (name in theirs) != (name in own)]
    if differing or bool(theirs.get("sqrt")) != (kind == "QSGD"):
        raise ValueError("it has the settings of another kind of optimizer")
    settings = {name: value for name, value in theirs.items() if name not in _BOOKKEEPING}
    # Version 1 too held z itself, so the loader subtracts the weights once they are there.
    settings |= {"debiased": True, checkpoint.VERSION_KEY: 1}
    if "eps" not in own:  # HeavyBall gives every class one.
        settings.pop("eps", None)
    if "ns_steps" in own:
        settings["ns_steps"] = own["ns_steps"]
    if "train_mode" in own:  # It is saved only after a switch.
        settings.setdefault("train_mode", True)

    if "hessian_approx" in own:
        settings |= {name: shared[name] for name in _HESSIAN_SETTINGS if name in shared}
        if shared.get("_fallback_enabled"):
            settings["finite_differences"] = True
    elif shared.get("hessian_approx"):
        raise ValueError("hessian_approx is True; it must be False")
    if "preconditioner_update_probability" in own:
        beta1, *others = settings.get("betas") or own["betas"]
        beta = settings.pop("beta", None)
        settings["betas"] = (beta1 if beta is None else beta, *others)
    return settings | _schedule_settings(shared.get("precond_schedule"), own)


def _schedule_settings(pickled: Any, own: Group) -> Group:
    """The schedule is a pickle. Its literals are read from the opcodes, of which none is run."""
    name = "preconditioner_update_probability"
    if name not in own and "precondition_frequency" not in own:
        return {}
    if not isinstance(pickled, bytes):
        raise ValueError(f"precond_schedule is a {type(pickled).__name__}; it must be bytes")
    literals = [arg for code, arg, _ in pickletools.genops(pickled) if code.name in _LITERALS]
    match literals:
        case [float(share)] if name in own:
            return {name: share}
        case [float(share)] if 0 < share <= 1:
            whole = round(1 / share)
            frequency = whole if 1 / whole == share else 1 / share
            return {"precondition_frequency": frequency, "use_precond_schedule": False}
    if name not in own:
        raise ValueError("its refreshes have no fixed frequency; they must have one")
    if literals == _DEFAULT_SCHEDULE:
        return {name: None}
    if not callable(own[name]):
        raise ValueError(
            f"its {name} is a function, which is never unpickled; give that to the constructor"
        )
    return {}


def _blocks(entry: Any, kind: str) -> list[Block]:
    pattern = re.compile(
        rf"(?:(?:update|scale)_by_)?(?:delayed_)?(?:mars|{_TRANSFORMS[kind]})"
        rf"_({'|'.join(_VARIABLES)})_\d+(::ecc)?"
    )
    names = {**_VARIABLES, "momentum": "momentum_buffer"} if kind == "SGD" else _VARIABLES
    blocks = []
    for index in range(len(_mapping("a parameter's state", entry))):
        block = {}
        for key, value in _mapping(f"block {index} of a parameter", entry.get(index)).items():
            if key == "param::ecc":
                block[PARAM + CORRECTION] = value
            elif found := pattern.fullmatch(key):
                if name := names[found[1]]:
                    block[name + (CORRECTION if found[2] else "")] = value
            elif not _MARKERS.fullmatch(key):
                raise ValueError(f"it has the state {key!r}, which this class does not keep")
        blocks.append(block)
    return blocks


def _state(
    blocks: list[Block],
    param: Tensor,
    program: Program,
    group: Group,
    theirs: Mapping[str, Any],
    shared: Mapping[str, Any],
) -> StateDict:
    if not any(blocks) or not param.numel():
        return {}
    stage = next((x for x in program.stages if isinstance(x, Preconditioner | LowRankStage)), None)
    regions = stage.regions(param.shape, group) if isinstance(stage, Preconditioner) else []
    by_region = _by_region(blocks, regions)
    scalars = {slot.name for slot in program.scalar_slots}
    elementwise = {slot.name for slot in program.slots}

    state: StateDict = {}
    for key in blocks[0]:
        name = key.removesuffix(CORRECTION)
        if name in scalars:
            state[key] = _shaped(key, blocks[0][key], ())
        elif name in elementwise:
            state[key] = _joined(key, by_region, regions, param.shape)
        elif stage is None or name not in _OF_STAGES:
            raise ValueError(f"it has the state {key!r}, which these settings do not keep")
    if blocks[0].keys() == {PARAM + CORRECTION}:  # It has had no gradient yet.
        return state

    if "started" in scalars:
        state["started"] = 1.0
    if "weight_sum" in scalars:
        state["weight_sum"] = _number("weight_sum", theirs.get("weight_sum"))
    if stage is None:
        return state
    # HeavyBall leaves the number of terms out of its checkpoints.
    if any(torch.as_tensor(block.get("fit_total", 0)).any() for block in blocks):
        raise ValueError(
            "precond_grad_accum has summed an unknown number of gradients; it must be saved "
            "just after a step that fits the preconditioner"
        )
    schedule = _mapping("inner_group", shared.get("inner_group"))
    state["refresh_step"] = int(_number("its step", schedule.get("cumulative_prob_prob_step")))
    state["refresh_credit"] = _number("cumulative_prob", schedule.get("cumulative_prob"))
    if isinstance(stage, LowRankStage):
        return state | _low_rank(blocks[0], param, group, theirs)
    count = _number("step_count", theirs.get("step_count"))
    dtype = torch.promote_types(param.dtype, torch.float32)
    for index, (region, members) in enumerate(zip(regions, by_region, strict=True)):
        specs = stage.specs(region.shape, group)
        if isinstance(stage, ShampooRotation):
            weight = 1 - group["shampoo_beta"] ** count
            tensors = [_shampoo(block, specs, weight) for block in members]
        else:
            tensors = [_kronecker(block, specs, region.shape) for block in members]
        for spec, each in zip(specs, zip(*tensors, strict=True), strict=True):
            stored = torch.float64 if spec.wide else spec.dtype or dtype
            state[spec.key(index)] = torch.stack(each).to(stored)
    return state


def _by_region(blocks: list[Block], regions: Sequence[Region]) -> list[list[Block]]:
    """Each region's blocks, in Flatout's order. In HeavyBall's, the first axis runs fastest."""
    corners = [
        [corner[::-1] for corner in itertools.product(*map(_starts, region.cuts))]
        for region in regions
    ] or [[()]]
    ordered = sorted(itertools.chain(*corners))
    if len(blocks) != len(ordered):
        raise ValueError(f"a parameter has {len(blocks)} blocks; it must have {len(ordered)}")
    at = dict(zip(ordered, blocks, strict=True))
    return [[at[corner] for corner in each] for each in corners]


def _starts(cut: tuple[int, int, int]) -> range:
    start, pieces, size = cut
    return range(start, start + pieces * size, size)


def _joined(
    key: str, by_region: list[list[Block]], regions: Sequence[Region], shape: Shape
) -> Tensor:
    """The blocks' pieces of a moment, as one tensor of the parameter's shape."""
    if not regions:
        return _shaped(key, by_region[0][0][key], shape)
    stacks = [
        torch.stack([_shaped(key, block.get(key), region.shape) for block in members])
        for region, members in zip(regions, by_region, strict=True)
    ]
    whole = stacks[0].new_empty((1, *shape))
    for region, stack in zip(regions, stacks, strict=True):
        with region.edit(whole) as target:
            target.copy_(stack)
    return whole[0]


def _shampoo(block: Block, specs: Sequence[StateSpec], weight: float) -> list[Tensor]:
    """HeavyBall's factors are corrected for their bias, and its bases have vectors in columns."""
    axes = [spec.axis for spec in specs if spec.name == "factor"]
    factors, bases = (_by_axis(name, block, axes) for name in ("factor", "q"))
    tensors = []
    for spec in specs:
        if spec.name == "weight":
            tensors.append(torch.tensor(weight, dtype=torch.float64, device="cpu"))
        elif spec.name == "factor":
            tensors.append(_shaped("GG", factors[spec.axis], spec.shape) * weight)
        else:
            tensors.append(_shaped("Q", bases[spec.axis], spec.shape).mT)
    return tensors


def _kronecker(block: Block, specs: Sequence[StateSpec], shape: Shape) -> list[Tensor]:
    axes = list(range(len(shape)))
    factors, bounds = (_by_axis(name, block, axes) for name in ("q", "bound"))
    tensors = []
    for spec in specs:
        if spec.axis is None:
            tensors.append(torch.stack([_shaped("a bound", x, ()) for x in bounds.values()]))
        elif spec.name == "basis":
            rotated = [x.axis for x in specs if x.name == "basis"]
            basis = _by_axis("basis", block, rotated)[spec.axis]
            tensors.append(_shaped("Q_basis", basis, spec.shape).mT)
        else:
            factor = _factor(factors[spec.axis], (shape[spec.axis],) * len(spec.shape))
            if spec.name == "q_squared":  # HeavyBall fills its cache only while fits are rare.
                factor = factor.to(torch.promote_types(factor.dtype, torch.float32))
                factor = factor.mT @ factor
            elif factor.shape != spec.shape:
                packed = factor.new_empty((1, *spec.shape))
                packing.pack(factor[None], packed)
                factor = packed[0]
            tensors.append(factor)
    return tensors


def _factor(saved: Any, shape: Shape) -> Tensor:
    """One of PSGD's factors, which `store_triu_as_line` saves as a shape and a triangle's rows."""
    match saved:
        case (None, values):
            return _shaped("Q", values, shape)
        case (_, values) if len(shape) == 2:
            line = _shaped("Q's triangle", values, (math.comb(shape[0] + 1, 2),))
            upper = torch.ones(shape, dtype=torch.bool, device=line.device).triu_()
            return line.new_zeros(shape).masked_scatter_(upper, line)
    return _shaped("Q", saved, shape)


def _low_rank(block: Block, param: Tensor, group: Group, theirs: Mapping[str, Any]) -> StateDict:
    rank = rank_of(group)
    state: StateDict = {
        name: _shaped(name, block.get(name), (*param.shape, rank)).reshape(-1, rank)
        for name in ("u", "w")
    }
    state["d"] = _shaped("d", block.get("d"), param.shape).reshape(-1)
    last_fit = theirs.get("precond_step")
    state["fits"] = 0 if last_fit is None else int(_number("precond_step", last_fit)) + 1
    return state


def _by_axis(name: str, block: Block, axes: Sequence[int | None]) -> dict[int | None, Any]:
    saved = block.get(name)
    if not isinstance(saved, list | tuple):
        raise ValueError(f"{name!r} is a {type(saved).__name__}; it must be a list")
    present = [x for x in saved if x is not None]
    if len(present) != len(axes):
        raise ValueError(f"a block has {len(present)} of {name!r}; it must have {len(axes)}")
    return dict(zip(axes, present, strict=True))


def _shaped(name: str, value: Any, shape: Shape) -> Tensor:
    """`value` with this shape, from which its own may differ only by axes of size 1."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name!r} is a {type(value).__name__}; it must be a tensor")
    if [size for size in value.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"{name!r} has shape {tuple(value.shape)}; it must be {tuple(shape)}")
    return value.detach().reshape(shape)


def _number(name: str, value: Any) -> float:
    number = _shaped(name, value, ()).item() if isinstance(value, Tensor) else value
    check_number(name, number, at_least=0)
    return float(number)


def _mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} is a {type(value).__name__}; it must be a dict")
    return value
