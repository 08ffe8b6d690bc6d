"""`flatout pad`: collect timings, train a padding model on them, and judge it."""

from __future__ import annotations

import functools
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flatout.cli.options import Force
from flatout.runtime.files import BadFileError, check_outputs

if TYPE_CHECKING:
    import torch

    from flatout.padding.gemm import Gemm
    from flatout.padding.model import Card, Model
    from flatout.padding.training.evaluate import Evaluation
    from flatout.padding.training.shapes import Limits

app = typer.Typer(help="Learn when to pad matrix products on this card.", no_args_is_help=True)

_DEFAULT_SAMPLES = 1000
_REGRETS = "pad evaluate"  # What its plots are marked with.


class Mode(StrEnum):
    COLLECT_DATA = "COLLECT_DATA"
    USE_HEURISTIC = "USE_HEURISTIC"


class Format(StrEnum):
    flatout = "flatout"
    autoheuristic = "autoheuristic"


class Dtype(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    tf32 = "tf32"


Logs = Annotated[list[Path], typer.Argument(metavar="LOG...", help="Flatout's or AutoHeuristic's.")]
MixCards = Annotated[bool, typer.Option("--mix-cards", help="Allow timings from other cards.")]


@app.callback()
def _plain_warnings(context: typer.Context) -> None:
    context.with_resource(_warnings_as_lines())


@app.command()
def collect(
    context: typer.Context,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The log to write, or to resume.")
    ] = None,
    num_samples: Annotated[
        int | None,
        typer.Option(min=1, help="Those in the log included. [default: 1000, or all of --shapes]"),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:N, N or cpu. [default: cuda if present]")
    ] = None,
    autoheuristic_mode: Annotated[
        Mode,
        typer.Option(case_sensitive=False, help="USE_HEURISTIC judges a model on the timings."),
    ] = Mode.COLLECT_DATA,
    seed: Annotated[int, typer.Option(min=0, help="Picks the shapes.")] = 0,
    max_flops: Annotated[
        float | None, typer.Option(help="Cap on a product's FLOPs. [default: 2e12; 2e7 on a CPU]")
    ] = None,
    dtype: Annotated[
        list[Dtype] | None, typer.Option(case_sensitive=False, help="Only this. Repeatable.")
    ] = None,
    model_like: Annotated[
        bool, typer.Option("--model-like", help="Draw the shapes of linear layers and attention.")
    ] = False,
    shapes: Annotated[
        Path | None, typer.Option(help="Time the shapes in this CSV file, with columns m, k, n.")
    ] = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Only shapes that no model is trained on.")
    ] = False,
    model: Annotated[
        Path | None, typer.Option(help="For USE_HEURISTIC. [default: the shipped model]")
    ] = None,
    log_format: Annotated[
        Format, typer.Option("--format", help="The log's: Flatout's, or PyTorch's.")
    ] = Format.flatout,
    mix_cards: MixCards = False,
) -> None:
    """Time each way of padding on a sample of products. Run it again to resume.

    Under torchrun the ranks share the work, each on a card of its own.
    """
    from flatout.padding.decide import SHIPPED_MODEL
    from flatout.padding.model import Model, card_of
    from flatout.padding.training import collect as collecting
    from flatout.padding.training.evaluate import evaluate
    from flatout.padding.training.logs import is_held_out

    judging = autoheuristic_mode is Mode.USE_HEURISTIC
    if not judging and output is None:
        raise ValueError("collecting needs -o, to name the log")
    if not judging and model is not None:
        raise ValueError("--model is used only with --autoheuristic-mode USE_HEURISTIC")
    if shapes is not None and (model_like or dtype or max_flops is not None):
        raise ValueError("--shapes cannot be combined with --model-like, --dtype or --max-flops")
    ranks = context.with_resource(collecting.join_ranks())
    target = _device_for(device, ranks.size)
    judged = Model.load(model or SHIPPED_MODEL) if judging else None
    if judged is not None and not mix_cards:
        _check_covers(judged, [card_of(target)])

    limits = collecting.limits_for(target, max_flops)
    gemms = _listed(shapes) if shapes else _drawn(seed, limits, dtype, model_like)
    count = num_samples or (len(gemms) if isinstance(gemms, list) else _DEFAULT_SAMPLES)
    start = time.perf_counter()
    try:
        result = collecting.collect(
            filter(is_held_out, gemms) if held_out else gemms,
            count,
            target,
            output,
            log_format=log_format.value,
            mix_cards=mix_cards,
            ranks=ranks,
        )
    except KeyboardInterrupt:
        print("\nflatout: interrupted. The same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None

    if ranks.rank != 0:
        return
    if skipped := result.out_of_memory:
        _warn(f"{len(skipped)} shapes did not fit in memory, among them {skipped[0]}")
    if not result.samples:
        raise ValueError("no shape could be timed within the limits on FLOPs and memory")
    if len(result.samples) < count:
        _warn(f"only {len(result.samples)} of {count} samples could be taken")
    _say(
        f"Timed {len(result.samples) - result.resumed:,} products on {card_of(target).name} in "
        f"{time.perf_counter() - start:.1f} s; {result.resumed:,} were already in the log."
    )
    if judged is not None:
        _print_evaluation(evaluate(judged, result.samples))


@app.command()
def train(
    logs: Logs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's JSON file.")],
    max_leaves: Annotated[int, typer.Option(min=2, max=4096, help="Bounds the tree.")] = 128,
    mix_cards: MixCards = False,
    force: Force = False,
) -> None:
    """Fit a tree to logs, print its rules, and judge it on the shapes that were held out."""
    from flatout.padding.training.evaluate import evaluate
    from flatout.padding.training.logs import is_held_out, load_samples
    from flatout.padding.training.train import train

    samples = load_samples(logs, mix_cards=mix_cards)
    recognise = functools.partial(_check_model_is_for, {sample.card for sample in samples})
    check_outputs([(output, recognise)], inputs=logs, force=force)
    model = train(samples, max_leaves=max_leaves)
    model.save(output)
    unseen = [sample for sample in samples if is_held_out(sample.gemm)]
    _say(model.rules())
    _say(f"\nTrained on {len(samples) - len(unseen):,} samples, with {len(unseen):,} held out.")
    if unseen:
        _print_evaluation(evaluate(model, unseen))


@app.command()
def evaluate(
    model: Annotated[str, typer.Argument(help="A model's JSON file, or the word 'shipped'.")],
    logs: Logs,
    plot: Annotated[Path | None, typer.Option(help="Draw the regrets: .png, .svg, .pdf.")] = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Only shapes that no model is trained on.")
    ] = False,
    mix_cards: MixCards = False,
    force: Force = False,
) -> None:
    """Judge a model on logs, beside never padding, always padding and Inductor's rule."""
    from flatout.bench.report import plots
    from flatout.padding.training.evaluate import evaluate, regret_curves
    from flatout.padding.training.logs import is_held_out, load_samples

    if plot is not None:
        plots.check_image_path(plot)
    check_outputs([(plot, plots.recogniser(_REGRETS))], inputs=[model, *logs], force=force)
    judged = _load(model)
    samples = load_samples(logs, mix_cards=mix_cards)
    if not mix_cards:
        _check_covers(judged, {sample.card for sample in samples})
    evaluation = evaluate(judged, [s for s in samples if not held_out or is_held_out(s.gemm)])
    _print_evaluation(evaluation)
    if plot is not None:
        plots.save(regret_curves(evaluation), plot, _REGRETS)


