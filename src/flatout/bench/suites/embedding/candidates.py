"""Ways to take a training step: forward, backward and the optimizer's update.

Each returns the output and, for each core, its new values in one or more pieces. The first step is
checked, at a learning rate whose update stands well clear of rounding. The timed ones take a tiny
rate, because the same gradient applied thousands of times would drive the cores to infinity.
"""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flatout.bench.suites.embedding.workload import Inputs, Workload
from flatout.embedding import TTEmbeddingBag, TTEmbeddingBagCollection
from flatout.embedding.reference import full_table

Result = tuple[Tensor, Sequence[Sequence[Tensor]]]
Step = Callable[[], Result]

CHECKED_LR, TIMED_LR = 0.1, 1e-9
# Adagrad's first step with a tiny eps is the gradient's sign, which rounding decides near zero.
EPS = 0.1
_REFERENCE_LOOKUPS = 1 << 14


def flatout(workload: Workload, inputs: Inputs) -> Step:
    if workload.tables == 1:
        return table_loop(workload, inputs)
    count = workload.tables
    collection = TTEmbeddingBagCollection(
        [workload.rows] * count,
        workload.width,
        [workload.ranks] * count,
        [workload.p_shapes] * count,
        [workload.q_shapes] * count,
        **_options(workload, inputs),
    )
    cores = _adopt(collection, inputs.cores)
    set_lr, update = _optimizer(workload, [collection])
    batches = _batches(set_lr, inputs, lambda batch: batch)

    def step() -> Result:
        ids, weights = next(batches)
        output = collection(ids, None, weights)
        output.backward(inputs.gradient)
        update()
        return output, cores

    return step


def table_loop(workload: Workload, inputs: Inputs) -> Step:
    """A `TTEmbeddingBag` for each table, with one backward pass for all."""
    shapes = (workload.ranks, workload.p_shapes, workload.q_shapes)
    bags = [
        TTEmbeddingBag(workload.rows, workload.width, *shapes, **_options(workload, inputs))
        for _ in range(workload.tables)
    ]
    pieces = zip(*(core.chunk(workload.tables) for core in inputs.cores), strict=True)
    adopted = [_adopt(bag, cores) for bag, cores in zip(bags, pieces, strict=True)]
    cores = [[piece for (piece,) in core] for core in zip(*adopted, strict=True)]
    set_lr, update = _optimizer(workload, bags)
    batches = _batches(set_lr, inputs, Tensor.unbind)

    def step() -> Result:
        ids, weights = next(batches)
        outputs = [bag(ids[t], None, weights and weights[t]) for t, bag in enumerate(bags)]
        output = outputs[0] if len(bags) == 1 else torch.cat(outputs, dim=1)
        output.backward(inputs.gradient)
        update()
        return output, cores

    return step


def gather_and_bmm(workload: Workload, inputs: Inputs, *, compiled: bool) -> Step:
    cores = [nn.Parameter(core) for core in inputs.cores]
    pool = torch.compile(_pool, fullgraph=True, dynamic=False) if compiled else _pool
    set_lr, update = torch_optimizer(workload.optimizer, cores)
    batches = _batches(set_lr, inputs, lambda batch: batch)

    def step() -> Result:
        output = pool(cores, *next(batches))
        output.backward(inputs.gradient)
        update()
        return output, [[core] for core in cores]

    return step


def uncompressed(workload: Workload, inputs: Inputs) -> Step:
    """The same tables, dense, in one sparse `nn.EmbeddingBag`. Only its output is checked."""
    tables = zip(*(core.chunk(workload.tables) for core in inputs.cores), strict=True)
    weight = torch.cat([full_table(cores) for cores in tables])
    bag = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
    first_rows = torch.arange(workload.tables, device=weight.device) * workload.rows
    ids = inputs.ids + first_rows[:, None, None].to(inputs.ids.dtype)
    gradient = inputs.gradient.view(-1, workload.width)
    set_lr, update = torch_optimizer(workload.optimizer, [bag.weight])
    batches = _batches(
        set_lr, inputs._replace(ids=ids), lambda batch: batch.transpose(0, 1).flatten(0, 1)
    )

    def step() -> Result:
        ids, weights = next(batches)
        output = bag(ids, None, weights)
        output.backward(gradient)
        update()
        return output.view_as(inputs.gradient), []

    return step


