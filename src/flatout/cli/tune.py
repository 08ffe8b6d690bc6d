"""`flatout tune`."""

import sys
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def tune(
    families: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FAMILY]...",
            help="optim, matrix, sparse_coding, embedding, scan, reduction, elementwise, index, "
            "grid_sample or padding. [default: all]",
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cuda or cuda:N. [default: cuda]")] = None,
    padding_samples: Annotated[
        int, typer.Option(min=0, help="Products to time for the padding model; 0 for no model.")
    ] = 1000,
) -> None:
    """Find the fastest launch settings for this card, and use them from now on.

    It takes some minutes, and needs the card to itself. Run it again to resume.
    """
    from flatout.bench import tuning
    from flatout.bench.machine import resolve_device
    from flatout.bench.runner.supervisor import WorkerLostError

    try:
        all_right = tuning.tune(resolve_device(device), families or (), padding_samples)
    except WorkerLostError as error:
        print(f"flatout: the trials could not run: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("\nflatout: interrupted. The same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
    if not all_right:
        raise typer.Exit(1)
