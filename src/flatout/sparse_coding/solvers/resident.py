"""The two-product iteration of `iteration.py` in one launch, with the codes held in registers.

A *team* of programs, one for each tile of atoms, takes a tile of rows through all its iterations.
Only fp16 operands pass between them, through L2, and they meet three times an iteration. So every
program must be running at once: the launch is cooperative. Work that no other member needs is done
between `_arrive` and `_wait`, where it is free.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2, round_up
from flatout.runtime.kernel_helpers import INTERPRETING
from flatout.runtime.tuning import Setting
from flatout.sparse_coding.problem import Precision, Problem, Solution
from flatout.sparse_coding.solvers.arithmetic import (
    DICTIONARY_GAIN,
    damp,
    load_constants,
    next_momentum,
    shrink,
)
from flatout.sparse_coding.solvers.operands import (
    TILE,
    Operands,
    ScaledChunk,
    descriptor,
    shared_launch,
)

_DEPTH = 64
_MOST_SPANS = 24
_SMALLEST_SHARE = 1024  # Four elements for each thread.
# With 0 this kernel is not used. The pipeline restarts often, so a deep one loses.
PIPELINE_STAGES = Setting("sparse_coding.resident_stages", [0, 2, 3, 4])


def can_solve(operands: Operands, precision: Precision, problem: Problem) -> bool:
    """Split products and anchors need more registers than there are."""
    facts = device_facts(operands.largest.device)
    # The interpreter runs one program at a time, so a team would wait for ever.
    most_members = 1 if INTERPRETING else facts.multiprocessors
    return (
        operands.layout.form == "two products"
        and (precision, problem.tol) == ("high", None)
        and PIPELINE_STAGES.on(operands.largest.device) > 0
        and facts.capability >= (9, 0)  # It waits for bulk copies.
        and facts.is_nvidia
        and operands.layout.padded_atoms // TILE <= most_members
    )


def solve(
    operands: Operands, problem: Problem, x: Tensor, init: Tensor | None, solution: Solution
) -> None:
    layout = operands.layout
    features, atoms = layout.padded_features, layout.padded_atoms
    count = round_up(len(x), TILE)
    chunk = ScaledChunk.allocate(layout, count, x.device)
    chunk.load(operands, problem, x, init)

    members = atoms // TILE
    teams = min(device_facts(x.device).multiprocessors // members, count // TILE)
    span = round_up(ceil_div(atoms, min(max(atoms // features, 1), _MOST_SPANS)), _DEPTH)
    spans = ceil_div(atoms, span)
    velocity, lookahead, partials = (
        x.new_empty(copies * teams * TILE, width, dtype=torch.float16)
        for copies, width in ((1, atoms), (1, features), (spans, features))
    )
    counters = x.new_zeros(teams * COUNTER_STRIDE.value, dtype=torch.int32)
    dictionary = operands.dictionary[0]
    launch = shared_launch(
        resident_kernel,
        FEATURES=features,
        ATOMS=atoms,
        SPAN=span,
        TILE=TILE,
        DEPTH=_DEPTH,
        STAGES=PIPELINE_STAGES.on(x.device),
        SHARE=max(next_power_of_2(ceil_div(TILE * features, members)), _SMALLEST_SHARE),
        POSITIVE=problem.positive,
        RIDGE=problem.l2 > 0,
        PER_ATOM=isinstance(problem.lam, Tensor),
        num_warps=8,
        num_stages=1,
        launch_cooperative_grid=True,
    )
    launch(
        counters, chunk.codes, chunk.x, lookahead, partials,
        chunk.lam, chunk.scale, chunk.constants,
        descriptor(velocity, TILE, _DEPTH), descriptor(velocity, TILE, TILE),
        descriptor(lookahead, TILE, _DEPTH), descriptor(partials, TILE, TILE),
        descriptor(dictionary, TILE, _DEPTH), descriptor(dictionary, _DEPTH, TILE),
        problem.iterations, count, grid=(members, teams),
    )  # fmt: skip
    chunk.store(solution.codes)


COUNTER_STRIDE = tl.constexpr(32)  # A cache line for each team.


@triton.jit
def _instruction(text: tl.constexpr) -> None:
    if not INTERPRETING:
        tl.inline_asm_elementwise(text, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _arrive(counter_ptr: tl.tensor, AFTER_DESCRIPTOR_STORE: tl.constexpr) -> None:
    """Tell the team that this program's stores are done."""
    if AFTER_DESCRIPTOR_STORE:  # Triton itself waits only until the source has been read.
        _instruction("cp.async.bulk.wait_group 0; // $0")
    tl.debug_barrier()
    tl.atomic_add(counter_ptr, 1, sem="release")


@triton.jit
def _wait(
    counter_ptr: tl.tensor, arrivals: tl.tensor, BEFORE_DESCRIPTOR_LOAD: tl.constexpr
) -> tl.tensor:
    """Wait until the whole team has arrived once more. Returns the arrivals counted so far."""
    arrivals += tl.num_programs(0)
    # A difference, so that the counter may wrap around.
    while tl.atomic_add(counter_ptr, 0, sem="acquire") - arrivals < 0:
        pass
    if BEFORE_DESCRIPTOR_LOAD:
        _instruction("fence.proxy.async.global; // $0")
    return arrivals