def fbtt(workload: Workload, inputs: Inputs) -> Step:
    """Only its output is checked: its fused update is known to skip rows of the cores."""
    ops = importlib.import_module("tt_embeddings_ops")
    bag = ops.TableBatchedTTEmbeddingBag(
        *(workload.tables, workload.rows, workload.width),
        *(list(shapes) for shapes in (workload.ranks, workload.p_shapes, workload.q_shapes)),
        optimizer=ops.OptimType.SGD if workload.optimizer == "sgd" else ops.OptimType.EXACT_ADAGRAD,
        eps=EPS,
        weight_dist="normal",
    ).to(inputs.ids.device)
    _adopt(bag, inputs.cores)
    offsets = torch.arange(0, workload.lookups + 1, workload.bag_length, device=inputs.ids.device)
    gradient = inputs.gradient.unflatten(1, (workload.tables, -1)).transpose(0, 1).contiguous()
    batches = _batches(bag.set_learning_rate, inputs, Tensor.flatten)

    def step() -> Result:
        output = bag(next(batches)[0], offsets)
        output.backward(gradient)
        return output.transpose(0, 1).flatten(1), []

    return step


def reference(workload: Workload, inputs: Inputs, *, with_cores: bool) -> Result:
    """The first step by autograd, a few bags at a time to bound the gathered slices."""
    cores = [nn.Parameter(core, requires_grad=with_cores) for core in inputs.cores]
    length = max(_REFERENCE_LOOKUPS // (workload.tables * workload.bag_length), 1)
    outputs = []
    with torch.enable_grad():
        for start in range(0, workload.bags, length):
            bags = slice(start, start + length)
            weights = None if inputs.weights is None else inputs.weights[0, :, bags]
            output = _pool(cores, inputs.ids[0, :, bags], weights)
            if with_cores:
                output.backward(inputs.gradient[bags])
            outputs.append(output.detach())
    if with_cores:
        torch_optimizer(workload.optimizer, cores)[1]()
    return torch.cat(outputs), [[core] for core in cores if with_cores]


def _pool(cores: Sequence[Tensor], ids: Tensor, weights: Tensor | None) -> Tensor:
    tables = ids.shape[0]
    table = torch.arange(tables, device=ids.device)[:, None, None]
    slices, remaining = [], ids.long()
    for core in reversed(cores):
        radix = core.shape[0] // tables
        slices.append(core.index_select(0, (table * radix + remaining % radix).flatten()))
        remaining = remaining // radix
    rows = slices.pop()[:, 0]
    for piece in reversed(slices):
        rows = torch.bmm(rows, piece.flatten(2)).view(ids.numel(), -1, piece.shape[3])
    rows = rows.view(*ids.shape, -1)
    if weights is not None:
        rows = rows * weights[..., None]
    return rows.sum(2).transpose(0, 1).flatten(1)


def _options(workload: Workload, inputs: Inputs) -> dict[str, Any]:
    rule = workload.optimizer if workload.fused else None
    return {"fused_optimizer": rule, "eps": EPS, "device": inputs.ids.device}


def _adopt(module: nn.Module, cores: Sequence[Tensor]) -> list[list[Tensor]]:
    for parameter, core in zip(module.parameters(), cores, strict=True):
        parameter.data = core.view_as(parameter)
    return [[parameter] for parameter in module.parameters()]


def _optimizer(
    workload: Workload, modules: Sequence[Any]
) -> tuple[Callable[[float], None], Callable[[], None]]:
    """How to set the learning rate, and what is left to do after backward."""
    if not workload.fused:
        return torch_optimizer(
            workload.optimizer, [p for module in modules for p in module.parameters()]
        )

    def set_lr(lr: float) -> None:
        for module in modules:
            module.lr = lr

    return set_lr, lambda: None


def torch_optimizer(
    name: str, parameters: Sequence[Tensor]
) -> tuple[Callable[[float], None], Callable[[], None]]:
    optimizer: torch.optim.Optimizer
    if name == "sgd":
        optimizer = torch.optim.SGD(parameters, lr=CHECKED_LR)
    else:
        optimizer = torch.optim.Adagrad(parameters, lr=CHECKED_LR, eps=EPS)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return lambda lr: optimizer.param_groups[0].update(lr=lr), update


def _batches(
    set_lr: Callable[[float], None], inputs: Inputs, arrange: Callable[[Tensor], Any]
) -> Iterator[tuple[Any, Any]]:
    """Ids and weights for step after step, arranged beforehand."""
    batches = [
        (arrange(ids), None if inputs.weights is None else arrange(inputs.weights[index]))
        for index, ids in enumerate(inputs.ids)
    ]
    return in_turn(batches, set_lr)


def in_turn(batches: Sequence[Any], set_lr: Callable[[float], None]) -> Iterator[Any]:
    """For ever. The first step, which is the one that is checked, has a rate of its own."""
    set_lr(CHECKED_LR)
    yield batches[0]
    set_lr(TIMED_LR)
    yield from itertools.cycle([*batches[1:], batches[0]])
