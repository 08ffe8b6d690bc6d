"""Logs of timings, in Flatout's format or AutoHeuristic's, and lists of shapes. All are CSV."""

import csv
import io
import json
import re
import statistics
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace

import torch

from flatout.padding.gemm import CHOICES, DTYPES, Choice, Gemm
from flatout.padding.model import Card
from flatout.padding.training.table import Row, Table
from flatout.runtime.device import device_facts
from flatout.runtime.files import BadFileError, StrPath, spreadsheet_text

_VERSION = 1
_FORMAT = "pad-log-{}"
_LINE_END = _FORMAT.format(_VERSION)
SIZE_COLUMNS = ("m", "k", "n")
_GEMM_COLUMNS = tuple(field.name for field in fields(Gemm))
_FLAG_COLUMNS = tuple(field.name for field in fields(Gemm) if field.type is bool)
# The format comes last, where it also shows that the line is whole.
_COLUMNS = (
    *_GEMM_COLUMNS,
    *(f"{choice}_ms" for choice in CHOICES),
    *("card", "chip", "software", "format"),
)
HEADER = ",".join(_COLUMNS) + "\n"

DTYPE_SPELLINGS = {
    **{name: name for name in DTYPES},
    **{"fp16": "float16", "half": "float16", "bf16": "bfloat16"},
    **{"fp32": "float32", "float": "float32"},
    **{str(dtype): name for name, dtype in DTYPES.items() if name != "tf32"},
}


@dataclass(frozen=True)
class Sample:
    """What each choice took on one product and card."""

    gemm: Gemm
    seconds: dict[Choice, float]
    card: Card
    software: str


def format_sample(sample: Sample) -> str:
    gemm = (int(value) if isinstance(value, bool) else value for value in astuple(sample.gemm))
    times = (f"{sample.seconds[choice] * 1e3:.5g}" for choice in CHOICES)
    origin = map(spreadsheet_text, (sample.card.name, sample.card.chip, sample.software))
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow((*gemm, *times, *origin, _LINE_END))
    return line.getvalue()


def _flatout_samples(table: Table) -> Iterator[Sample]:
    table.require(["format"])
    for row in table.rows():
        version = re.fullmatch(_FORMAT.format("([0-9]{1,9})"), row.text("format").lower())
        # An editor may have ended the line that was cut.
        is_cut = not row.has_line_end or _LINE_END.startswith(row.text("format").lower())
        if version is None and row.is_last and is_cut:
            table.leave_out_cut(row)
            return
        if version is None:
            raise row.error(f"its format is {row.text('format')!r}, not {_LINE_END}")
        if int(version[1]) > _VERSION:
            raise row.error(
                f"it has version {version[1]}, and this Flatout reads up to {_VERSION}: upgrade"
            )
        table.require(_COLUMNS)
        if not (row.text("card") and row.text("chip")):
            raise row.error("its card or chip is empty")
        yield Sample(
            _gemm(row, defaults=False),
            {choice: row.duration(f"{choice}_ms") / 1e3 for choice in CHOICES},
            Card(row.text("card"), row.text("chip").lower()),
            row.text("software"),
        )


def read_shapes(path: StrPath) -> list[Gemm]:
    """The distinct products in a list with the columns m, k, n and any others of a log."""
    table = Table(path, SIZE_COLUMNS)
    if unknown := [name for name in table.columns if name and name not in _COLUMNS]:
        table.warn(f"ignoring {_listed(unknown)}; the columns are {_listed(_GEMM_COLUMNS)}")
    gemms = list(dict.fromkeys(_gemm(row, defaults=True) for row in table.rows()))
    if not gemms:
        raise BadFileError(path, "has no shapes under its header")
    return gemms


def _gemm(row: Row, *, defaults: bool) -> Gemm:
    return Gemm(
        row.count("m"),
        row.count("k"),
        row.count("n"),
        row.word("dtype", DTYPE_SPELLINGS, "bfloat16" if defaults else None),
        batch=row.count("batch", 1 if defaults else None),
        **{name: row.flag(name, False if defaults else None) for name in _FLAG_COLUMNS},
    ).normalised()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


# PyTorch's AutoHeuristic log for `pad_mm`: a line of JSON, then a row for each timing.

AUTOHEURISTIC_CHOICES: dict[str, Choice] = {"orig": "none", "pad": "all"}
_NUMERICAL = (
    *("m", "k", "n", "mat1_stride_0", "mat1_stride_1", "mat2_stride_0", "mat2_stride_1"),
    *("m_padded_length", "k_padded_length", "n_padded_length"),
    *("mat1_align_size", "mat2_align_size"),
)
_CATEGORICAL = ("mat1_dtype", "mat2_dtype", "prepadded_mat1", "prepadded_mat2", "using_tf32")
_AUTOHEURISTIC_COLUMNS = (*_NUMERICAL, *_CATEGORICAL, "choice", "feedback")


def as_inductor_times_it(gemm: Gemm) -> Gemm:
    """Inductor takes the device's time, and leaves the result as a slice of the padded one."""
    return replace(gemm, compiled=True, fused_trim=True)


def autoheuristic_header(device: torch.device) -> str:
    facts = device_facts(device) if device.type == "cuda" else None
    metadata = {
        "shared_memory": facts.shared_memory_bytes if facts else 0,
        "device_capa": facts.capability if facts else (0, 0),
        "name": "pad_mm",
        "numerical_features": _NUMERICAL,
        "categorical_features": _CATEGORICAL,
    }
    return f"{json.dumps(metadata)}\n{','.join(_AUTOHEURISTIC_COLUMNS)}\n"


