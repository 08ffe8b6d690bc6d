"""Times the choices for a stream of products, and appends them to a log that can be resumed.

Under `torchrun` the ranks share the work. Only the first reads and writes the log, so machines
need share no disk.
"""

import codecs
import importlib
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from flatout.padding.gemm import CHOICES, Choice, Gemm
from flatout.padding.measure import Times, precision_of, random_operands, time_choices
from flatout.padding.model import card_of, software
from flatout.padding.training import logs
from flatout.padding.training.logs import Sample
from flatout.padding.training.shapes import Limits
from flatout.padding.training.table import SIZE_LIMIT, Table
from flatout.runtime.checks import check_number
from flatout.runtime.collectives import Ranks
from flatout.runtime.device import device_facts
from flatout.runtime.files import BadFileError, StrPath, read_bytes, write_atomically
from flatout.runtime.progress import progress

LogFormat = Literal["flatout", "autoheuristic"]

_LEAST_FLOPS, _GPU_FLOPS = 1000, 2e12
_CPU_LIMITS = Limits(flops=2e7, bytes=64 << 20)
_MOST_FAILURES_IN_A_ROW = 50
_SAMPLES_BETWEEN_GATHERS = 16  # For each rank: enough to even out their loads.
_ALONE = Ranks(None)


@dataclass
class Collected:
    samples: list[Sample] = field(default_factory=list)  # Those found in the log included.
    resumed: int = 0
    out_of_memory: list[Gemm] = field(default_factory=list)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """The processes that `torchrun` started, or just this one."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield _ALONE
        return
    # Imported later, as torch may do unasked, this would keep the group in default arguments. Its
    # threads would then outlive it, and can abort the process as Python shuts down.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("gloo")  # NCCL's kernels would spin on the card that is being timed.
    ranks = Ranks(dist.group.WORLD)
    try:
        yield ranks
    finally:
        ranks.group = None  # The caller still holds `ranks`, which would keep those threads too.
        dist.destroy_process_group()


def limits_for(device: torch.device, max_flops: float | None = None) -> Limits:
    """A product's three matrices may take a quarter of the card."""
    if max_flops is not None:
        check_number("the FLOP cap", max_flops, at_least=_LEAST_FLOPS)
    limits = _CPU_LIMITS
    if device.type == "cuda":
        limits = Limits(_GPU_FLOPS, _memory(device) / 4)
    return limits if max_flops is None else replace(limits, flops=max_flops)


def collect(
    gemms: Iterable[Gemm],
    count: int,
    device: torch.device,
    path: StrPath | None = None,
    *,
    log_format: LogFormat = "flatout",
    mix_cards: bool = False,
    ranks: Ranks = _ALONE,
) -> Collected:
    """Get samples for the first `count` of `gemms` that fit in memory.

    Those that the log at `path` already has are not timed again. Each of the `ranks` makes the
    same call, times its share, and gets all of the samples.
    """
    choices, format_sample, header = CHOICES, logs.format_sample, logs.HEADER
    if log_format == "autoheuristic":
        choices = tuple(logs.AUTOHEURISTIC_CHOICES.values())
        format_sample, header = logs.format_for_autoheuristic, logs.autoheuristic_header(device)
        gemms = _for_autoheuristic(gemms)
    card, versions = card_of(device), software()
    if len(names := sorted(set(ranks.gather_objects(card.name)))) > 1:
        raise ValueError(f"the ranks have different cards: {' and '.join(names)}")
    logged = {} if path is None else _resume_together(ranks, Path(path), header, device, mix_cards)

    result, failures, stream = Collected(), 0, iter(gemms)
    batch_size = 1 if ranks.size == 1 else _SAMPLES_BETWEEN_GATHERS * ranks.size
    with progress("Timing", count, show=ranks.rank == 0) as advance:
        while failures < _MOST_FAILURES_IN_A_ROW and (
            batch := list(itertools.islice(stream, min(batch_size, count - len(result.samples))))
        ):
            todo = [gemm for gemm in batch if len(logged.get(gemm, ())) < len(choices)]
            result.resumed += len(batch) - len(todo)
            timed = _time_together(ranks, todo, device, choices)
            for gemm in batch:
                known, seconds = logged.get(gemm, {}), timed.get(gemm, {})
                if seconds is None:
                    result.out_of_memory.append(gemm)
                    failures += 1
                    continue
                new = {choice: time for choice, time in seconds.items() if choice not in known}
                if new and path is not None and ranks.rank == 0:
                    _append(Path(path), format_sample(Sample(gemm, new, card, versions)))
                result.samples.append(Sample(gemm, known | new, card, versions))
                failures = 0
                advance(1)
    return result


