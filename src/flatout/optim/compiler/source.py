"""Writes the Triton source of a program's kernels, around the parts in `kernels`.

A round has two. The scalar kernel gives each tensor one small program, which counts the step and
works out its coefficients in fp64. The pass kernel gives each block of elements one program.

Constants are written in, not passed: Triton builds a launcher in C, in half a second, for each
different list of parameters.
"""

from collections.abc import Collection, Iterable, Mapping

import torch

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Buffer, Program, Round
from flatout.optim.compiler.table import Columns, Tile
from flatout.optim.compiler.tracing import STEP, Slot
from flatout.optim.executor.formats import BlockScaled, Corrected, Plain
from flatout.optim.executor.noise import draw_multiplier

INFIX = {  # C writes these the same.
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
}
_EXPRESSIONS = {
    **INFIX,
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "power": "power({}, {})",
    "to_half": "narrow({}, tl.float16).to(tl.float32)",
    "to_bfloat16": "narrow({}, tl.bfloat16).to(tl.float32)",
    "copy": "tl.broadcast_to({}, offsets.shape)",
    **{op: f"tl.{op}({{}})" for op in ("abs", "sqrt", "exp", "log")},
    **{op: f"{op}({{}})" for op in ("log1p", "tanh", "sign", "signbit")},
}
_CODECS = {Plain: "plain", Corrected: "corrected", BlockScaled: "block_scaled"}

# A ragged or misaligned block is walked in slices. In one piece, its unvectorised accesses would
# set the whole kernel's register count, and halve the occupancy of the common case.
_PASS_KERNEL = """
@triton.jit
def update_block(row, start, offsets, inside, sums, {stacks}LANES: tl.constexpr):
{body}
    return sums

@triton.jit(do_not_specialize={sizes})
def optimizer_pass(table_ptr, owners_ptr, partials_ptr, {stacks}):
    BLOCK: tl.constexpr = {tile.block}
    SLICE: tl.constexpr = {tile.slice}
    LANES: tl.constexpr = {lanes}
    block = tl.program_id(0)
    row = table_ptr + tl.load(owners_ptr + block) * {width}
    start = (block - tl.load(row + FIRST_BLOCK)) * BLOCK
    length = tl.maximum(tl.minimum(tl.load(row + LIVE_LENGTH) - start, BLOCK), 0).to(tl.int32){skip}
    sums = ({zeros})
    if (length == BLOCK) & (tl.load(row + IS_ALIGNED) != 0){stack_is_aligned}:
        sums = update_block(row, start, tl.arange(0, BLOCK), None, sums, {stacks}LANES)
    else:
        offsets = tl.arange(0, SLICE)
        for done in range(0, length, SLICE):
            inside = offsets < length - done
            sums = update_block(row, start + done, offsets, inside, sums, {stacks}1)
    for position in tl.static_range({sums}):
        tl.store(partials_ptr + block * {sums} + position, sums[position])
"""

_SCALAR_KERNEL = """
@triton.jit
def optimizer_scalars(table_ptr, grads_ptr, partials_ptr, {parameters}):
    BLOCK: tl.constexpr = {tile.block}
    row = table_ptr + tl.program_id(0) * {width}
    doubles = row.to(tl.pointer_type(tl.float64))
    floats = row.to(tl.pointer_type(tl.float32))
{body}
"""


