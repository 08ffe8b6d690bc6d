"""The savings that would need an edit, because they are lossy or change how a program runs."""

import functools
import site
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from flatout.acceleration.page import Edit, milliseconds
from flatout.optim.executor.shards import local

_LEAST_SHARE = 0.02
_MOST_BUSY = 0.8  # A card that works for less of a step waits for the host.
_BYTES_OF_8_BIT_STATE = 1 + 2 / 32  # A code, and a bfloat16 scale for every 32.
_COMPRESSIBLE = ("AdamW", "Adam", "SGD", "RMSprop", "NAdam", "RAdam", "Adamax", "Muon")
_FEWEST_ROWS = 100_000  # Vocabularies lose too much as tensor trains.
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class _Table(NamedTuple):
    name: str
    rows: int
    width: int
    itemsize: int
    line: str


class _State(NamedTuple):
    name: str
    elements: int
    size: int
    line: str


class Adviser:
    """Keeps only sizes and lines, so that the program's objects may go before the report."""

    def __init__(self) -> None:
        self._lines = WeakIdKeyDictionary()  # Where optimizers and tables were made.
        self._seen = WeakIdKeyDictionary()
        self._tables: list[_Table] = []
        self._states: list[_State] = []
        self._weight_bytes: list[int] = [0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        construct = Optimizer.__init__

        @functools.wraps(construct)
        def noted(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            self._lines[optimizer] = program_line()
            construct(optimizer, *args, **kwargs)

        def on_parameter(module: nn.Module, *_: Any) -> None:
            if isinstance(module, _TABLES) and module not in self._lines:
                self._lines[module] = program_line()

        Optimizer.__init__ = noted  # type: ignore[method-assign, assignment]
        try:
            with register_module_parameter_registration_hook(on_parameter):
                yield
        finally:
            Optimizer.__init__ = construct  # type: ignore[method-assign]

    def see_model(self, model: nn.Module) -> None:
        if model in self._seen:
            return
        self._seen[model] = None
        weights = [x for x in model.parameters() if not nn.parameter.is_lazy(x)]
        self._weight_bytes.append(sum(local(x).nbytes * (1 + x.requires_grad) for x in weights))
        heads = {id(x.weight) for x in model.modules() if isinstance(x, nn.Linear)}
        for name, module in model.named_modules():
            if type(module) not in _TABLES:
                continue
            weight: Any = module.weight
            if len(weight) >= _FEWEST_ROWS and id(weight) not in heads:
                rows, width = weight.shape
                line = self._line(module)
                self._tables.append(_Table(name or "the model", rows, width, weight.itemsize, line))

    def see_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._seen or not optimizer.state:
            return
        self._seen[optimizer] = None
        name = type(optimizer).__name__
        if name in _COMPRESSIBLE and type(optimizer) is getattr(torch.optim, name):
            values = (x for entry in optimizer.state.values() for x in entry.values())
            tensors = [local(x) for x in values if isinstance(x, Tensor) and x.ndim]
            sizes = sum(x.numel() for x in tensors), sum(x.nbytes for x in tensors)
            self._states.append(_State(name, *sizes, self._line(optimizer)))

    def edits(self, step_seconds: float, busy_seconds: float | None, step_line: str) -> list[Edit]:
        """The greatest first, by their share of the step's time or of the memory in use."""
        memory = max(self._weight_bytes) + sum(state.size for state in self._states)
        if torch.cuda.is_initialized():
            memory = max(memory, torch.cuda.max_memory_allocated())

        def frees(size: float, change: str, line: str) -> Edit:
            share = size / max(memory, 1)
            return Edit(share, f"frees {_bytes(size)}, {share:.0%} of the memory", change, line)

        edits = [
            frees(
                state.size - state.elements * _BYTES_OF_8_BIT_STATE,
                f"8-bit optimizer state: flatout.optim.{state.name}(..., state_dtype=torch.int8)",
                state.line,
            )
            for state in self._states
        ]
        edits += (
            frees(
                (table.rows * table.width - _train_elements(table)) * table.itemsize,
                f"a compressed table for {table.name}: flatout.embedding.Embedding or "
                "EmbeddingBag, with rank=32",
                table.line,
            )
            for table in dict.fromkeys(self._tables)
        )
        if busy_seconds is not None and busy_seconds < _MOST_BUSY * step_seconds:
            idle = step_seconds - busy_seconds
            saving = f"saves up to {milliseconds(idle)}, {idle / step_seconds:.0%} of a step"
            change = "a CUDA graph, since the card waits for the host: torch.cuda.graph"
            edits.append(Edit(idle / step_seconds, saving, change, step_line))
        return sorted((edit for edit in edits if edit.share >= _LEAST_SHARE), reverse=True)

    def _line(self, made: object) -> str:
        """Of what was made before the watch began, only the line that uses it is known."""
        return self._lines.get(made) or program_line()


def program_line() -> str:
    """The innermost place on the stack that is not in a library, as `train.py:12`."""
    for frame, line in traceback.walk_stack(None):
        name = frame.f_code.co_filename
        if not name.startswith((*_libraries(), "<frozen")):
            return f"{name.removeprefix(f'{Path.cwd()}/')}:{line}"
    return ""


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return *folders, str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


def _train_elements(table: _Table) -> int:
    from flatout.embedding import Embedding

    train = Embedding(table.rows, table.width, device="meta")
    return sum(core.numel() for core in train.parameters())


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
