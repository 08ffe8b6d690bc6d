"""The cases of `flatout tune`: each choice of each launch setting, on work that depends on it."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from flatout.bench.case import Candidate, Case, Work, candidates_of
from flatout.bench.suites import dictionaries, embedding, fista, layers, ops, padding
from flatout.bench.suites.embedding.workload import Workload
from flatout.bench.suites.optimizer.elementwise import step_case
from flatout.bench.suites.optimizer.matrix import orthogonalize_case
from flatout.bench.suites.optimizer.workloads import Peers, Scenario
from flatout.embedding.kernels import tiles
from flatout.ops import walks
from flatout.ops.elementwise import plan as elementwise
from flatout.ops.indexing import plan as indexing
from flatout.ops.normalization import plan as normalization
from flatout.ops.reduction import plan as reduction
from flatout.ops.sampling import plan as sampling
from flatout.ops.scan import plan as scan
from flatout.optim.compiler import table
from flatout.optim.linalg import products
from flatout.padding import mm
from flatout.padding.gemm import Gemm
from flatout.padding.plan import COPY_BYTES
from flatout.runtime import tuning
from flatout.runtime.backend import FAMILIES, Family, backend, use_kernel
from flatout.runtime.checks import check_choice
from flatout.runtime.device import device_facts
from flatout.sparse_coding.solvers import iteration, resident, screening

REFERENCE = "reference"
FP32, BF16 = torch.float32, torch.bfloat16


class Sweep(NamedTuple):
    """A setting, and a case whose first candidate of ours uses it while others are as `held`."""

    setting: tuning.Setting[Any]
    case: Case
    held: Mapping[str, tuning.Stored] = {}

    @property
    def family(self) -> str:
        return self.setting.name.partition(".")[0]

    @property
    def switch(self) -> Family | None:
        """The family, if a table can hand it to the reference path."""
        return next((family for family in FAMILIES if family == self.family), None)


def cases(
    device: torch.device, *, small: bool, quick: bool, families: Sequence[str] = ()
) -> Iterator[Case]:
    start_afresh(device)
    for sweep in sweeps(device, families):
        for choice in sweep.setting.choices:
            yield _trial(sweep, device, choice)
        if sweep.switch:
            yield _trial(sweep, device, None)


def start_afresh(device: torch.device, settings: Mapping[str, tuning.Stored] = {}) -> None:
    """Set aside every table, for the safe rules and `settings`."""
    tuning.pin(replace(tuning.Table.blank(device_facts(device)), settings={**settings}))


def sweeps(device: torch.device, families: Sequence[str] = ()) -> list[Sweep]:
    """Those of `families`, or else all, whose kernels this card can run."""
    small = device.type != "cuda"
    makers = (_optimizers, _products, _sparse_coding, _embeddings, _ops, _layers)
    everything = [sweep for make in makers for sweep in make(device, small)]
    for family in families:
        check_choice("family", family, dict.fromkeys(sweep.family for sweep in everything))
    probe = torch.empty(0, device=device)
    return [
        sweep
        for sweep in everything
        if (not families or sweep.family in families) and use_kernel(probe, sweep.switch)
    ]


def case_name(setting: tuning.Setting[Any], choice: Any) -> str:
    """`None` stands for the reference path."""
    return f"{setting.name}/{REFERENCE if choice is None else label(choice)}"


def label(choice: Any) -> str:
    value = tuning.stored(choice)
    return str(value) if isinstance(value, int) else ", ".join(f"{k} {v}" for k, v in value.items())


def _trial(sweep: Sweep, device: torch.device, choice: Any) -> Case:
    ours = next(each for each in candidates_of(sweep.case).values() if each.ours)
    settings = {**sweep.held}
    if choice is not None:
        settings[sweep.setting.name] = tuning.stored(choice)

    def set_up(*inputs: Any) -> Work:
        start_afresh(device, settings)
        work = ours.function(*inputs) if ours.setup else functools.partial(ours.function, *inputs)
        return backend("reference")(work) if choice is None else work

    candidate: Candidate = copy.copy(ours)
    candidate.function, candidate.setup = set_up, True
    candidate.capturable = ours.capturable and choice is not None
    return replace(
        sweep.case, name=case_name(sweep.setting, choice), candidates={"flatout": candidate}
    )


# On a GPU, each workload is well past the L2 cache, and fits a card of 8 GB with its reference.


def _optimizers(device: torch.device, small: bool) -> Iterator[Sweep]:
    shapes: list[tuple[int, ...]] = [(64, 80)] if small else [(2048, 2048)] * 8
    clipped, ecc = {"max_grad_norm": 1.0}, {"param_ecc": "bf16+8"}
    scenarios = {
        table.SCALED_STATE: Scenario("AdamW", shapes, BF16, {**ecc, "state_dtype": torch.int8}),
        table.CORRECTED: Scenario("AdamW", shapes, BF16, {**ecc, "ecc": "bf16+8"}),
        table.STATELESS: Scenario("SGD", shapes, BF16, settings={"momentum": 0}),
        table.EXACT: Scenario("AdamW", shapes, FP32),
        table.EXACT_IN_PASSES: Scenario("AdamW", shapes, FP32, clipped),
        table.ROUNDED_LIGHT: Scenario("AdamW", shapes, BF16),
        table.ROUNDED_HEAVY: Scenario("NAdam", shapes, BF16),
        table.ROUNDED_IN_PASSES: Scenario("NAdam", shapes, BF16, clipped),
    }
    for setting, scenario in scenarios.items():
        yield Sweep(setting, step_case(setting.name, scenario, Peers(("flatout",)), device))


def _products(device: torch.device, small: bool) -> Iterator[Sweep]:
    narrow, wide = ((1, 80, 96), (1, 1040, 1040)) if small else ((12, 768, 3072), (8, 2048, 2048))
    yield Sweep(products.SMALL_TILING, orthogonalize_case(narrow, device))
    yield Sweep(products.LARGE_TILING, orthogonalize_case(wide, device))


def _sparse_coding(device: torch.device, small: bool) -> Iterator[Sweep]:
    wide = fista.Workload(16, 200, 300, iterations=3) if small else fista.Workload()
    square = wide._replace(atoms=wide.features)

    def case(workload: fista.Workload, candidate: str) -> Case:
        return fista.fixed_case("fista", workload, device, only=[candidate])

    in_tiles = {resident.PIPELINE_STAGES.name: 0}
    yield Sweep(iteration.RESIDUAL, case(wide, "flatout"), in_tiles)
    yield Sweep(iteration.STEP, case(wide, "flatout"), in_tiles)
    yield Sweep(iteration.SPLIT_RESIDUAL, case(wide, "flatout highest"))
    yield Sweep(iteration.SPLIT_STEP, case(wide, "flatout highest"))
    # Split operands need the most shared memory, so a choice that runs here runs in every mode.
    yield Sweep(iteration.GRAM_STEP, case(square, "flatout highest"))
    yield Sweep(resident.PIPELINE_STAGES, case(wide, "flatout"))
    long = fista.Workload(16, 256, 8192, 2) if small else fista.Workload(2048, 1024, 16_384, 10)
    yield Sweep(iteration.LONG_RESIDUAL, case(long, "flatout"), in_tiles)
    yield Sweep(iteration.LONG_STEP, case(long, "flatout"), in_tiles)
    mixtures = dictionaries.Mixtures(2, 64, 256, 2) if small else dictionaries.Mixtures(active=8)
    yield Sweep(screening.COSINES, dictionaries.omp_case(mixtures, device))


def _embeddings(device: torch.device, small: bool) -> Iterator[Sweep]:
    workload = Workload(4, p_shapes=(5, 3, 4), ranks=(8, 8)) if small else Workload(4096)
    case = embedding.step_case(workload, device, compiled=False)
    for setting in (tiles.PRODUCTS, tiles.SORT_BLOCK, tiles.CHUNKS_PER_MULTIPROCESSOR):
        yield Sweep(setting, case)


def _ops(device: torch.device, small: bool) -> Iterator[Sweep]:
    make, side = ops.Builder(device, "ops", compiled=False), 256 if small else 8192
    square, half, odd = (side, side), (side, side // 2), (side // 2 - 1, side + 1)
    yield Sweep(scan.MANY_COLUMNS, make.scan("cumsum", square, 0, FP32))
    yield Sweep(scan.COLUMNS, make.scan("cumsum", half, 0, FP32))
    yield Sweep(scan.ROW_TILE, make.scan("cumsum", half[::-1], 1, FP32))
    yield Sweep(reduction.COLUMN_TILE, make.reduction("max", square, 0, FP32))
    yield Sweep(reduction.ROW_BYTES_PER_WARP, make.reduction("max", square, 1, FP32))
    for setting, shape, layout in (
        (elementwise.TRANSPOSING, half, "transposed"),
        (elementwise.ODD_ROWS, odd, "row"),
        (elementwise.TILE_BYTES, half, "row"),
    ):
        yield Sweep(setting, make.elementwise("add", shape, ["dense", layout], [FP32, FP32]))
    yield Sweep(indexing.TILE_BYTES, make.index(half, side, FP32, on_host=False))
    images = (4, 16, side // 16, side // 16)
    yield Sweep(sampling.POINTS, make.grid_sample("bilinear", images, FP32, "random"))
    # So thin a product is mostly its copies.
    case = padding.eager_case("padding", Gemm(side, side // 2 + 1, 128, "bfloat16"), device)
    yield Sweep(
        COPY_BYTES, replace(case, candidates={"flatout": functools.partial(mm, choice="all")})
    )


def _layers(device: torch.device, small: bool) -> Iterator[Sweep]:
    make = layers.Layers(device, "layers", compiled=False, small=small)
    yield Sweep(walks.ROW_TILE, make.loss(1024, 50257))
    yield Sweep(
        walks.COLUMN_TILE, make.images("batch_norm", (32, 256, 56, 56), "channels-last", True)
    )
    yield Sweep(normalization.ROW_GRADIENTS, make.rows("layer_norm", 2**25 // 768, 768, True))