@app.command()
def rules(
    model: Annotated[str, typer.Argument(help="A model's JSON file.")] = "shipped",
) -> None:
    """Print a model as readable rules."""
    _say(_load(model).rules())


def _load(name: str) -> Model:
    from flatout.padding.decide import SHIPPED_MODEL
    from flatout.padding.model import Model

    return Model.load(SHIPPED_MODEL if name == "shipped" else name)


def _device_for(name: str | None, world_size: int) -> torch.device:
    """Under torchrun, the ranks of a machine each take a card, unless `name` gives one."""
    import torch

    from flatout.bench.machine import resolve_device

    device = resolve_device(f"cuda:{name}" if name and name.isdecimal() else name)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size > 1 else 1
    if device.type == "cuda" and local_size > 1:
        local_rank = int(os.environ["LOCAL_RANK"])
        cards = torch.cuda.device_count() if name in (None, "cuda") else 1
        if local_size > cards and local_rank == 0:
            _warn("several ranks share a card, and will disturb each other's timings")
        if cards > 1:
            return torch.device("cuda", local_rank % cards)
    return device


def _listed(path: Path) -> list[Gemm]:
    from flatout.padding.training.logs import read_shapes

    listed = read_shapes(path)
    unaligned = [gemm for gemm in listed if not gemm.is_aligned]
    if not unaligned:
        raise BadFileError(path, "has only aligned shapes, which need no padding")
    if len(unaligned) < len(listed):
        _warn(f"{path}: leaving out {len(listed) - len(unaligned)} aligned shapes")
    return unaligned


def _drawn(
    seed: int, limits: Limits, dtypes: Sequence[Dtype] | None, model_like: bool
) -> Iterator[Gemm]:
    from flatout.padding.training import shapes

    draw = shapes.model_like if model_like else shapes.generated
    return draw(seed, limits, [each.value for each in Dtype if not dtypes or each in dtypes])


def _check_model_is_for(cards: Iterable[Card], path: Path) -> None:
    from flatout.padding.model import Model

    names = {card.name.casefold() for card in cards}
    for card in Model.load(path).cards:
        if card.name.casefold() not in names:
            raise BadFileError(path, f"is a model for {card.name}, which these logs are not from")


def _check_covers(model: Model, cards: Iterable[Card]) -> None:
    for card in cards:
        if not model.covers(card):
            raise ValueError(
                f"the model is for {model.cards[0].name}, and the timings are from {card.name}; "
                "pass --mix-cards to judge it all the same"
            )


def _print_evaluation(evaluation: Evaluation) -> None:
    from flatout.bench.report.terminal import print_table

    _say(
        f"correct {evaluation.correct:,}, wrong {evaluation.wrong:,}, unsure {evaluation.unsure:,}"
    )
    print_table(
        ("policy", "mean regret", "99th percentile", "worst", "speed-up"),
        [
            (
                policy.name,
                *(
                    f"{x:.3f}×"
                    for x in (policy.mean_regret, policy.tail_regret, policy.worst_regret)
                ),
                f"{policy.speedup:.2f}×" if policy.speedup else "",
            )
            for policy in evaluation.policies
        ],
    )


def _say(text: str) -> None:
    from flatout.bench.report.tables import printable

    print("\n".join(map(printable, text.splitlines())))


def _warn(message: object, *_: object, **__: object) -> None:
    print(f"flatout: warning: {message}", file=sys.stderr)


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = _warn
        yield
