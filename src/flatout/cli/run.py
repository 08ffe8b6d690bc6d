"""`flatout run`: a program, as it stands, on Flatout's kernels."""

from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

app = typer.Typer()
_TAKE_A_VALUE = ("--only", "--except", "-o", "--output")


class _UpToTheProgram(TyperCommand):
    """As for Python, all that follows the script or `-m` is the program's, even `--help`."""

    def parse_args(self, context, args: list[str]) -> list[str]:  # type: ignore[no-untyped-def]
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] not in ("-", "--"):
            if args[at].startswith("-m"):
                break
            at += 1 + (args[at] in _TAKE_A_VALUE)
        if at < len(args) and args[at] != "--":
            args = [*args[:at], "--", *args[at:]]
        return super().parse_args(context, args)


@app.command(cls=_UpToTheProgram, no_args_is_help=True)
def run(
    program: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGS]...")],
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PART",
            help="optimizer, clipping, padding, ops, layers, or a family of ops. Repeatable.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option("--except", metavar="PART", help="Leave this to torch. Repeatable."),
    ] = None,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Compare the first calls of each kind with torch's."),
    ] = False,
    compile: Annotated[
        bool,
        typer.Option("--compile", help="Also give the model's repeated blocks to torch.compile."),
    ] = False,
    profile: Annotated[
        bool,
        typer.Option("--profile", help="Time steps with and without each part; suggest edits."),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Write the profile there, as a page."),
    ] = None,
) -> None:
    """Run a Python program, with torch's slow calls replaced by Flatout's.

    It exits as the program does, after printing on stderr what was replaced and what was not.
    """
    from flatout.acceleration.settings import Settings, split_names
    from flatout.acceleration.startup import run_python

    folder = None if output is None else str(output.absolute())
    chosen = split_names(only or ()), split_names(exclude or ())
    settings = Settings(*chosen, verify, compile, profile, folder)
    settings.check()
    if program == ["-m"]:
        raise ValueError("-m needs the name of a module")
    if not program[0].startswith("-") and not Path(program[0]).exists():
        raise ValueError(f"{program[0]}: there is no such file")
    run_python(settings, program)