def format_for_autoheuristic(sample: Sample) -> str:
    gemm = sample.gemm
    m, k, n, dtype = gemm.m, gemm.k, gemm.n, DTYPES[gemm.dtype]
    features = (
        *(m, k, n),
        *((1, m) if gemm.transposed_a else (k, 1)),
        *((1, k) if gemm.transposed_b else (n, 1)),
        *map(gemm.shortfall, (m, k, n)),
        *(gemm.alignment, gemm.alignment, dtype, dtype),
        *(gemm.prepadded_a, gemm.prepadded_b),
        gemm.dtype == "tf32" if dtype == torch.float32 else "not_float_32",
    )
    return "".join(
        f"{','.join(map(str, features))},{name},{sample.seconds[choice] * 1e3:.6g}\n"
        for name, choice in AUTOHEURISTIC_CHOICES.items()
        if choice in sample.seconds
    )


def _autoheuristic_samples(table: Table) -> Iterator[Sample]:
    """One sample a product, with the median of each choice that was timed."""
    table.require(_AUTOHEURISTIC_COLUMNS)
    card = _autoheuristic_card(table)
    timings: dict[Gemm, dict[Choice, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in table.rows():
        if any("device_capa" in cell.lower() for cell in row.cells):
            raise row.error("another card's log starts here; give each a file of its own")
        # With no line end, nothing tells a whole number from the start of one.
        if not row.has_line_end or (row.is_last and not row.text("feedback")):
            table.leave_out_cut(row)
        else:
            by_choice = timings[_autoheuristic_gemm(row)]
            by_choice[row.word("choice", AUTOHEURISTIC_CHOICES)].append(row.duration("feedback"))
    for gemm, by_choice in timings.items():
        seconds = {choice: statistics.median(times) / 1e3 for choice, times in by_choice.items()}
        yield Sample(gemm, seconds, card, "AutoHeuristic")


def _autoheuristic_card(table: Table) -> Card:
    # Not parsed as JSON, because a spreadsheet splits the line into cells and quotes them.
    title = "".join(table.title).lower()
    capability = re.search(r"device_capa\W+([0-9]+)\W+([0-9])", title)
    if capability is None or "pad_mm" not in title:
        raise table.error(1, "an AutoHeuristic log must open with its line of JSON, for pad_mm")
    major, minor = capability.groups()
    if major == "0":
        return Card("CPU", "cpu")
    return Card(f"a card of compute capability {major}.{minor}", f"sm{major}{minor}")


def _autoheuristic_gemm(row: Row) -> Gemm:
    def is_transposed(matrix: str) -> bool:
        strides = [row.count(f"{matrix}_stride_{dim}", at_least=0) for dim in (0, 1)]
        return strides[0] == 1 and strides[1] != 1

    sizes = row.count("m"), row.count("k"), row.count("n")
    dtype = row.word("mat1_dtype", DTYPE_SPELLINGS)
    gemm = Gemm(
        *sizes,
        "tf32" if dtype == "float32" and row.flag("using_tf32") else dtype,
        is_transposed("mat1"),
        is_transposed("mat2"),
        prepadded_a=row.flag("prepadded_mat1"),
        prepadded_b=row.flag("prepadded_mat2"),
    )
    return as_inductor_times_it(gemm).normalised()


# Logs of either format, joined into the samples that a model is trained or judged on.

_HELD_OUT_PERCENT = 15


def read_log(path: StrPath) -> list[Sample]:
    return samples_in(Table(path, SIZE_COLUMNS))


def samples_in(table: Table) -> list[Sample]:
    read = _autoheuristic_samples if "feedback" in table.columns else _flatout_samples
    return list(read(table))


def load_samples(paths: Sequence[StrPath], *, mix_cards: bool = False) -> list[Sample]:
    """One sample for each product and card, in a fixed order, all with the same choices."""
    repeats: dict[tuple[Gemm, str], list[Sample]] = defaultdict(list)
    first: tuple[StrPath, Sample] | None = None
    for path in paths:
        samples = read_log(path)
        if lone := sum(len(sample.seconds) < 2 for sample in samples):
            warnings.warn(f"{path}: leaving out {lone} shapes with one choice timed", stacklevel=2)
        if len(samples) == lone:
            raise BadFileError(path, "has no samples")
        for sample in (sample for sample in samples if len(sample.seconds) > 1):
            first = first or (path, sample)
            if not mix_cards and _card_name(sample) != _card_name(first[1]):
                raise BadFileError(
                    path,
                    f"has timings from {sample.card.name}, and {first[0]} from "
                    f"{first[1].card.name}; pass --mix-cards to use them together",
                )
            repeats[sample.gemm, _card_name(sample)].append(sample)

    timed = {tuple(sample.seconds) for group in repeats.values() for sample in group}
    choices = [choice for choice in CHOICES if all(choice in some for some in timed)]
    if any(len(some) > len(choices) for some in timed):
        message = f"only {' and '.join(choices)} are timed in every log, so only they are used"
        warnings.warn(message, stacklevel=2)
    return [_median(repeats[key], choices) for key in sorted(repeats)]


def shape_bucket(gemm: Gemm) -> int:
    """A number below 100 that is the same for all products of the same three sizes."""
    return zlib.crc32(repr(sorted((gemm.m, gemm.k, gemm.n))).encode()) % 100


def is_held_out(gemm: Gemm) -> bool:
    """Whether no model is ever trained on this shape, in any dtype, order or log."""
    return shape_bucket(gemm) < _HELD_OUT_PERCENT


def _card_name(sample: Sample) -> str:
    return sample.card.name.casefold()


def _median(repeats: list[Sample], choices: list[Choice]) -> Sample:
    seconds = {
        choice: statistics.median(sample.seconds[choice] for sample in repeats)
        for choice in choices
    }
    return Sample(repeats[0].gemm, seconds, repeats[0].card, repeats[0].software)
