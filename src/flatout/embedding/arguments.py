"""The checks on a table's arguments that need no look at the device."""

import torch
from torch import Tensor

from flatout.runtime.checks import FLOATS, check_integer, check_tensor

MODES = ("sum", "mean", "max")
_ID_DTYPES = (torch.int64, torch.int32)
_MOST_IDS = 2**31 - 2**16  # Plans hold positions as int32.


def check_bags(
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    *,
    mode: str,
    closing: str,
    tables: int = 1,
) -> None:
    check_ids(input)
    if input.ndim == 2 and offsets is None:
        bags = input.shape[0]
    elif input.ndim == 1 and offsets is not None:
        check_tensor("offsets", offsets, dtypes=_ID_DTYPES, ndim=1)
        bags = offsets.shape[0] - (0 if closing == "absent" else 1)
    else:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and offsets is "
            f"{'None' if offsets is None else 'given'}; input must be 1-dimensional with offsets, "
            "or 2-dimensional without"
        )
    if bags < 0:
        raise ValueError("offsets is empty; it must hold at least the closing offset")
    if bags % tables:
        raise ValueError(
            f"the batch has {bags} bags; it must have as many for each of {tables} tables"
        )
    if weights is not None:
        check_tensor("per_sample_weights", weights, dtypes=FLOATS)
        if weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights has shape {tuple(weights.shape)}; it must have input's, "
                f"{tuple(input.shape)}"
            )
        if mode != "sum":
            raise ValueError(f"per_sample_weights is given with mode {mode!r}; it needs 'sum'")


def check_ids(input: Tensor) -> None:
    check_tensor("input", input, dtypes=_ID_DTYPES)
    if input.numel() > _MOST_IDS:
        raise ValueError(f"input has {input.numel()} ids; a call takes at most {_MOST_IDS}")


def unnest_bags(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids, offsets and weights of bags given as a nested tensor. The offsets are closed."""
    check_jagged(input)
    if input.ndim != 2 or offsets is not None:
        raise ValueError(
            f"input is nested with {input.ndim} dimensions and offsets is "
            f"{'None' if offsets is None else 'given'}; it must have 2, and no offsets"
        )
    if weights is not None:
        check_tensor("per_sample_weights", weights)
        if not weights.is_nested:
            raise ValueError("per_sample_weights is not nested; it must be, as input is")
        weights = weights.values()
    return input.values(), input.offsets(), weights  # type: ignore[attr-defined]


def check_jagged(input: Tensor) -> None:
    if input.layout != torch.jagged or not input.is_contiguous():
        raise ValueError(
            f"input is nested with layout {input.layout}; it must be torch.jagged, and contiguous"
        )


def refuse_weight(attribute: str) -> None:
    """Called for each attribute that is set. A new `weight` would be stored, and never read."""
    if attribute == "weight":
        raise TypeError(
            "a tensor-train table has cores and no weight, so it cannot share or take one. To tie "
            "an output layer to it, compute F.linear(hidden, table.full_weight()); to start from "
            "a dense table, use from_pretrained"
        )


def wrap_padding_idx(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    check_integer("padding_idx", padding_idx, at_least=-rows, at_most=rows - 1)
    return int(padding_idx % rows)
