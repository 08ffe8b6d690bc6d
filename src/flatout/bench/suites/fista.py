"""Sparse coding beside the loops that people write, and scikit-learn."""

import functools
import importlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.bench.case import Candidate, Case, Work
from flatout.bench.suites import dictionaries
from flatout.runtime.cache import cached
from flatout.runtime.checks import check_integer, check_number
from flatout.runtime.device import is_capturing
from flatout.runtime.graphs import Replay
from flatout.sparse_coding import FistaSolver, fista
from flatout.sparse_coding.problem import Precision, Problem, momenta
from flatout.sparse_coding.reference import exact_step, relative_gap

_LAM = 0.1
_ATOM_COUNTS = (768, 1024, 1536, 2048, 2304, 3072)
_HIGH_TOLERANCE = 1.5e-3
_HIGHEST_TOLERANCE = 2e-5
_PEER_SLACK = 3  # Peers need only be right in their own precision, not meet our bounds.
_MOST_PLAIN_ITERATIONS = 1 << 15

Step = Callable[[Tensor, Tensor, Tensor, Tensor, Any, Any, bool], tuple[Tensor, Tensor]]


class Workload(NamedTuple):
    """Unit-norm Gaussian rows against a Gaussian dictionary, as fista.triton benchmarks."""

    rows: int = 512
    features: int = 768
    atoms: int = 3072
    iterations: int = 100
    positive: bool = True
    unit_atoms: bool = False

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, float]:
        x = torch.randn(self.rows, self.features, device=device)
        dictionary = torch.randn(self.features, self.atoms, device=device)
        if self.unit_atoms:
            dictionary /= dictionary.norm(dim=0)
        return x / x.norm(dim=1, keepdim=True), dictionary, exact_step(dictionary)

    def __str__(self) -> str:
        return f"{self.rows}x{self.features}, {self.atoms} atoms"


_SMALL = Workload(32, 48, 192)
_PATCHES = Workload(250_000, 64, 256, unit_atoms=True)
_LARGE = (Workload(8192, 768, 16_384), Workload(8192, 2048, 65_536))


def headline(device: torch.device, *, small: bool, quick: bool) -> Iterator[Case]:
    for positive in (True,) if quick else (True, False):
        workload = (_SMALL if small else Workload())._replace(positive=positive)
        name = f"fista/{workload}, {'non-negative' if positive else 'signed'}"
        peer = "torch loop" if small or quick else "compiled graph"
        yield fixed_case(name, workload, device, only=("flatout", peer))


def cases(
    device: torch.device,
    *,
    small: bool,
    quick: bool,
    rows: int | None = None,
    features: int | None = None,
    atoms: Sequence[int] | None = None,
    iterations: Sequence[int] | None = None,
    gap: float = 1e-4,
    signed: bool = False,
) -> Iterator[Case]:
    base = _SMALL if small else Workload()
    atoms = atoms or ((96, 192) if small else _ATOM_COUNTS)
    iterations = iterations or ((10, 20, 30) if small else range(10, 241, 10))
    base = base._replace(
        rows=base.rows if rows is None else rows,
        features=base.features if features is None else features,
        atoms=max(atoms),
        positive=not signed,
    )
    sizes = {"rows": [base.rows], "features": [base.features], "atoms": atoms}
    for name, values in {**sizes, "iterations": iterations}.items():
        for value in values:
            check_integer(name, value, at_least=1)
    check_number("gap", gap, above=0, below=0.5)

    ours = ("flatout", "flatout highest")
    everyone = (*ours, "torch loop", "torchscript", "compiled graph", "fista.triton")
    only = (*ours, "torch loop") if quick else everyone[:4] if small else everyone

    def sweep(group: str, axis: str, values: Sequence[int], start: Workload) -> Iterator[Case]:
        for value in sorted(set(values))[-2 if quick else 0 :]:
            workload = start._replace(**{axis: value})  # type: ignore[arg-type]
            name = f"fista {group}/{value} {axis}"
            yield fixed_case(name, workload, device, only=only, parameters={axis: value})

    yield from sweep("by iterations", "iterations", iterations, base)
    if quick:
        return
    yield from sweep("by atoms", "atoms", atoms, base)
    only = (*ours, "torch loop" if small else "compiled graph")
    yield from sweep("by rows", "rows", (64, 640) if small else (5120, 16_384, 51_200), base)
    patches = _PATCHES._replace(rows=250 if small else _PATCHES.rows, positive=not signed)
    yield fixed_case(f"fista patches/{patches}", patches, device, only=only)
    yield _gap_case(base, gap, device, with_scikit_learn=False)
    # Coordinate descent takes about a second a row at the full size.
    yield _gap_case(
        patches._replace(rows=32 if small else 512), gap, device, with_scikit_learn=True
    )
    for large in () if small else _LARGE:
        pair = ("flatout", "compiled fp16 graph")
        yield fixed_case(f"fista large/{large}", large, device, only=pair)
    yield from dictionaries.large_cases(device, _plain_encoding, small=small)
    yield from dictionaries.drop_in_cases()


