"""The `flatout` command: argument parsing and printing. Commands import what they need late."""

import sys
from collections.abc import Sequence

import typer

from flatout.cli import bench, doctor, pad, results, run, tune
from flatout.runtime.optional import MissingExtraError

# Plain help starts several times faster than Rich's.
app = typer.Typer(
    help="Speed up a PyTorch program, or check and time kernels on this machine.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(run.app)
app.add_typer(bench.app, name="bench")
app.add_typer(results.app)
app.add_typer(doctor.app)
app.add_typer(tune.app)
app.add_typer(pad.app, name="pad")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 when all is well, 1 for a wrong result or a regression, 2 for bad input."""
    try:
        app(arguments, prog_name="flatout")
    except (ValueError, MissingExtraError) as error:
        print("flatout:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2)
