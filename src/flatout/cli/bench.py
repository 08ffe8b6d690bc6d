"""`flatout bench`: the flags that every run takes, joined with each suite's own."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from flatout.bench.results import has_faults
from flatout.bench.runner.sources import SUITES, Source
from flatout.cli.options import Force


class _SuiteOrFile(TyperGroup):
    """A group whose first word is a subcommand if it names a suite, and otherwise its argument."""

    allow_extra_args = False
    allow_interspersed_args = True

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> Any:
        if args and (suite := self.commands.get(args[0])):
            return suite.make_context(f"{info_name} {args[0]}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


def _any_target(
    target: Annotated[str | None, typer.Argument(metavar="SUITE|FILE.py")] = None,
) -> dict[str, Any]:
    """Check and time the headline cases, one suite, or your own file of cases.

    Each suite, listed below, has flags of its own: see `flatout bench SUITE --help`.
    """
    return {"target": target}


def _with_common_flags(suite: str | None, flags: Callable[..., dict[str, Any]]) -> Any:
    """A command with the parameters of `flags`, and then those of `_run`."""
    own = inspect.signature(flags, eval_str=True).parameters
    common = list(inspect.signature(_run).parameters.values())[2:]

    def command(**values: Any) -> None:
        chosen = flags(**{name: values.pop(name) for name in own})
        if "instead" in chosen:  # A suite's flags may ask for something other than timings.
            chosen["instead"](**values)
        else:
            _run(suite or chosen.pop("target"), chosen, **values)

    command.__doc__ = flags.__doc__
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own.values(), *common)]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _run(
    target: str | None,
    flags: dict[str, Any],
    quick: Annotated[bool, typer.Option("--quick", help="Fewer cases, peers and samples.")] = False,
    details: Annotated[
        bool, typer.Option("--details", help="Print every figure of every candidate.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:N, cpu or mps. [default: cuda if present]")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Save the results here as they arrive.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the cases that the --json file already has.")
    ] = False,
    csv: Annotated[Path | None, typer.Option(help="Also write the table as CSV.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw the sweeps, or the speed-ups: .png, .svg, .pdf.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the cases' names.")] = False,
    filters: Annotated[
        list[str] | None,
        typer.Option(
            "--filter",
            metavar="TEXT",
            help="Only cases with this text or glob in their name. Repeatable.",
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=0, help="Sampling time for a case. [default: 1; 0.2 with --quick]"),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, help="Seconds until a candidate counts as hung.")
    ] = 600.0,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="Seeds the inputs.")] = 0,
    force: Force = False,
) -> None:
    from flatout.bench.report import plots, programs, terminal
    from flatout.bench.runner.supervisor import Job, WorkerLostError, list_cases, supervise

    if resume and json is None:
        raise ValueError("--resume needs --json, to name the file to continue")
    if plot is not None:
        plots.check_image_path(plot)
    if seconds is None:
        seconds = 0.2 if quick else 1.0
    sampling = {"seconds": seconds, **flags.pop("sampling", {})}
    job = Job(Source(target, flags, quick, tuple(filters or ())), device, seed, sampling, timeout)

    try:
        if list_only:
            for name in list_cases(job):
                terminal.print_line(name)
            return
        overview = programs.Overview if target == "programs" else terminal.Overview
        view = terminal.Details if details else overview
        results = supervise(
            job, json, resume=resume, csv=csv, plot=plot, force=force, make_view=view
        )
    except WorkerLostError as error:
        print(f"flatout: the benchmark could not run: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        advice = f" Finished cases are in {json}; add --resume to go on." if json else ""
        print(f"\nflatout: interrupted.{advice}", file=sys.stderr)
        raise typer.Exit(130) from None

    if has_faults(results):
        raise typer.Exit(1)
    if not results.ok:
        raise ValueError("nothing was checked: every candidate under test was skipped")


app = typer.Typer(cls=_SuiteOrFile, invoke_without_command=True, subcommand_metavar="")
app.callback()(_with_common_flags(None, _any_target))
for _suite in SUITES:
    _flags = importlib.import_module(f"flatout.cli.suites.{_suite}").flags
    app.command(_suite)(_with_common_flags(_suite, _flags))
