"""The cases of the `fista` suite for large dictionaries, and for scikit-learn's drop-ins."""

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.bench.case import Candidate, Case, Work
from flatout.runtime.backend import use_kernel
from flatout.sparse_coding import DictionaryLearner, FistaSolver, fista, omp, reference
from flatout.sparse_coding.problem import Problem, empty_solution

GAP_SLACK = 1.05  # For the rounding of a gap that was measured in float32.
_LAM, _GAP = 0.15, 1e-3
_PATCH_LAM = 0.1

# Takes x, the dictionary, lam and a step size, and returns the codes.
Encode = Callable[[Tensor, Tensor, float, float], Tensor]


class Mixtures(NamedTuple):
    """Rows are sums of `active` unit atoms, and noise. With `clusters`, atoms are correlated."""

    rows: int = 4096
    features: int = 768
    atoms: int = 32_768
    active: int = 32
    clusters: int = 0

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        dictionary = torch.randn(self.features, self.atoms, device=device)
        if self.clusters:
            centres = torch.randn(self.features, self.clusters, device=device)
            dictionary += centres[:, torch.randint(self.clusters, (self.atoms,), device=device)]
        dictionary /= dictionary.norm(dim=0)
        chosen = torch.randint(self.atoms, (self.rows, self.active), device=device)
        weights = 0.3 + torch.rand(chosen.shape, device=device)
        x = torch.nn.functional.embedding_bag(
            chosen, dictionary.T.contiguous(), per_sample_weights=weights, mode="sum"
        )
        return x + 0.02 * torch.randn_like(x), dictionary

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.features}, {self.atoms}{' correlated' * bool(self.clusters)} atoms"
        )


def large_cases(device: torch.device, encode: Encode, *, small: bool) -> Iterator[Case]:
    """`encode` is the loop that a learner in plain PyTorch would use."""
    mixtures = Mixtures(8, 64, 2048, 4) if small else Mixtures()
    for clusters in (0, 256):
        yield _gap_case(mixtures._replace(clusters=clusters), device)
    yield omp_case(mixtures, device)
    yield _learning_case(mixtures._replace(atoms=4100) if small else mixtures, device, encode)


def _gap_case(mixtures: Mixtures, device: torch.device) -> Case:
    def ours(x: Tensor, dictionary: Tensor) -> Tensor:
        return fista(x, dictionary, _LAM, tol=_GAP, progress=False).codes

    def reaches_gap(codes: Tensor, inputs: Sequence[Any]) -> Tensor:
        x, dictionary = inputs
        problem = Problem(_LAM, 0.0, 0.0, False, 0, _GAP)
        gaps = reference.relative_gap(dictionary, problem, x, codes.to(x))
        return (gaps <= GAP_SLACK * _GAP).int()

    return Case(
        name=f"fista on working sets/{mixtures}, {_GAP:g}",
        inputs=functools.partial(mixtures.inputs, device),
        candidates={
            "flatout": Candidate(ours, capturable=False),
            "all atoms": Candidate(_on_all_atoms, capturable=False),
        },
        reference=ours,
        observe=reaches_gap,
        per=("row", mixtures.rows),
    )


def _on_all_atoms(x: Tensor, dictionary: Tensor) -> Tensor:
    """Greedy FISTA, as `fista` runs it for a small dictionary."""
    problem = Problem(_LAM, 0.0, 1.3 * FistaSolver(dictionary).step, False, 10_000, _GAP)
    solution = empty_solution(x, dictionary, codes_only=False)
    if use_kernel(x, "sparse_coding"):
        from flatout.sparse_coding.solvers import choose, operands

        choose(operands.prepare(dictionary), "high", problem, len(x))(x, None, solution)
    else:
        reference.solve(dictionary, problem, x, None, solution)
    return solution.codes


def omp_case(mixtures: Mixtures, device: torch.device) -> Case:
    def ours(x: Tensor, dictionary: Tensor) -> Tensor:
        return omp(x, dictionary, mixtures.active, progress=False).codes

    def peer(precision: str, x: Tensor, dictionary: Tensor) -> Tensor:
        with matmul_precision(precision):
            return _cholesky_omp(x, dictionary, mixtures.active)

    def misfit(codes: Tensor, inputs: Sequence[Any]) -> Tensor:
        """Of all rows together, since rounding may settle a near tie either way."""
        x, dictionary = inputs
        return (x - codes.to(x) @ dictionary.T).norm()

    rows, features, atoms, active, _ = mixtures
    return Case(
        name=f"omp/{mixtures}, {active} each",
        inputs=functools.partial(mixtures.inputs, device),
        candidates={
            "flatout": ours,
            "torch cholesky": functools.partial(peer, "highest"),
            "torch cholesky tf32": Candidate(functools.partial(peer, "high"), tolerance=1e-2),
        },
        reference=functools.partial(peer, "highest"),
        observe=misfit,
        tolerance=1e-3,
        flops=2 * rows * features * atoms * active,
        per=("row", rows),
    )