def fixed_case(
    name: str,
    workload: Workload,
    device: torch.device,
    *,
    only: Sequence[str],
    parameters: dict[str, int] | None = None,
) -> Case:
    def loop(take_step: Step) -> Callable[..., Tensor]:
        return functools.partial(_loop, take_step, workload)

    def scripted(x: Tensor, dictionary: Tensor, step: float) -> Work:
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
            return functools.partial(loop(torch.jit.script(_step)), x, dictionary, step)

    tf32, fp32 = _PEER_SLACK * _HIGH_TOLERANCE, _PEER_SLACK * _HIGHEST_TOLERANCE
    candidates = {
        "flatout": Candidate(functools.partial(_ours, workload, "high"), ours=True),
        "flatout highest": Candidate(
            functools.partial(_ours, workload, "highest"),
            ours=True,
            tolerance=_HIGHEST_TOLERANCE * _error_growth(workload),
        ),
        "torch loop": Candidate(loop(_step), tolerance=fp32),
        "compiled graph": Candidate(
            functools.partial(_compiled_graph, _step, workload), setup=True, tolerance=tf32
        ),
        "compiled fp16 graph": Candidate(
            functools.partial(_compiled_graph, _half_step, workload), setup=True, tolerance=tf32
        ),
    }
    if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it.
        candidates["torchscript"] = Candidate(scripted, setup=True, tolerance=fp32)
    if workload.positive:
        candidates["fista.triton"] = Candidate(
            functools.partial(_fista_triton, workload),
            setup=True,
            requires="fista",
            tolerance=tf32,
            capturable=False,
        )
    rows, features, atoms, iterations, *_ = workload
    return Case(
        name=name,
        inputs=functools.partial(workload.inputs, device),
        candidates={label: candidates[label] for label in only if label in candidates},
        reference=loop(_step),
        tolerance=_HIGH_TOLERANCE * _error_growth(workload),
        bytes=4 * (rows * features + features * atoms + rows * atoms),
        flops=4 * rows * features * atoms * iterations,
        parameters=parameters or {},
        per=("row", rows),
    )


def _error_growth(workload: Workload) -> float:
    """The bounds are for 100 iterations. In any precision, rounding errors grow with the count."""
    return max(1.0, workload.iterations / 100)


def _gap_case(
    workload: Workload, gap: float, device: torch.device, *, with_scikit_learn: bool
) -> Case:
    def solve(x: Tensor, dictionary: Tensor, step: float) -> Tensor:
        return fista(x, dictionary, _LAM, tol=gap, positive=workload.positive).codes

    def ours(x: Tensor, dictionary: Tensor, step: float) -> Work:
        """The solver keeps its step size, which plain FISTA is given too."""
        solver = FistaSolver(dictionary)
        return lambda: solver(x, _LAM, tol=gap, positive=workload.positive).codes

    def reaches_gap(codes: Tensor, inputs: Sequence[Any]) -> Tensor:
        x, dictionary, step = inputs
        problem = Problem(_LAM, 0.0, step, workload.positive, 0, gap)
        gaps = relative_gap(dictionary.double(), problem, x.double(), codes.to(x.device).double())
        return (gaps <= dictionaries.GAP_SLACK * gap).int()

    def plain(*inputs: Any) -> Work:
        """Told beforehand how many iterations it needs, so that it pays for no checks."""
        count = 16
        while True:
            work = functools.partial(_ours, workload._replace(iterations=count), "highest", *inputs)
            if count > _MOST_PLAIN_ITERATIONS or reaches_gap(work(), inputs).all():
                return work
            count += count // 8

    candidates = {
        "flatout": Candidate(_retuned(ours), setup=True, ours=True, capturable=False),
        "plain fista highest": Candidate(_retuned(plain), setup=True, capturable=False),
    }
    if with_scikit_learn:
        candidates["scikit-learn"] = Candidate(
            _retuned(functools.partial(_coordinate_descent, workload, gap)),
            setup=True,
            requires="sklearn",
            capturable=False,
        )
    return Case(
        name=f"fista to a gap/{workload}, {gap:g}",
        inputs=functools.partial(workload.inputs, device),
        candidates=candidates,
        reference=solve,
        observe=reaches_gap,
        per=("row", workload.rows),
    )