def _time_together(
    ranks: Ranks, gemms: list[Gemm], device: torch.device, choices: tuple[Choice, ...]
) -> dict[Gemm, Times | None]:
    share = sorted(gemms, key=lambda gemm: gemm.flops)[ranks.rank :: ranks.size]
    parts = ranks.gather_objects({gemm: _time(gemm, device, choices) for gemm in share})
    return {gemm: seconds for part in parts for gemm, seconds in part.items()}


def _time(gemm: Gemm, device: torch.device, choices: tuple[Choice, ...]) -> Times | None:
    """None if memory runs out."""
    if gemm.bytes > _memory(device) / 4:
        return None
    try:
        with precision_of(gemm):
            operands = random_operands(gemm, device, torch.Generator(device))
            return time_choices(gemm, *operands, choices)
    except torch.OutOfMemoryError:
        return None


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return device_facts(device).memory_bytes
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _for_autoheuristic(gemms: Iterable[Gemm]) -> Iterator[Gemm]:
    """That format has no batches, and no columns for some of what tells products apart."""
    seen = set()
    for gemm in map(logs.as_inductor_times_it, gemms):
        if gemm.batch == 1 and gemm not in seen:
            seen.add(gemm)
            yield gemm


def _resume_together(
    ranks: Ranks, path: Path, header: str, device: torch.device, mix_cards: bool
) -> dict[Gemm, Times]:
    """A bad log stops every rank, and with the same message."""
    outcome: dict[Gemm, Times] | BadFileError
    try:
        outcome = _resume(path, header, device, mix_cards) if ranks.rank == 0 else {}
    except BadFileError as error:
        outcome = error
    outcome = ranks.gather_objects(outcome)[0]
    if isinstance(outcome, BadFileError):
        raise outcome
    return outcome


def _resume(path: Path, header: str, device: torch.device, mix_cards: bool) -> dict[Gemm, Times]:
    """Make `path` a log that ends with a whole line, and return its timings for this card."""
    content = read_bytes(path, size_limit=SIZE_LIMIT) if path.is_file() else b""
    if header.encode().startswith(content):
        write_atomically(path, header)
        return {}
    if (
        not content.removeprefix(codecs.BOM_UTF8)
        .replace(b"\r\n", b"\n")
        .startswith(header.encode())
    ):
        raise BadFileError(
            path,
            "line 1: it does not start as this log would, so it is of another kind or card, or "
            "was saved by another program; collect into a new file, and train on both",
        )
    card, table = card_of(device), Table(path, logs.SIZE_COLUMNS)
    samples = logs.samples_in(table)
    # An AutoHeuristic log names no card, and its header has already matched.
    ours = [s for s in samples if header != logs.HEADER or s.card.name == card.name]
    if len(ours) < len(samples) and not mix_cards:
        other = next(sample.card.name for sample in samples if sample.card.name != card.name)
        raise BadFileError(
            path,
            f"has timings from {other}, and this is {card.name}; pass --mix-cards to add to it",
        )
    if table.cut_line is not None:
        write_atomically(path, b"".join(content.splitlines(keepends=True)[: table.cut_line - 1]))
    elif not content.endswith(b"\n"):
        _append(path, "\n")
    return {sample.gemm: sample.seconds for sample in ours}


def _append(path: Path, lines: str) -> None:
    try:
        with path.open("ab") as file:
            file.write(lines.encode())
    except OSError as error:
        raise BadFileError(path, f"cannot be written: {error.strerror}") from error
