"""Which optimizer trains a small GPT furthest, and how soon, when each has its best rate."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flatout import optim
from flatout.bench.machine import resolve_device
from flatout.bench.report import plots, terminal
from flatout.bench.report.tables import seconds
from flatout.bench.suites.optimizer.language_model import Method, Run, Size, Trainer, read_text
from flatout.runtime.checks import check_choice
from flatout.runtime.files import JsonFormat, check_outputs
from flatout.runtime.optional import require
from flatout.runtime.progress import progress

ON_A_GPU = Size(width=256, heads=4, layers=4, context=256, batch=32, steps=400)
ON_A_CPU = Size(width=64, heads=2, layers=2, context=32, batch=16, steps=100)

_FILE = JsonFormat("flatout-convergence", version=1, size_limit=16 << 20)
_SUBJECT = "bench optimizer --convergence"
_MOST_RUNS = 8
_COMPILING_STEPS = 12  # Past the first refresh of every method.
_DECAY = {"weight_decay": 0.1}
_BETAS = {"betas": (0.9, 0.95)}


def _plain(kind: Any, **settings: Any) -> Method:
    return lambda blocks, rate: kind(blocks.parameters(), lr=rate, **_DECAY, **settings)


def _from_model(kind: Any, **settings: Any) -> Method:
    return lambda blocks, rate: kind.from_model(blocks, rate, exclude=[], **_DECAY, **settings)


# Each with the rate at which its search starts. Other settings are the classes' defaults.
METHODS: dict[str, tuple[Method, float]] = {
    "AdamW": (_plain(optim.AdamW, **_BETAS), 2e-3),
    "AdamW-8bit": (_plain(optim.AdamW, **_BETAS, state_dtype=torch.int8), 2e-3),
    "AdamW-4bit": (_plain(optim.AdamW, **_BETAS, state_dtype=torch.int4), 2e-3),  # type: ignore[attr-defined]
    "Muon": (_from_model(optim.MuonAdamW), 4e-3),
    "Muon-parts": (_from_model(optim.MuonAdamW, split="parts"), 4e-3),
    "Muon-heads": (_from_model(optim.MuonAdamW, split="heads"), 4e-3),
    "NorMuon": (_from_model(optim.NorMuon), 4e-3),
    "Dion": (_from_model(optim.Dion), 8e-3),
    "HyperBallMuon": (_from_model(optim.HyperBallMuon), 3.2e-2),
    "SOAPMuon": (_from_model(optim.SOAPMuon), 4e-3),
    "SOAP": (_plain(optim.SOAP), 4e-3),
    "HyperBallSOAP": (_plain(optim.HyperBallSOAP), 3.2e-2),
    "HyperBallKLSOAP": (_plain(optim.HyperBallKLSOAP), 3.2e-2),
    "PSGDKron": (_plain(optim.PSGDKron), 2e-3),
}


def compare(
    names: Sequence[str] | None,
    steps: int | None,
    text: Path | None,
    *,
    device: str | None,
    seed: int,
    quick: bool,
    list_only: bool,
    json: Path | None,
    plot: Path | None,
    force: bool,
) -> None:
    """Tune, train and print. `json` and `plot` are rewritten as each method is done."""
    names = list(dict.fromkeys(names or METHODS))
    for name in names:
        check_choice("optimizer", name, METHODS)
    if list_only:
        for name in names:
            terminal.print_line(name)
        return
    if plot is not None:
        plots.check_image_path(plot)
    outputs = [(json, _FILE.read), (plot, plots.recogniser(_SUBJECT))]
    check_outputs(outputs, inputs=[text] if text else [], force=force)

    place = resolve_device(device)
    size = ON_A_GPU if place.type == "cuda" else ON_A_CPU
    trainer = Trainer(read_text(text), replace(size, steps=steps or size.steps), place, seed)
    title = _title(trainer, text)
    terminal.print_line(title)
    tried: dict[str, list[Run]] = {}
    with progress("Training", len(names)) as advance:
        for name in names:
            method, rate = METHODS[name]
            trainer.run(method, rate, _COMPILING_STEPS)
            train = functools.partial(trainer.run, method)
            tried[name] = [train(rate)] if quick else search(train, rate)
            if json is not None:
                _save(json, title, trainer.size, tried)
            if plot is not None:
                plots.save(_curves(title, tried), plot, _SUBJECT)
            advance(1)
    _print(tried)


def search(train: Callable[[float], Run], rate: float) -> list[Run]:
    """Runs by rising rate, a factor of 2 apart, until the best has a worse one on each side."""
    runs = [train(rate)]
    while len(runs) < _MOST_RUNS:
        if _best(runs) is runs[0]:
            runs.insert(0, train(runs[0].rate / 2))
        elif _best(runs) is runs[-1]:
            runs.append(train(runs[-1].rate * 2))
        else:
            break
    return runs


def _best(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda run: run.final_loss)


def _title(trainer: Trainer, text: Path | None) -> str:
    size, device = trainer.size, trainer.device
    weights = sum(map(nn.Parameter.numel, trainer.model.parameters()))
    source = "Python's standard library" if text is None else text.name
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return (
        f"A GPT of {weights / 1e6:.2g}M weights, {size.steps} steps of "
        f"{size.batch * size.context:,} bytes ({trainer.epochs:.2g} epochs of {source}), on {card}"
    )


def _print(tried: Mapping[str, list[Run]]) -> None:
    lines = []
    for name, runs in sorted(tried.items(), key=lambda each: _best(each[1]).final_loss):
        best = _best(runs)
        is_tuned = best is not runs[0] and best is not runs[-1]
        lines.append(
            [
                name,
                f"{best.rate:g}" + ("" if is_tuned else " (not tuned)"),
                f"{best.final_loss:.3f}" if math.isfinite(best.final_loss) else "diverged",
                seconds(best.seconds[-1]),
                f"{best.state_bytes:.1f}",
            ]
        )
    terminal.print_table(["Optimizer", "Rate", "Held-out loss", "Time", "State, B/weight"], lines)


def _save(path: Path, title: str, size: Size, tried: Mapping[str, list[Run]]) -> None:
    def entry(run: Run) -> dict[str, Any]:
        return asdict(run) | {"losses": [x if math.isfinite(x) else None for x in run.losses]}

    methods = {name: list(map(entry, runs)) for name, runs in tried.items()}
    _FILE.write(path, {"title": title, "size": asdict(size), "runs": methods})


def _curves(title: str, tried: Mapping[str, list[Run]]) -> Any:
    module = require("matplotlib.figure", extra="report")
    figure = module.Figure(figsize=(12, 5), layout="constrained")
    by_time, by_step = figure.subplots(1, 2, sharey=True)
    for index, (name, runs) in enumerate(tried.items()):
        best, style = _best(runs), {"color": f"C{index}", "linestyle": "-" if index < 10 else "--"}
        by_time.plot(best.seconds, best.losses, **style)
        by_step.plot(best.steps, best.losses, **style, label=f"{name}, {best.rate:g}")
    by_time.set(xlabel="seconds of training", ylabel="held-out loss, nats a byte")
    by_step.set(xlabel="steps")
    figure.legend(loc="outside right center")
    figure.suptitle(title, parse_math=False)
    return figure