class _Body:
    """Lines of a kernel, and the variable that holds each node."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self.names: dict[Node, str] = {}

    def say(self, line: str) -> None:
        self._lines.append(f"    {line}")

    def define(self, node: Node, expression: str) -> None:
        self.names[node] = f"{node.op}_{len(self.names)}"
        self.say(f"{self.names[node]} = {expression}")

    def compute(self, node: Node) -> None:
        self.define(node, _EXPRESSIONS[node.op].format(*(self.names[arg] for arg in node.args)))

    def __str__(self) -> str:
        return "\n".join(self._lines)


def scalar_source(
    program: Program,
    columns: Columns,
    tile: Tile,
    index: int,
    tensors: Collection[Node],
    *,
    collected: bool,
) -> str:
    """The scalar kernel of round `index`. The arguments for `tensors` are pointers, and go first.

    If the sums are `collected`, `partials_ptr` has them whole, in a row for each tensor.
    """
    current, body = program.rounds[index], _Body()
    arguments = {node: f"given_{at}" for at, node in enumerate(current.given_scalars)}
    earlier = (arg for node in current.scalars if node.op != "total" for arg in node.args)
    for node in dict.fromkeys(earlier):
        if node.op == "constant" and index:
            body.define(node, _constant(node, "float64"))
        elif not node.elementwise and node not in current.scalars:
            body.define(node, _reload(node, f"doubles + {columns.carried[node]}"))

    for node in current.scalars:
        if node in tensors:
            body.define(node, f"tl.load({arguments[node]}).to(tl.float64)")
        elif node in arguments:
            body.define(node, f"tl.full((), {arguments[node]}, tl.float64)")
        elif node.op == "sum":
            sums = program.rounds[index - 1].sums
            first = f"partials_ptr + {sums.index(node)}"
            if collected:
                body.define(node, f"tl.load({first} + tl.program_id(0) * {len(sums)})")
            else:
                body.define(node, f"add_partial_sums(row, {first}, {len(sums)}, BLOCK)")
        elif node.op in _EXPRESSIONS:
            body.compute(node)
        else:
            body.define(node, _scalar_leaf(node, columns))

    _store_scalars(body, program, columns, index)
    parameters = [name for node, name in arguments.items() if node in tensors]
    parameters += (f"{name}: tl.float64" for node, name in arguments.items() if node not in tensors)
    return _SCALAR_KERNEL.format(
        parameters=_leading(parameters), width=columns.width, tile=tile, body=body
    )


def _scalar_leaf(node: Node, columns: Columns) -> str:
    if node.op == "constant":
        return _constant(node, "float64")
    if node.op == "numel":
        return "tl.load(row + WHOLE_LENGTH).to(tl.float64)"
    if node.op == "measure":
        return f"tl.load(doubles + {columns.measures[node]})"
    return f"tl.load({_scalar_state_pointer(node.payload, columns)}).to(tl.float64)"


def _store_scalars(body: _Body, program: Program, columns: Columns, index: int) -> None:
    current, overflow = program.rounds[index], program.trace.overflow
    if index == 0:
        body.say("grad = tl.load(grads_ptr + tl.program_id(0))")
        body.say("is_live = grad != NO_GRADIENT")
        if overflow is not None:
            body.say(f"is_live &= {body.names[overflow]} == 0")
        body.say(
            f"open_row(row, grad, is_live, {body.names[program.trace.scalar_slots[STEP].new]})"
        )
    else:
        body.say("is_live = tl.load(row + LIVE_LENGTH) >= 0")
    for slot in current.scalar_stores:
        pointer = _scalar_state_pointer(slot.name, columns)
        body.say(f"tl.store({pointer}, {body.names[slot.new]}, mask=is_live)")
    for node in current.scalars:
        value = body.names[node]
        if node in columns.coefficients and node.op != "constant":
            body.say(f"tl.store(floats + {columns.coefficients[node]}, {value}.to(tl.float32))")
        if node in columns.carried:
            value = f"tl.where(is_live, {value}.to(tl.float64), 0.0)"
            body.say(f"tl.store(doubles + {columns.carried[node]}, {value})")


def _scalar_state_pointer(name: str, columns: Columns) -> str:
    dtype = "tl.float32" if name == STEP else "tl.float64"
    return f"tl.load(row + {columns.scalar_addresses[name]}).to(tl.pointer_type({dtype}))"


def pass_source(
    program: Program,
    columns: Columns,
    tile: Tile,
    index: int,
    grad_dtype: torch.dtype,
    lanes: int,
    outers: Mapping[Buffer, int],
) -> str:
    """The pass kernel of round `index`. All loads come first, to be in flight together.

    The buffers in `outers` are outer products, whose rows are whole runs of the given length. Each
    adds its right factor to the kernel's pointers, and then its height and its runs to the numbers.
    """
    current, body = program.rounds[index], _Body()
    stacks = {buffer: f"stack_{at}_ptr" for at, buffer in enumerate(current.buffers)}
    in_stack = {key: f"locate_in_stack({ptr}, row, start, LANES)" for key, ptr in stacks.items()}
    factors = {x: (f"right_{at}_ptr", f"height_{at}", f"runs_{at}") for at, x in enumerate(outers)}
    sizes = [name for names in factors.values() for name in names[1:]]

    pointers = {}
    for slot in {slot.name: slot for slot in (*current.loads.values(), *current.stores)}.values():
        pointers[slot.name] = _locate(body, slot, columns)
    for node in current.nodes:
        if node in current.loads:
            slot = current.loads[node]
            body.define(node, f"load_{codec(slot)}({pointers[slot.name]}, offsets, inside)")
        elif node is graph.GRAD:
            pointer = f"locate(row + GRAD, start, {_type(grad_dtype)}, LANES)"
            body.define(node, f"load_plain({pointer}, offsets, inside)")
        elif node in outers:
            operands = _leading([stacks[node], *factors[node], str(outers[node])])
            body.define(node, f"load_outer({operands}row, start, offsets, inside)")
        elif node.op == "output":
            body.define(node, f"load_plain({in_stack[node]}, offsets, inside)")
    body.say("floats = row.to(tl.pointer_type(tl.float32))")
    for node in current.nodes:
        if node.op == "constant":
            body.define(node, _constant(node, "float32"))
        elif not node.elementwise:
            body.define(node, _reload(node, f"floats + {columns.coefficients[node]}"))
        elif node.op == "is_first_element":
            body.define(node, "(offsets == 0) & (start + tl.load(row + FIRST_ELEMENT) == 0)")
        elif node.op == "divide" and node not in body.names and _is_root(node.args[1]):
            body.define(node, "divide_by_root({}, {})".format(*map(body.names.get, node.args)))
        elif node not in body.names:
            body.compute(node)

    _store_slots(body, program, current, pointers)
    for buffer, node in current.fills.items():
        body.say(f"store_plain({in_stack[buffer]}, offsets, inside, {body.names[node]}, None)")
    if current.sums:
        terms = (f"zero_outside({body.names[node.args[0]]}, inside)" for node in current.sums)
        body.say(f"sums = ({_leading(f'sums[{at}] + tl.sum({x})' for at, x in enumerate(terms))})")
    skip = ""
    if current.condition is not None:
        word = f"row.to(tl.pointer_type(tl.float32)) + {columns.coefficients[current.condition]}"
        skip = f"\n    length = tl.where(tl.load({word}) != 0, length, 0)"
    return _PASS_KERNEL.format(
        body=body,
        stacks=_leading([*stacks.values(), *(names[0] for names in factors.values()), *sizes]),
        sizes=sizes,
        skip=skip,
        stack_is_aligned=" & (tl.load(row + STACK_OFFSET) % LANES == 0)" if stacks else "",
        width=columns.width,
        tile=tile,
        lanes=lanes,
        sums=len(current.sums),
        zeros="tl.zeros((), tl.float32), " * max(len(current.sums), 1),
    )


def writer_source(count: int) -> str:
    """A kernel that stores its `count` integer arguments."""
    names, body = [f"word_{position}" for position in range(count)], _Body()
    for position, name in enumerate(names):
        body.say(f"tl.store(target_ptr + {position}, {name})")
    parameters = _leading(f"{name}: tl.int64" for name in names)
    decorator = f"@triton.jit(do_not_specialize={names})"
    return f"{decorator}\ndef write_words(target_ptr, {parameters}):\n{body}\n"


def _locate(body: _Body, slot: Slot, columns: Columns) -> str:
    """Define a pointer to the block in each of the slot's tensors, and list them."""
    names = []
    for part in slot.format.parts:
        column = columns.addresses[slot.name + part.suffix]
        start, lanes = "start", "LANES"
        if part.span > 1:
            start, lanes = f"start // {part.span}", f"(LANES + {part.span - 1}) // {part.span}"
        names.append(f"column_{column}_ptr")
        body.say(f"{names[-1]} = locate(row + {column}, {start}, {_type(part.dtype)}, {lanes})")
    if isinstance(slot.format, BlockScaled):
        names += (str(slot.format.bits), "LANES")
    return ", ".join(names)


