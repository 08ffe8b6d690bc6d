"""Mini-batch dictionary learning."""

import functools
import math
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy
import torch
from torch import Tensor

from flatout.runtime import progress as progress_bars
from flatout.runtime.checks import FLOATS, check_choice, check_integer, check_number, check_tensor
from flatout.runtime.collectives import Ranks
from flatout.runtime.integers import ceil_div
from flatout.runtime.precision import without_autocast, working_dtype
from flatout.sparse_coding.api import ConvergenceWarning, fista
from flatout.sparse_coding.atom_updates import (
    SparseCodes,
    State,
    fit_to_batch,
    fit_to_moments,
    unit_columns,
)
from flatout.sparse_coding.problem import check_dictionary, check_rows


class _Cursor(NamedTuple):
    """How far `fit` has got: to row `position` of pass number `epoch`, which has `epoch_rows`."""

    epoch: int = 0
    position: int = 0
    epoch_rows: int = 0

    def after(self, rows: int) -> "_Cursor":
        epochs, position = divmod(self.position + rows, self.epoch_rows)
        return _Cursor(self.epoch + epochs, position, self.epoch_rows)


_FORMAT = "flatout.dictionary-learner"
_VERSION = 2
_SETTINGS = ("atoms", "lam", "positive", "l2", "iterations", "revive_after", "seed")
_COUNTERS = ("steps", *_Cursor._fields)

_MOST_ATOMS_WITH_MOMENTS = 4096  # A step with them costs the cube of this.
_GAP = 1e-2  # To which a larger dictionary's batches are encoded.
# Batch t gets weight 8 / (t + 7) in the averages, which forget the poor codes of the first ones.
_FORGETTING = 8


