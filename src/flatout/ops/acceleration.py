"""Putting the kernels in the place of torch's own, in its dispatcher."""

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
from flatout.runtime.checks import check_choice
from flatout.runtime.gates import Family, Gate, Replacements, Rule, replaced

# A number that torch has wrapped in a tensor reaches Python unwrapped.
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_FEWEST_ELEMENTS = 2**14  # With fewer, no op keeps the card for as long as its call keeps the host.


@contextmanager
def accelerate(*families: str) -> Iterator[None]:
    """Make torch's own calls on CUDA tensors reach the kernels that win, inside a `with` block.

    The kernels are registered in torch's dispatcher, so functions, methods, modules, operators and
    backward passes all reach them. In-place and `out=` forms are not replaced, but for `copy_` and
    `index_add_`. This holds on every thread. Blocks may nest, and the last one to end restores
    torch's kernels.

    Small calls, and dense ones that torch does as well, go straight to torch, and repeated ones
    never enter Python. The C++ for that takes half a minute to build on a machine's first use.
    Without a C++ compiler, the families that programs call most often are left to torch.

    Args:
        *families: Any of `"scan"`, `"reduction"`, `"elementwise"`, `"index"`, `"grid_sample"`,
            `"copy"`, `"selection"`, `"scatter"`, `"softmax"`, `"normalization"` and
            `"interpolate"`. By default all are replaced.

    Raises:
        ValueError: For an unknown family.
    """
    for family in families:
        check_choice("family", family, FAMILIES)
    with ExitStack() as stack:
        for family in families or FAMILIES:
            stack.enter_context(replaced(FAMILIES[family]))
        yield


def _elementwise_gate(overload: str) -> Gate:
    rule = Rule.ALWAYS if overload in elementwise.COSTLY else Rule.UNLESS_UNIFORM
    return Gate(elementwise.FEWEST_ELEMENTS, rule)


def _with_numbers(overload: str, kernel: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """A saved kernel takes no Python number for a tensor. The op's `out=` form does."""
    if all(isinstance(each, Tensor) for each in operands):
        return kernel(*operands, **options)
    name = overload.partition(".")[0]
    dtype = elementwise.result_dtype(name, operands[0], operands[1] if operands[1:] else None)
    device = next((each.device for each in operands if isinstance(each, Tensor)), "cpu")
    return getattr(torch, name)(
        *operands, **options, out=torch.empty(0, dtype=dtype, device=device)
    )


def _copying_number(
    _: str, kernel: Callable[..., Any], target: Any, source: Any, *rest: Any
) -> Any:
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=_WIDEST[type(source)], device="cpu")
    return kernel(target, source, *rest)


def _family(
    name: str, replacements: Replacements, fewest: int, rule: Rule = Rule.ALWAYS, **traits: Any
) -> Family:
    return Family(name, replacements, lambda overload: Gate(fewest, rule), **traits)


_FREQUENT_LAYER: dict[str, Any] = {"is_above_autograd": True, "is_frequent": True}
FAMILIES = {
    family.name: family
    for family in (
        _family("scan", scan.REPLACEMENTS, _FEWEST_ELEMENTS),
        _family("reduction", reduction.REPLACEMENTS, reduction.FEWEST_ELEMENTS, is_frequent=True),
        Family(
            "elementwise",
            elementwise.REPLACEMENTS,
            _elementwise_gate,
            is_frequent=True,
            hand_back=_with_numbers,
        ),
        _family("index", indexing.REPLACEMENTS, _FEWEST_ELEMENTS, is_frequent=True),
        _family("grid_sample", sampling.REPLACEMENTS, _FEWEST_ELEMENTS),
        _family(
            "copy",
            copying.REPLACEMENTS,
            copying.FEWEST_ELEMENTS,
            Rule.UNLESS_NARROWING,
            is_frequent=True,
            hand_back=_copying_number,
        ),
        _family("selection", selection.REPLACEMENTS, selection.FEWEST_ELEMENTS),
        _family("scatter", scatter.REPLACEMENTS, scatter.FEWEST_ELEMENTS),
        _family("softmax", softmaxes.COMPOSITES, differentiable.FEWEST_ELEMENTS, **_FREQUENT_LAYER),
        _family(
            "normalization",
            normalization.COMPOSITES,
            differentiable.FEWEST_ELEMENTS,
            **_FREQUENT_LAYER,
        ),
        _family("interpolate", resizing.COMPOSITES, _FEWEST_ELEMENTS, is_above_autograd=True),
    )
}