@triton.jit(do_not_specialize=["iterations"])
def resident_kernel(
    counters_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    lookahead_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    velocity_in: tl.tensor_descriptor,
    velocity_out: tl.tensor_descriptor,
    lookahead_in: tl.tensor_descriptor,
    partials_out: tl.tensor_descriptor,
    dictionary_by_features: tl.tensor_descriptor,
    dictionary_by_atoms: tl.tensor_descriptor,
    iterations: tl.tensor,
    rows: tl.tensor,
    FEATURES: tl.constexpr,
    ATOMS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SHARE: tl.constexpr,
    POSITIVE: tl.constexpr,
    RIDGE: tl.constexpr,
    PER_ATOM: tl.constexpr,
) -> None:
    """The velocity, lookahead and partial sums have one tile of rows for each team: its `slot`."""
    members: tl.constexpr = ATOMS // TILE
    spans: tl.constexpr = (ATOMS + SPAN - 1) // SPAN
    pieces: tl.constexpr = FEATURES // TILE * spans
    tl.static_assert(pieces <= members)
    member, slot, slots = tl.program_id(0), tl.program_id(1) * TILE, tl.num_programs(1) * TILE
    counter_ptr = counters_ptr + tl.program_id(1) * COUNTER_STRIDE
    arrivals = 0
    # A member's piece of the first product is one span of atoms for one tile of features.
    part, first_feature = member // (FEATURES // TILE), member % (FEATURES // TILE) * TILE
    span = SPAN if ATOMS % SPAN == 0 else tl.minimum(SPAN, ATOMS - part * SPAN)
    # Its share of the residual. Four to a thread in fp16 as in fp32, so no layout is converted.
    share = tl.max_contiguous(member * SHARE + tl.arange(0, SHARE), 4)
    in_tile = None if members * SHARE == TILE * FEATURES else share < TILE * FEATURES
    first_atom, lane = member * TILE, tl.arange(0, TILE)
    _scale, step, l2 = load_constants(constants_ptr)
    rate = step / DICTIONARY_GAIN

    for first_row in range(slot, rows, slots):
        tile_ptr = codes_ptr + first_row * ATOMS + first_atom
        codes = tl.load(tile_ptr + lane[:, None] * ATOMS + lane[None, :])
        threshold = step / tl.load(row_scale_ptr + first_row + lane)[:, None]
        if not PER_ATOM:
            threshold *= tl.load(lam_ptr)
        velocity = codes.to(tl.float16)  # A warm start enters as a first move, with no momentum.
        t, momentum = 1.0, 0.0
        for _ in range(iterations):
            velocity_out.store([slot, first_atom], velocity)
            _arrive(counter_ptr, AFTER_DESCRIPTOR_STORE=True)
            next_weight, t = next_momentum(t)
            arrivals = _wait(counter_ptr, arrivals, BEFORE_DESCRIPTOR_LOAD=True)

            if pieces == members or member < pieces:
                partial = tl.zeros((TILE, TILE), tl.float32)
                for atom in tl.range(part * SPAN, part * SPAN + span, DEPTH, num_stages=STAGES):
                    left = velocity_in.load([slot, atom])
                    right = dictionary_by_features.load([first_feature, atom]).T
                    partial = tl.dot(left, right, partial)
                partial *= 1 / DICTIONARY_GAIN
                partials_out.store([part * slots + slot, first_feature], partial.to(tl.float16))
            _arrive(counter_ptr, AFTER_DESCRIPTOR_STORE=True)
            residual = tl.load(residual_ptr + first_row * FEATURES + share, in_tile)
            arrivals = _wait(counter_ptr, arrivals, BEFORE_DESCRIPTOR_LOAD=False)

            change = tl.zeros((SHARE,), tl.float32)
            for term in tl.static_range(spans):
                source_ptr = partials_ptr + (term * slots + slot) * FEATURES
                change += tl.load(source_ptr + share, in_tile, cache_modifier=".cg")
            residual -= change
            tl.store(lookahead_ptr + slot * FEATURES + share, residual - momentum * change, in_tile)
            _arrive(counter_ptr, AFTER_DESCRIPTOR_STORE=False)
            tl.store(residual_ptr + first_row * FEATURES + share, residual, in_tile)
            move = velocity.to(tl.float32) * (momentum / rate)  # The product adds to this.
            arrivals = _wait(counter_ptr, arrivals, BEFORE_DESCRIPTOR_LOAD=True)

            for feature in tl.range(0, FEATURES, DEPTH, num_stages=STAGES):
                left = lookahead_in.load([slot, feature])
                move = tl.dot(left, dictionary_by_atoms.load([feature, first_atom]), move)
            # Volatile, or all the thresholds would be hoisted into registers, and spill.
            lam = tl.load(lam_ptr + first_atom + lane, volatile=True)[None, :] if PER_ATOM else 1.0
            moved = shrink(codes + rate * move, threshold * lam, POSITIVE)
            if RIDGE:
                moved = damp(moved, step, l2)
            velocity, codes, momentum = (moved - codes).to(tl.float16), moved, next_weight
        tl.store(tile_ptr + lane[:, None] * ATOMS + lane[None, :], codes)