def _store_slots(body: _Body, program: Program, current: Round, pointers: dict[str, str]) -> None:
    if any(slot.format.stochastic for slot in current.stores):
        body.say("noise = element_noise(row, start, offsets)")
    for slot in current.stores:
        multiplier = draw_multiplier(program.slots.index(slot)) % 2**32
        draws = f"noise * {multiplier}" if slot.format.stochastic else "None"
        values = body.names[slot.new]
        body.say(f"store_{codec(slot)}({pointers[slot.name]}, offsets, inside, {values}, {draws})")


def _is_root(node: Node) -> bool:
    """Whether `node` is a square root, perhaps guarded by a scalar such as eps."""
    if node.op in ("add", "maximum"):
        return [arg.op for arg in node.args if arg.elementwise] == ["sqrt"]
    return node.op == "sqrt" and node.elementwise


def codec(slot: Slot) -> str:
    return _CODECS[type(slot.format)]


def _reload(node: Node, pointer: str) -> str:
    return f"tl.load({pointer}) != 0" if node.is_condition else f"tl.load({pointer})"


def _constant(node: Node, dtype: str) -> str:
    return f"tl.full((), float('{node.payload!r}'), tl.{dtype})"


def _type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch", "tl")


def _leading(parameters: Iterable[str]) -> str:
    return "".join(f"{parameter}, " for parameter in parameters)
