"""The flags of `flatout bench optimizer`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

Names = list[str] | None


def flags(
    optimizer: Annotated[
        Names, typer.Option(help="A class to time, such as AdamW or Muon. Repeatable.")
    ] = None,
    library: Annotated[
        Names,
        typer.Option(
            help="flatout, torch, heavyball, optimi, torchao, bitsandbytes or flashoptim. "
            "Repeatable; by default all present."
        ),
    ] = None,
    dtype: Annotated[
        Names, typer.Option(help="float32, bfloat16 or float16. Repeatable; by default float32.")
    ] = None,
    shape: Annotated[
        Names, typer.Option(help="One parameter's shape, such as 768x3072. Repeat it for each.")
    ] = None,
    workload: Annotated[
        Names, typer.Option(help="square, gpt2, gpt2-matrices or lora. Repeatable.")
    ] = None,
    compile_step: Annotated[
        bool,
        typer.Option(help="Let HeavyBall compile, which takes minutes. Otherwise it is eager."),
    ] = False,
    fused: Annotated[
        bool | None, typer.Option(help="Time only torch's fused step, or only its default one.")
    ] = None,
    update_precond: Annotated[
        bool | None, typer.Option(help="Refresh preconditioners on every step, or never.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps in a window [300].")] = None,
    warmup: Annotated[int | None, typer.Option(min=0, help="Untimed steps first [20].")] = None,
    windows: Annotated[int | None, typer.Option(min=1, help="Timed windows [6].")] = None,
    convergence: Annotated[
        bool,
        typer.Option(
            "--convergence",
            help="Instead, train a small GPT with each optimizer at its best rate, for --steps. "
            "--quick skips the search for that rate, and --plot draws the losses.",
        ),
    ] = False,
    text: Annotated[
        Path | None,
        typer.Option(help="What --convergence trains on. [default: Python's standard library]"),
    ] = None,
) -> dict[str, Any]:
    """Time optimizer steps against torch's and HeavyBall's.

    With no optimizer, dtype, shape or workload named, it surveys the whole family, and takes only
    as many steps as each measurement needs.
    """
    chosen: dict[str, Any] = {
        "optimizer": optimizer,
        "library": library,
        "dtype": dtype,
        "shape": shape,
        "workload": workload,
        "compile_step": compile_step,
        "fused": fused,
        "update_precond": update_precond,
    }
    if convergence:
        timing = {**chosen, "compile_step": compile_step or None, "optimizer": None}
        timing |= {"warmup": warmup, "windows": windows}
        unfit = {f"--{name.replace('_', '-')}": x is not None for name, x in timing.items()}
        return {"instead": functools.partial(_converge, optimizer, steps, text, unfit)}
    if text is not None:
        raise ValueError("--text needs --convergence")
    if any(x is not None for x in (optimizer, dtype, shape, workload, steps, warmup, windows)):
        chosen["sampling"] = {
            "calls": steps or 300,
            "warmup": 20 if warmup is None else warmup,
            "rounds": windows or 6,
        }
    return chosen


def _converge(
    names: Names, steps: int | None, text: Path | None, unfit: dict[str, bool], **common: Any
) -> None:
    del common["timeout"]
    for name in ("details", "resume", "csv", "filters"):
        unfit["--filter" if name == "filters" else f"--{name}"] = bool(common.pop(name))
    unfit["--seconds"] = common.pop("seconds") is not None
    if given := [flag for flag, is_given in unfit.items() if is_given]:
        raise ValueError(f"{given[0]} is for timing steps; it cannot be used with --convergence")
    from flatout.bench.suites.optimizer.convergence import compare

    compare(names, steps, text, **common)
