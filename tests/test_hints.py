"""Every hint in a kernel is true. An untrue one gives wrong values only on a GPU, if at all.

The interpreter checks hints in all tests. These show that the check can fail, and misses none.
"""

import ast
from pathlib import Path

import pytest
import torch

import flatout
from flatout import ops, optim
from flatout.embedding import TTEmbeddingBag
from flatout.runtime.backend import interpreting
from flatout.sparse_coding import fista
from support import hints

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(not interpreting(), reason="needs Triton's interpreter")

HINTS = ("multiple_of", "max_contiguous", "max_constancy", "assume")


@triton.jit
def claim(target_ptr, START: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr, OF: tl.constexpr):
    at = tl.multiple_of(tl.max_contiguous(START + STEP * tl.arange(0, 8), RUN), OF)
    tl.store(target_ptr + at, 1.0)


def test_a_true_hint_passes():
    target = torch.zeros(12)
    claim[(1,)](target, START=4, STEP=1, RUN=4, OF=4)
    assert target.tolist() == [0] * 4 + [1] * 8


@pytest.mark.parametrize(
    ("start", "step", "run", "of", "message"),
    [(0, 2, 2, 1, "no runs of 2"), (2, 1, 4, 4, "no multiples of 4"), (0, 1, 2, 8, "no multiples")],
)
def test_an_untrue_hint_fails(start, step, run, of, message):
    with pytest.raises(Exception, match=message):
        claim[(1,)](torch.zeros(16), START=start, STEP=step, RUN=run, OF=of)


def hinted_lines():
    for path in Path(flatout.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr in HINTS:
                yield str(path), node.lineno


def test_every_hint_is_checked(kernels, monkeypatch):
    from flatout.sparse_coding.solvers import operands

    hints.checked_lines.clear()
    ops.cummax(torch.randn(40, 64), 0)
    image = torch.randn(1, 3, 5, 7, requires_grad=True)
    ops.grid_sample(image, torch.rand(1, 4, 6, 2)).sum().backward()
    ops.interpolate(image, (6, 9), mode="bilinear").sum().backward()
    for start in (0, 1):  # Tensors that are aligned, and that are not.
        for make in (optim.AdamW, optim.Muon):
            weight = torch.randn(16 * 24 + start)[start:].view(16, 24).requires_grad_()
            weight.grad = torch.randn(16, 24)
            make([weight]).step()
    weight = torch.zeros(4096, requires_grad=True)
    weight.grad = torch.ones(4096)
    optim.clip_grad_norm_(weight, 1.0)
    weight = torch.randn(32, 40, requires_grad=True)
    weight.grad = torch.randn(32, 40)
    optim.Adafactor([weight]).step()
    TTEmbeddingBag(1000, 64, rank=16)(torch.randint(1000, (2, 3))).sum().backward()
    # The interpreter can run the resident kernel only for a team of one.
    layout = operands.Layout("two products", 100, 100, 128, 128)
    monkeypatch.setattr(operands, "choose_layout", lambda *_: layout)
    fista(torch.randn(3, 100), torch.randn(100, 100), lam=0.5, iterations=1)

    assert set(hinted_lines()) - hints.checked_lines == set()
    assert hints.checked_lines
