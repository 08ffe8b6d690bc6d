"""Writes a program as C for the CPU, around the parts in `loops.c`.

As on the GPU, a round works out each tensor's scalars in fp64, and then passes over the elements.
"""

import math
from collections.abc import Sequence
from importlib import resources

import torch

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Program, Round
from flatout.optim.compiler.source import INFIX, codec
from flatout.optim.compiler.table import NO_GRADIENT, Column, Columns
from flatout.optim.compiler.tracing import STEP, Slot
from flatout.optim.executor import noise
from flatout.optim.executor.formats import SCALE_SPAN, BlockScaled
from flatout.runtime.native import C_TYPES

BLOCK = 1024

# libm takes these one element at a time, which is slower than PyTorch's vectorised passes.
_TRANSCENDENTAL = {
    "power": "pow({}, {})",
    **{op: f"{op}({{}})" for op in ("exp", "log", "log1p", "tanh")},
}
_EXPRESSIONS = {
    **INFIX,
    **_TRANSCENDENTAL,
    "not": "!{}",
    "where": "{} ? {} : {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "abs": "fabs({})",
    "sqrt": "sqrt({})",
    "sign": "sign({})",
    "signbit": "as_bits({}) >> 31",
    "to_half": "widen(narrow({}, float16), float16)",
    "to_bfloat16": "widen(narrow({}, bfloat16), bfloat16)",
    "copy": "{}",
}

_SCALARS = """
void compute_scalars_{index}(const struct batch *batch, const double *given) {{
    for (int64_t index = 0; index < batch->rows; index++) {{
        int64_t *row = batch->words + index * WIDTH;
        double *scalars = batch->scalars + index * SCALARS;
        if (row[GRAD] == NO_GRADIENT) {{
            memset(scalars, 0, SCALARS * sizeof(double));
            continue;
        }}
{body}
    }}
}}
"""

_UPDATE_BLOCK = """
static void update_block(
    const int64_t *row, const double *scalars, const int64_t *stacks, int64_t start, int length,
    double *partials
) {{
{before}
#pragma omp simd
    for (int i = 0; i < length; i++) {{
{loop}
    }}
{after}
}}
"""


def is_vectorisable(program: Program) -> bool:
    nodes = (node for current in program.rounds for node in current.nodes)
    return not any(node.elementwise and node.op in _TRANSCENDENTAL for node in nodes)


def scalar_positions(program: Program) -> dict[Node, int]:
    """Where each scalar lies in a tensor's row of them."""
    nodes = (node for current in program.rounds for node in current.scalars)
    return {node: position for position, node in enumerate(nodes)}


def scalars_source(program: Program) -> str:
    """`compute_scalars_N` for each round N. `given` holds the round's `given_scalars`."""
    columns, positions = Columns(program), scalar_positions(program)
    names = {node: f"scalars[{position}]" for node, position in positions.items()}
    functions = []
    for index, current in enumerate(program.rounds):
        sums = program.rounds[index - 1].sums
        lines = []
        for node in current.scalars:
            if node in current.given_scalars:
                value = f"given[{current.given_scalars.index(node)}]"
            elif node.op == "sum":
                value = f"batch->sums[index * {len(sums)} + {sums.index(node)}]"
            elif node.op in _EXPRESSIONS:
                casts = ("(int)" * arg.is_condition + names[arg] for arg in node.args)
                value = _EXPRESSIONS[node.op].format(*casts)
            else:
                value = _scalar_leaf(node, columns)
            lines.append(f"{names[node]} = {value};")
        for slot in current.scalar_stores:
            lines.append(f"{_scalar_state(slot.name, columns)} = {names[slot.new]};")
        if index == 0:
            lines.append(f"open_row(row, {names[program.trace.scalar_slots[STEP].new]});")
        functions.append(_SCALARS.format(index=index, body=_indented(lines, 2)))
    return "".join([_prelude(program, torch.float64), *functions])


def _scalar_leaf(node: Node, columns: Columns) -> str:
    if node.op == "constant":
        return _constant(node)
    if node.op == "numel":
        return "row[WHOLE_LENGTH]"
    if node.op == "measure":
        return f"load_plain((block){{row + {columns.measures[node]}, float64}}, 0)"
    return _scalar_state(node.payload, columns)


def _scalar_state(name: str, columns: Columns) -> str:
    return f"*({'float' if name == STEP else 'double'} *)row[{columns.scalar_addresses[name]}]"


def pass_source(
    program: Program,
    index: int,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    stack_dtypes: Sequence[torch.dtype],
) -> str:
    """`make_pass` for round `index`, computing in `dtype`. `stacks` holds the round's buffers."""
    current = program.rounds[index]
    writer = _PassWriter(program, current, grad_dtype, stack_dtypes)
    for node in current.nodes:
        writer.define(node)
    writer.store_results()
    return f"#define SUMS {len(current.sums)}\n{_prelude(program, dtype)}{writer}"