def _retuned(setup: Callable[..., Work]) -> Callable[..., Work]:
    """`setup`, run again when the harness's last check has put new values in the inputs."""

    def bind(x: Tensor, *others: Any) -> Work:
        tuned_for, tuned = x[0, 0].item(), setup(x, *others)

        def work() -> Any:
            nonlocal tuned_for, tuned
            if (first_value := x[0, 0].item()) != tuned_for:
                tuned_for, tuned = first_value, setup(x, *others)
            return tuned()

        return work

    return bind


def _ours(
    workload: Workload, precision: Precision, x: Tensor, dictionary: Tensor, step: float
) -> Tensor:
    return fista(
        x, dictionary, _LAM, workload.iterations, None, workload.positive, precision, step,
        progress=False,
    ).codes  # fmt: skip


def _step(
    x: Tensor,
    dictionary: Tensor,
    codes: Tensor,
    point: Tensor,
    rates: tuple[float, float],
    momentum: Tensor,
    positive: bool,
) -> tuple[Tensor, Tensor]:
    step, threshold = rates
    moved = point + step * ((x - point @ dictionary.T) @ dictionary)
    new = (moved - threshold).relu() if positive else moved - moved.clamp(-threshold, threshold)
    return new, new + momentum * (new - codes)


def _half_step(x: Tensor, dictionary: Tensor, *state: Any) -> tuple[Tensor, Tensor]:
    """The products take fp16, and the codes stay in float32."""
    with torch.autocast(x.device.type, torch.float16):
        return _step(x, dictionary, *state)


def _plain_encoding(x: Tensor, dictionary: Tensor, lam: float, step: float) -> Tensor:
    scale = lam / _LAM  # Codes grow with x and lam together.
    workload = Workload(len(x), len(dictionary), dictionary.shape[1], positive=False)
    return scale * _loop(_step, workload, x / scale, dictionary, step)


def _loop(
    take_step: Step, workload: Workload, x: Tensor, dictionary: Tensor, step: float
) -> Tensor:
    codes, point = (x.new_zeros(workload.rows, workload.atoms) for _ in range(2))
    for momentum in _momentum_tensors(workload.iterations, x.dtype, x.device):
        codes, point = take_step(
            x, dictionary, codes, point, (step, step * _LAM), momentum, workload.positive
        )
    return codes


@cached
def _momentum_tensors(count: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """As tensors, so that one compiled step serves every iteration."""
    weights = itertools.islice(momenta(), 1, count + 1)
    return [torch.full((), weight, dtype=dtype, device=device) for weight in weights]


def _compiled_graph(
    take_step: Step, workload: Workload, x: Tensor, dictionary: Tensor, step: float
) -> Work:
    torch.compiler.reset()  # Or a sweep's earlier shapes would count towards the recompile limit.
    compiled = torch.compile(take_step, fullgraph=True, dynamic=False)
    latest: dict[str, Tensor] = {}

    def solve() -> Tensor:
        operand = dictionary.half() if take_step is _half_step else dictionary
        with dictionaries.matmul_precision("high"):
            return _loop(compiled, workload, x, operand, step)

    replay = Replay(lambda: latest.update(codes=solve()), x.device)

    def work() -> Tensor:
        if is_capturing(x.device):  # The harness's graph must not replace this one's result.
            return solve()
        replay()
        return latest["codes"]

    return work


def _fista_triton(workload: Workload, x: Tensor, dictionary: Tensor, step: float) -> Work:
    peer = importlib.import_module("fista").fista_triton
    work = functools.partial(peer, x, dictionary, workload.iterations, _LAM, False, step)
    work()  # Its autotuner spoils the first result.
    return work


def _coordinate_descent(
    workload: Workload, gap: float, x: Tensor, dictionary: Tensor, step: float
) -> Work:
    from sklearn.linear_model import Lasso

    targets, design = x.double().cpu(), dictionary.double().cpu()
    codes = fista(targets, design, _LAM, tol=gap, positive=workload.positive).codes
    objective = 0.5 * (targets - codes @ design.T).square().sum(1) + _LAM * codes.abs().sum(1)
    model = Lasso(
        alpha=_LAM / workload.features,
        fit_intercept=False,
        precompute=True,
        max_iter=100_000,
        tol=gap * objective.min().item(),  # Its gap is relative to ‖x‖², which is 1.
        positive=workload.positive,
    )
    return lambda: torch.from_numpy(model.fit(design.numpy(), targets.T.numpy()).coef_)
