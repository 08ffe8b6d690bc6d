"""The flags of `flatout bench programs`."""

from typing import Annotated, Any

import typer


def flags(
    losses: Annotated[
        int, typer.Option(min=1, help="For how many steps the losses must agree with torch's.")
    ] = 5,
    whole_models: Annotated[
        bool,
        typer.Option("--whole-models", help="Also time torch.compile(model). It takes far longer."),
    ] = False,
) -> dict[str, Any]:
    """Whole steps of ordinary programs: plain, under `flatout run`, and each of those compiled.

    torch.compile is given the same regions as `--compile` takes: the repeated blocks, and the head
    with its loss. The programs need transformers, and some need accelerate, peft or timm.
    """
    return {"losses": losses, "whole_models": whole_models}