class _PassWriter:
    """The lines of `update_block`: before its loop over the elements, inside it, and after it."""

    def __init__(
        self,
        program: Program,
        current: Round,
        grad_dtype: torch.dtype,
        stack_dtypes: Sequence[torch.dtype],
    ) -> None:
        self._program, self._current = program, current
        self._columns, self._positions = Columns(program), scalar_positions(program)
        self._before = [f"block grad = locate(row[GRAD], start, {_name(grad_dtype)});"]
        self._loop: list[str] = []
        self._after: list[str] = []
        self._names: dict[Node, str] = {}
        self._stacks = {buffer: f"stack_{at}" for at, buffer in enumerate(current.buffers)}
        for at, dtype in enumerate(stack_dtypes):
            where = f"stacks[{at}], row[STACK_OFFSET] + start, {_name(dtype)}"
            self._before.append(f"block stack_{at} = locate({where});")
        slots = {slot.name: slot for slot in (*current.loads.values(), *current.stores)}
        self._parts = {name: self._locate(slot) for name, slot in slots.items()}

    def define(self, node: Node) -> None:
        name = self._names[node] = f"{node.op}_{len(self._names)}"
        lines = self._loop if node.elementwise else self._before
        lines.append(f"{'int' if node.is_condition else 'real'} {name} = {self._value(node)};")

    def store_results(self) -> None:
        current = self._current
        self._loop.append("uint32_t noise = element_noise(row, start, i);")
        for slot in current.stores:
            self._store(slot)
        for buffer, node in current.fills.items():
            self._loop.append(f"store_plain({self._stacks[buffer]}, i, {self._names[node]}, 0, 0);")
        if current.condition is not None:
            self._before.append(f"if (!{self._names[current.condition]}) length = 0;")
        for at, total in enumerate(current.sums):
            self._before.append(f"real terms_{at}[BLOCK];")
            self._loop.append(f"terms_{at}[i] = {self._names[total.args[0]]};")
            self._after.append(f"partials[{at}] = sum_of(terms_{at}, length);")

    def __str__(self) -> str:
        return _UPDATE_BLOCK.format(
            before=_indented(self._before, 1),
            loop=_indented(self._loop, 2),
            after=_indented(self._after, 1),
        )

    def _locate(self, slot: Slot) -> str:
        """Define the block in each of the slot's tensors, and list them."""
        names = []
        for part in slot.format.parts:
            column = self._columns.addresses[slot.name + part.suffix]
            names.append(f"column_{column}")
            where = f"row[{column}], start / {part.span}, {_name(part.dtype)}"
            self._before.append(f"block {names[-1]} = locate({where});")
        if isinstance(slot.format, BlockScaled):
            self._before.append(f"float {self._unpacked(slot)}[BLOCK];")
            names.append(str(slot.format.bits))
        return ", ".join(names)

    def _unpacked(self, slot: Slot) -> str:
        return f"unpacked_{self._program.slots.index(slot)}"

    def _value(self, node: Node) -> str:
        if node in self._current.loads:
            return self._load(self._current.loads[node])
        if node is graph.GRAD:
            return "load_plain(grad, i)"
        if node.op == "output":
            return f"load_plain({self._stacks[node]}, i)"
        if node.op == "is_first_element":
            return "(i == 0) & (int)(start + row[FIRST_ELEMENT] == 0)"
        if node.op == "constant":
            return _constant(node)
        if not node.elementwise:
            return f"scalars[{self._positions[node]}]"
        return _EXPRESSIONS[node.op].format(*map(self._names.get, node.args))

    def _load(self, slot: Slot) -> str:
        parts = self._parts[slot.name]
        if isinstance(slot.format, BlockScaled):
            self._before.append(f"unpack_block_scaled({parts}, {self._unpacked(slot)}, length);")
            return f"{self._unpacked(slot)}[i]"
        return f"load_{codec(slot)}({parts}, i)"

    def _store(self, slot: Slot) -> None:
        parts, value = self._parts[slot.name], self._names[slot.new]
        position = self._program.slots.index(slot)
        multiplier = f"{noise.draw_multiplier(position) % 2**32 * slot.format.stochastic}u"
        if isinstance(slot.format, BlockScaled):
            unpacked = self._unpacked(slot)
            self._loop.append(f"{unpacked}[i] = {value};")
            self._after.append(
                f"pack_block_scaled({parts}, {unpacked}, length, row, start, {multiplier});"
            )
        else:
            self._loop.append(f"store_{codec(slot)}({parts}, i, {value}, noise, {multiplier});")


def _prelude(program: Program, dtype: torch.dtype) -> str:
    constants = {
        **{column.name: column.value for column in Column},
        "NO_GRADIENT": f"({NO_GRADIENT})",
        "WIDTH": Columns(program).width,
        "SCALARS": len(scalar_positions(program)),
        "BLOCK": BLOCK,
        "SCALE_SPAN": SCALE_SPAN,
        "STEP_STRIDE": f"{noise.STEP_STRIDE}u",
        "ELEMENT_STRIDE": f"{noise.ELEMENT_STRIDE}u",
        "FIRST_MIXER": f"{noise.MIXERS[0]}u",
        "SECOND_MIXER": f"{noise.MIXERS[1]}u",
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    lines.append(f"typedef {C_TYPES[dtype]} real;")
    return "\n".join([*lines, resources.files(__package__).joinpath("loops.c").read_text("utf-8")])


def _constant(node: Node) -> str:
    number = node.payload
    if math.isfinite(number):
        return repr(number)
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"


def _name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")


def _indented(lines: list[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)
