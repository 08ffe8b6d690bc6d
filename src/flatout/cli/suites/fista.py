"""The flags of `flatout bench fista`."""

from typing import Annotated, Any

import typer


def flags(
    rows: Annotated[int | None, typer.Option(help="Rows to encode. Default: 512.")] = None,
    features: Annotated[int | None, typer.Option(help="A row's length. Default: 768.")] = None,
    atoms: Annotated[
        list[int] | None,
        typer.Option(help="An atom count to sweep; repeat it. Other cases use the largest."),
    ] = None,
    iterations: Annotated[
        list[int] | None,
        typer.Option(help="An iteration count to sweep; repeat it. Default: 10, 20, ..., 240."),
    ] = None,
    gap: Annotated[float, typer.Option(help="The relative duality gap to time.")] = 1e-4,
    signed: Annotated[bool, typer.Option("--signed", help="Allow negative codes.")] = False,
) -> dict[str, Any]:
    """Sparse coding: sweeps, patches, the time to a gap, large dictionaries, OMP and learning."""
    return {
        "rows": rows,
        "features": features,
        "atoms": atoms,
        "iterations": iterations,
        "gap": gap,
        "signed": signed,
    }
