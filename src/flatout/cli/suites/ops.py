"""The flags of `flatout bench ops`."""

from typing import Annotated, Any

import typer


def flags(
    groups: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[GROUP]...",
            help="Any of index, unary, binary, reduction, scan, scan_with_indices, "
            "grid_sampler_2d, large, grid_large, softmax, normalization, copies, interpolate, "
            "selection and scatter. By default, all.",
        ),
    ] = None,
    compiled: Annotated[
        bool, typer.Option(help="Time torch.compile too, which takes seconds a case to compile.")
    ] = True,
) -> dict[str, Any]:
    """The 197 cases of PyTorch's op benchmark, larger ones, and models' layers.

    On CUDA, Flatout runs against eager, torch.compile, FlagGems and Liger. Elsewhere, where Flatout
    would only call eager, eager runs against torch.compile.
    """
    return {"groups": groups or None, "compiled": compiled}
