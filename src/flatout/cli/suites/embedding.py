"""The flags of `flatout bench embedding`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer


def flags(
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Bags for each table. Default: 512.")
    ] = None,
    iters: Annotated[
        int | None, typer.Option(min=1, help="Batches that the steps cycle through. Default: 10.")
    ] = None,
    pooling_factor: Annotated[
        int | None, typer.Option(min=1, help="Ids in a bag. Default: 20.")
    ] = None,
    p_shapes: Annotated[
        str | None, typer.Option(help="Factors of the row count. Default: 200,220,250.")
    ] = None,
    q_shapes: Annotated[
        str | None, typer.Option(help="Factors of the width. Default: 4,4,4.")
    ] = None,
    ranks: Annotated[
        str | None, typer.Option(help="Ranks between the cores. Default: 32,32.")
    ] = None,
    long_index: Annotated[
        bool, typer.Option("--long-index/--int-index", help="int64 ids, or int32.")
    ] = True,
    sparse: Annotated[
        bool, typer.Option("--sparse/--dense", help="Update inside backward, or by torch.optim.")
    ] = True,
    optimizer: Annotated[str | None, typer.Option(help="sgd (the default) or adagrad.")] = None,
    run_baseline: Annotated[bool, typer.Option(help="Time the uncompressed table too.")] = True,
    tables: Annotated[int | None, typer.Option(min=1, help="Tables. Default: 1.")] = None,
    alpha: Annotated[
        float | None, typer.Option(help="Above 1, ids follow Zipf's law with this exponent.")
    ] = None,
    shuffle: Annotated[bool, typer.Option(help="Scatter frequent Zipf ids over the table.")] = True,
    reuse: Annotated[
        float | None, typer.Option(help="The share of ids copied from the batch before.")
    ] = None,
    weighted: Annotated[bool, typer.Option("--weighted", help="Give each id a weight.")] = False,
    quality: Annotated[
        bool,
        typer.Option("--quality", help="Time nothing. Train tables of each kind, and score them."),
    ] = False,
    corpus: Annotated[
        Path | None,
        typer.Option(
            help="For --quality, add WordNet's folder, or a file of label<TAB>text lines."
        ),
    ] = None,
) -> dict[str, Any]:
    """Time training steps of tensor-train embedding tables.

    With no flags, run the standard cases. With any that shapes the workload, run that one.
    """
    given = {
        "bags": batch_size,
        "batches": iters,
        "bag_length": pooling_factor,
        "p_shapes": _integers("--p-shapes", p_shapes),
        "q_shapes": _integers("--q-shapes", q_shapes),
        "ranks": _integers("--ranks", ranks),
        "long_index": None if long_index else False,
        "fused": None if sparse else False,
        "optimizer": optimizer,
        "run_baseline": run_baseline,
        "tables": tables,
        "alpha": alpha,
        "distribution": None if shuffle else "unshuffled",
        "reuse": reuse,
        "weighted": weighted or None,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if quality and given != {"run_baseline": True}:
        raise ValueError("--quality has workloads of its own, and takes no flag that shapes one")
    if corpus is not None and not quality:
        raise ValueError("--corpus needs --quality")
    return {"instead": functools.partial(_compare_quality, corpus)} if quality else given


def _compare_quality(
    corpus: Path | None,
    *,
    quick: bool,
    device: str | None,
    csv: Path | None,
    plot: Path | None,
    seed: int,
    force: bool,
    **others: Any,
) -> None:
    import rich

    from flatout.bench.machine import resolve_device
    from flatout.bench.report import plots
    from flatout.bench.suites.embedding import quality, tasks
    from flatout.runtime.files import check_outputs, write_atomically

    if any(
        others[name] for name in ("json", "resume", "list_only", "filters", "details", "seconds")
    ):
        raise ValueError(
            "--quality takes only --corpus, --quick, --device, --seed, --csv, --plot and --force"
        )
    if plot is not None:
        plots.check_image_path(plot)
    subject = "embedding quality"
    outputs = [(csv, quality.recognise_csv), (plot, plots.recogniser(subject))]
    check_outputs(outputs, inputs=[] if corpus is None else [corpus], force=force)
    makers = [functools.partial(tasks.clicks, 50_000 if quick else 500_000)]
    if corpus is not None:
        texts = tasks.read_corpus(corpus)
        makers.append(functools.partial(tasks.topics, corpus.name, texts, epochs=1 if quick else 3))
    fewer: Any = {"shares": [0.01], "rates": [0.1]} if quick else {}
    points = []
    for make_task in makers:
        points += (own := quality.measure(make_task, resolve_device(device), seed=seed, **fewer))
        rich.print(quality.as_table(own))
        if csv is not None:
            write_atomically(csv, quality.as_csv(points))
    if plot is not None:
        plots.save(quality.as_figure(points), plot, subject)


def _integers(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        message = f"{text!r} is not a list of integers, such as 4,4,4"
        raise typer.BadParameter(message, param_hint=flag) from None