class DictionaryLearner:
    """Learns unit-norm atoms that lower the mean of `fista`'s objective over the rows it is shown.

    This is the online method of Mairal, Bach, Ponce and Sapiro (2010): encode a batch, add it to
    running averages of aᵀa and xᵀa, and fit the dictionary to those. Here all atoms move at once,
    by accelerated projected gradient steps, where the paper sweeps them one by one.
    Beyond 4,096 atoms, aᵀa would cost more than all the rest. Only its diagonal is then kept from
    batch to batch, and the codes are sparse.
    The state is float64 if `init` or the first batch is, and otherwise float32.

    Args:
        atoms: How many to learn.
        lam: The weight of ‖a‖₁ in the objective.
        positive: Keep the codes non-negative.
        l2: The weight of the elastic net's quadratic term.
        iterations: FISTA iterations for each batch. Beyond 4,096 atoms, a row stops sooner if
            its gap is down to 1%.
        revive_after: An atom that this many rows in a row have not used is replaced by a badly
            reconstructed row's residual. The default is 20 rows for each atom.
        init: The first dictionary, `[d, atoms]`. By default it is drawn from the first rows.
        seed: For the first dictionary and `fit`'s shuffling. The global generator is not used.
        device: Where to work. By default, where `init` or the first batch is.
        process_group: Share the encoding among these ranks, which all keep the same dictionary.
            Each gives `fit` the same rows, and `partial_fit` its own part of the batch. All have
            the same settings, and start from the first rank's `init`. A step sums
            atoms × (atoms + d) numbers over the ranks, or beyond 4,096 atoms, 5 × atoms × d. With
            NCCL alone, a learner on the CPU sends them through the current GPU.

    Attributes:
        steps: How many batches have been learned from.
        objective: The last batch's mean, from before the atoms were fitted to it. It is `None`
            until this learner takes a step.
    """

    def __init__(
        self,
        atoms: int,
        lam: float,
        *,
        positive: bool = False,
        l2: float = 0.0,
        iterations: int = 100,
        revive_after: int | None = None,
        init: Tensor | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        check_integer("atoms", atoms, at_least=1)
        check_number("lam", lam, at_least=0)
        check_choice("positive", positive, (False, True))
        check_number("l2", l2, at_least=0)
        check_integer("iterations", iterations, at_least=1)
        revive_after = 20 * atoms if revive_after is None else revive_after
        check_integer("revive_after", revive_after, at_least=1)
        check_integer("seed", seed, at_least=0)
        # Plain types, because a checkpoint with NumPy's would not load with `weights_only`.
        self.atoms = int(atoms)
        self.lam = float(lam)
        self.positive = bool(positive)
        self.l2 = float(l2)
        self.iterations = int(iterations)
        self.revive_after = int(revive_after)
        self.seed = int(seed)
        self.steps = 0
        self.objective: float | None = None
        self._cursor = _Cursor()
        self._device = None if device is None else torch.device(device)
        self._ranks = Ranks(process_group)
        self._state: State = {}
        if init is not None:
            check_dictionary(init)
            if init.shape[1] != atoms:
                raise ValueError(f"init has shape {tuple(init.shape)}; it must be [d, {atoms}]")
            self._state = self._first_state(self._moved(init))

    @property
    def dictionary(self) -> Tensor:
        """`[d, atoms]`. Each step makes a new tensor, so one that you hold does not change."""
        if not self._state:
            raise RuntimeError("there is no dictionary yet; call fit or partial_fit first")
        return self._state["dictionary"]

    def fit(
        self,
        x: Tensor,
        epochs: int = 1,
        *,
        batch_size: int = 1024,
        progress: bool = True,
        tol: float | None = None,
        patience: int = 20,
    ) -> Self:
        """Go on learning, for `epochs` shuffled passes over `x`, which may be in host memory.

        A pass that was interrupted resumes where it stopped, and counts as the first, if `x` has
        as many rows as it had then. The dictionary is then that of an unbroken run.

        Args:
            x: `[..., d]`, finite. On several ranks, the same on all.
            epochs: How many passes to add.
            batch_size: The most rows in a step, over all ranks. A pass is cut into equal batches.
            progress: On a terminal, show a bar.
            tol: Stop early, once the mean `objective` of `patience` batches is not lower than that
                of the `patience` before them by this share. Each call begins to count anew.
            patience: See `tol`.
        """
        check_integer("epochs", epochs, at_least=1)
        check_integer("batch_size", batch_size, at_least=1)
        check_integer("patience", patience, at_least=1)
        if tol is not None:
            check_number("tol", tol, at_least=0)
        stopping = None if tol is None else (float(tol), int(patience))
        rows = self._checked_rows(x, schedule=(int(epochs), int(batch_size), stopping))
        if self._cursor.epoch_rows != len(rows):
            self._cursor = _Cursor(self._cursor.epoch, 0, len(rows))
        first, start, _ = self._cursor
        # Equal batches, so that a short last one does not weigh as much as the others.
        size = ceil_div(len(rows), ceil_div(len(rows), batch_size))
        total = epochs * len(rows) - start
        objectives: list[float] = []
        with progress_bars.progress("Learning a dictionary", total, show=progress) as advance:
            for epoch in range(first, first + epochs):
                order = torch.from_numpy(self._random(1, epoch).permutation(len(rows)))
                for indices in order[start:].to(rows.device).split(size):
                    self._learn(self._own_part(rows), rows[self._own_part(indices)])
                    self._cursor = self._cursor.after(len(indices))
                    advance(len(indices))
                    objectives.append(cast(float, self.objective))
                    if stopping and _has_levelled_off(objectives, *stopping):
                        return self
                start = 0
        return self

    def partial_fit(self, x: Tensor) -> Self:
        """Learn from one batch.

        Args:
            x: `[..., d]`, finite. On several ranks, this rank's own rows, which may be none.
        """
        rows = self._checked_rows(x)
        self._learn(rows, rows)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Settings and state, which `torch.save` stores and `weights_only=True` loads."""
        return {"format": _FORMAT, "version": _VERSION, **self._numbers(), **self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the settings and state of the learner that `state` came from.

        This learner keeps its device and its process group, which may have any size.

        Args:
            state: What `state_dict` returned. If it is damaged, this raises and changes nothing.
        """
        _check_header(state)
        device = self.dictionary.device if self._state else self._device
        loaded = DictionaryLearner(**{name: state[name] for name in _SETTINGS}, device=device)
        for name in _COUNTERS:
            check_integer(name, state[name], at_least=0)
        check_integer("position", state["position"], at_most=max(state["epoch_rows"] - 1, 0))
        loaded.steps, *cursor = (int(state[name]) for name in _COUNTERS)
        loaded._cursor = _Cursor(*cursor)
        if "dictionary" in state or loaded.steps:
            check_tensor("dictionary", state.get("dictionary"), dtypes=FLOATS, ndim=2)
            first = loaded._moved(state["dictionary"])
            features, atoms = len(first), loaded.atoms
            shapes = {
                "dictionary": (features, atoms),
                **_summary_shapes(features, atoms, with_moments="curvature" not in state),
                "idle_rows": (atoms,),
            }
            for name, shape in shapes.items():
                check_tensor(name, state.get(name))
                if state[name].shape != shape or not state[name].isfinite().all():
                    raise ValueError(f"{name} is damaged; it must be finite, with shape {shape}")
                dtype = torch.int64 if name == "idle_rows" else first.dtype
                loaded._state[name] = state[name].detach().to(first.device, dtype, copy=True)
        vars(self).update(vars(loaded), _ranks=self._ranks)

    def _numbers(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {**settings, "steps": self.steps, **self._cursor._asdict()}

    def _checked_rows(self, x: Tensor, schedule: tuple[Any, ...] | None = None) -> Tensor:
        """With `fit`'s `schedule`, which is its settings, all ranks must have the same rows."""
        check_tensor("x", x, dtypes=FLOATS)
        if not x.ndim or not x.shape[-1]:
            raise ValueError(f"x has shape {tuple(x.shape)}; it must be [..., d]")
        rows = x.detach().reshape(-1, x.shape[-1])
        # Unlike `isfinite`, this needs no mask as large as the data.
        bounds = [bound.item() for bound in rows.aminmax()] if len(rows) else []
        like = self.dictionary if self._state else self._moved(rows[:0])
        setup = (self._numbers(), list(self._state), like.dtype, rows.shape[1])
        data = schedule and (schedule, len(rows), bounds)

        # The ranks decide together, or the others would wait for the one that raised.
        report = [len(rows), all(map(math.isfinite, bounds)), _digest(setup), _digest(data)]
        counts, finite, setups, datas = zip(*self._gather(report, like.device), strict=True)
        if len(set(setups)) > 1:
            raise ValueError(
                "the ranks differ in their settings, their progress, or the width or dtype of x; "
                "these must be the same on all, the seed included"
            )
        if self._state:
            check_rows(x, self.dictionary, None)
        if not any(counts):
            raise ValueError(f"x has shape {tuple(x.shape)}; it must be [..., d], and not empty")
        if not all(finite):
            raise ValueError("x holds NaN or infinity; one such row would spoil every atom")
        if len(set(datas)) > 1:
            raise ValueError(
                "the ranks differ in x, epochs, batch_size, tol or patience; fit needs the same "
                "on all, and partial_fit takes each rank's own rows"
            )
        return rows

    def _learn(self, rows: Tensor, batch: Tensor) -> None:
        """Both are this rank's part. The first atoms are drawn from `rows`."""
        state, ranks = self._state or self._first_state(self._draw_atoms(rows)), self._ranks
        dictionary = state["dictionary"]
        if not self.steps:  # A copy, because the user may hold this rank's own.
            dictionary = ranks.broadcast(dictionary.clone())
            state = state | {"dictionary": dictionary}
        batch = batch.to(dictionary)
        weight = _FORGETTING / (self.steps + _FORGETTING)
        with without_autocast(dictionary.device):
            if "curvature" in state:
                sparse = SparseCodes(self._encode(batch, dictionary, _GAP, sparse=True))
                values, uses = sparse.values, sparse.uses
                residual = batch - sparse.times(dictionary.T.contiguous())
                fit = functools.partial(fit_to_batch, state, residual, sparse)
            else:
                values = self._encode(batch, dictionary, None, sparse=False)
                uses, residual = values.count_nonzero(0), batch - values @ dictionary.T
                fit = functools.partial(fit_to_moments, state, batch, values)
            counts = torch.nn.functional.pad(uses, (0, 1), value=len(batch))
            uses, count = ranks.sum(counts).split([self.atoms, 1])
            total = 0.5 * residual.square().sum() + self.lam * values.abs().sum()
            objective = ranks.sum(total[None] + 0.5 * self.l2 * values.square().sum()) / count
            idle_rows = torch.where(uses > 0, 0, state["idle_rows"] + count)
            state = fit(weight, count, ranks) | {"idle_rows": idle_rows}
            (dead,) = (idle_rows >= self.revive_after).nonzero(as_tuple=True)
            if len(dead):
                candidates = ranks.stack(_longest_rows(residual, len(dead))).flatten(0, 1)
                _revive(state, dead, _longest_rows(candidates, len(dead)))
        self._state, self.objective = state, objective.item()
        self.steps += 1

    def _encode(
        self, batch: Tensor, dictionary: Tensor, tol: float | None, *, sparse: bool
    ) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return fista(
                batch, dictionary, self.lam, self.iterations, tol, self.positive,
                l2=self.l2, progress=False, sparse=sparse,
            ).codes  # fmt: skip

    def _draw_atoms(self, rows: Tensor) -> Tensor:
        atoms = self._moved(rows.new_zeros(rows.shape[1], self.atoms))
        counts = [count for (count,) in self._gather([len(rows)], atoms.device)]
        start, total = sum(counts[: self._ranks.rank]), sum(counts)
        picks = self._random(0).choice(total, min(self.atoms, total), replace=False) - start
        (own,) = ((picks >= 0) & (picks < len(rows))).nonzero()
        atoms[:, torch.from_numpy(own)] = self._moved(rows[torch.from_numpy(picks[own])].T)
        return self._ranks.sum(atoms)

    def _first_state(self, atoms: Tensor) -> State:
        noise = atoms
        if not atoms.norm(dim=0).all():
            drawn = self._random(2).standard_normal(tuple(atoms.shape))
            narrow = atoms.dtype == torch.float32  # The device may have nothing wider.
            noise = torch.from_numpy(drawn.astype(numpy.float32) if narrow else drawn).to(atoms)
        shapes = _summary_shapes(*atoms.shape, with_moments=self.atoms <= _MOST_ATOMS_WITH_MOMENTS)
        return {
            "dictionary": unit_columns(atoms, fallback=noise / noise.norm(dim=0)),
            **{name: atoms.new_zeros(shape) for name, shape in shapes.items()},
            "idle_rows": atoms.new_zeros(self.atoms, dtype=torch.int64),
        }

    def _own_part(self, items: Tensor) -> Tensor:
        return items.tensor_split(self._ranks.size)[self._ranks.rank]

    def _gather(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        """Every rank's `numbers`. A lone process need not send them to the device and back."""
        if self._ranks.group is None:
            return [numbers]
        return self._ranks.stack(torch.tensor(numbers, device=device)).tolist()

    def _moved(self, tensor: Tensor) -> Tensor:
        dtype = working_dtype(tensor.dtype)
        return tensor.detach().to(self._device or tensor.device, dtype).contiguous()

    def _random(self, *purpose: int) -> numpy.random.Generator:
        """Derived from the seed each time, so that a checkpoint needs no generator state."""
        return numpy.random.default_rng([self.seed, *purpose])


def _summary_shapes(features: int, atoms: int, *, with_moments: bool) -> dict[str, tuple[int, ...]]:
    """What is kept of the batches so far."""
    if with_moments:
        return {"code_moments": (atoms, atoms), "data_moments": (features, atoms)}
    return {"curvature": (atoms,)}


def _has_levelled_off(objectives: list[float], tol: float, patience: int) -> bool:
    if len(objectives) < 2 * patience:
        return False
    return sum(objectives[-patience:]) >= (1 - tol) * sum(objectives[-2 * patience : -patience])


def _longest_rows(rows: Tensor, count: int) -> Tensor:
    """Longest first, and rows of zeros where there are too few."""
    longest = rows[rows.norm(dim=1).topk(min(count, len(rows))).indices]
    return torch.nn.functional.pad(longest, (0, 0, 0, count - len(longest)))


def _revive(state: State, dead: Tensor, residuals: Tensor) -> None:
    usable = residuals.norm(dim=1) > 0
    dead, residuals = dead[usable], residuals[usable]
    state["dictionary"][:, dead] = (residuals / residuals.norm(dim=1, keepdim=True)).T
    for name in state.keys() - {"dictionary"}:
        state[name].index_fill_(-1, dead, 0)
    if "code_moments" in state:
        state["code_moments"].index_fill_(0, dead, 0)


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _check_header(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("state is not what DictionaryLearner.state_dict returns")
    if state.get("version") not in (1, _VERSION):
        raise ValueError(
            f"state has version {state.get('version')!r}, and this Flatout reads 1 and {_VERSION}"
        )
    if missing := [name for name in (*_SETTINGS, *_COUNTERS) if name not in state]:
        raise ValueError(f"state is damaged; it lacks {', '.join(missing)}")