def _cholesky_omp(x: Tensor, dictionary: Tensor, nonzeros: int) -> Tensor:
    """Each step adds a row to the Cholesky factor of the chosen atoms' Gram matrix."""
    solve, atoms = torch.linalg.solve_triangular, dictionary.T.contiguous()
    chosen = x.new_zeros(len(x), nonzeros, x.shape[1])
    lower, fit = x.new_zeros(len(x), nonzeros, nonzeros), x.new_zeros(len(x), nonzeros, 1)
    indices, residual = x.new_zeros(len(x), nonzeros, dtype=torch.int64), x
    for size in range(nonzeros):
        indices[:, size] = (residual @ dictionary).abs_().argmax(1)
        chosen[:, size] = new = atoms[indices[:, size]]
        row = solve(lower[:, :size, :size], chosen[:, :size] @ new[:, :, None], upper=False)
        lower[:, size, :size] = row[:, :, 0]
        lower[:, size, size] = corner = (1 - row.square().sum((1, 2))).sqrt()
        fit[:, size, 0] = ((new * x).sum(1) - (row * fit[:, :size]).sum((1, 2))) / corner
        weights = solve(lower[:, : size + 1, : size + 1].mT, fit[:, : size + 1], upper=True)
        residual = x - (weights.mT @ chosen[:, : size + 1])[:, 0]
    return x.new_zeros(len(x), len(atoms)).scatter_(1, indices, weights[:, :, 0])


def _learning_case(mixtures: Mixtures, device: torch.device, encode: Encode) -> Case:
    def inputs() -> tuple[Tensor, Tensor]:
        """Atoms that are half learned."""
        x, truth = mixtures.inputs(device)
        start = truth + 0.5 * mixtures.features**-0.5 * torch.randn_like(truth)
        return x, start / start.norm(dim=0)

    def ours(x: Tensor, start: Tensor) -> Tensor:
        return DictionaryLearner(mixtures.atoms, _LAM, init=start).partial_fit(x).dictionary

    def gradient_step(x: Tensor, start: Tensor) -> Tensor:
        """As Olshausen and Field learn, with a rate for each atom."""
        with matmul_precision("high"):
            codes = encode(x, start, _LAM, FistaSolver(start).step)
            energy = codes.square().sum(0).clamp_min(1e-3)
            moved = start + (x - codes @ start.T).T @ codes / (mixtures.active * energy)
        return moved / moved.norm(dim=0)

    def is_better(dictionary: Tensor, inputs: Sequence[Any]) -> Tensor:
        x, start = (each.float() for each in inputs)
        before, after = (_objective(x, each.to(x), _LAM) for each in (start, dictionary))
        return (after < before).int()

    return Case(
        name=f"dictionary learning/a step, {mixtures}",
        inputs=inputs,
        candidates={
            "flatout": Candidate(ours, capturable=False),
            "torch gradient step": Candidate(gradient_step, capturable=False),
        },
        reference=ours,
        observe=is_better,
        per=("row", mixtures.rows),
    )


def _objective(x: Tensor, dictionary: Tensor, lam: float, codes: Tensor | None = None) -> Tensor:
    if codes is None:
        codes = fista(x, dictionary, lam, tol=1e-4, progress=False).codes
    return 0.5 * (x - codes @ dictionary.T).square().sum() + lam * codes.abs().sum()


def drop_in_cases() -> Iterator[Case]:
    """One program on both libraries, on one core. Flatout also takes a GPU, if it sees one."""
    if not all(map(importlib.util.find_spec, ("sklearn", "PIL"))):
        return
    rows, atoms = 1024, 100

    def inputs() -> tuple[Tensor, Tensor]:
        from sklearn.datasets import load_sample_image

        image = torch.tensor(load_sample_image("china.jpg")).double().mean(2) / 255
        patches = image.unfold(0, 8, 4).unfold(1, 8, 4).reshape(-1, 64)
        patches = (patches - patches.mean(1, keepdim=True))[torch.randperm(len(patches))]
        start = patches[rows : rows + atoms] + 0.01 * torch.randn(atoms, 64)
        return patches[:rows], start / start.norm(dim=1, keepdim=True)

    def encode(library: Any, x: Any, start: Any) -> Any:
        return library.sparse_encode(x, start, alpha=_PATCH_LAM)

    def learn(library: Any, x: Any, start: Any) -> Any:
        model = library.MiniBatchDictionaryLearning(
            atoms, alpha=_PATCH_LAM, max_iter=2, dict_init=start.copy(), random_state=0
        )
        return model.fit(x).components_

    where = "a core and a GPU" if torch.cuda.is_available() else "a core"
    for name, program, observe in (
        ("sparse_encode", encode, lambda a, given: _objective(given[0], given[1].T, _PATCH_LAM, a)),
        ("learning", learn, lambda found, given: _objective(given[0], found.T, _PATCH_LAM)),
    ):
        ours, theirs = (
            functools.partial(_on_one_core, program, f"{package}.decomposition")
            for package in ("flatout.compat", "sklearn")
        )
        yield Case(
            name=f"scikit-learn's {name}/{rows} patches, {atoms} atoms, {where}",
            inputs=inputs,
            candidates={
                "flatout": Candidate(ours, setup=True, capturable=False),
                "scikit-learn": Candidate(theirs, setup=True, capturable=False),
            },
            reference=lambda *given, bind=theirs: bind(*given)(),
            observe=observe,
            tolerance=1e-3,
            per=("row", rows),
        )


def _on_one_core(program: Callable[..., Any], module: str, *inputs: Tensor) -> Work:
    library = importlib.import_module(module)
    pools = importlib.import_module("threadpoolctl").ThreadpoolController()

    def work() -> Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with pools.limit(limits=1), warnings.catch_warnings(action="ignore"):
                return torch.from_numpy(program(library, *(each.numpy() for each in inputs)))
        finally:
            torch.set_num_threads(threads)

    return work


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)
