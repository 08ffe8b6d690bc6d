"""torch's scans, reductions, elementwise ops, indexing and `grid_sample`, fast in any layout.

Type promotion, result strides, `out=`, autocast, gradients and the types of errors are torch's,
unless an op says otherwise. Kernels take float32, bfloat16, float16, the signed integers, uint8 and
bool, and compute floats in fp32. Other dtypes and devices get torch's own op.
"""

# A family of ops is a folder of these files:
#   api.py        the public functions, their autograd, a cached `_plan`, and `REPLACEMENTS`
#   plan.py       tiles and launches for given layouts; `_plan` imports it, as it loads Triton
#   kernels.py    the Triton kernels
#   reference.py  plain PyTorch, where torch's own op will not do
# They build on routing.py, layout.py and tiles.py in turn. To add a family, start from reduction/
# (torch's gradients) or sampling/ (its own), export it here, and list it in acceleration.py.

from flatout.ops.acceleration import accelerate
from flatout.ops.elementwise.api import (
    abs,
    add,
    cos,
    div,
    exp,
    fmax,
    fmin,
    log,
    maximum,
    minimum,
    mul,
    neg,
    reciprocal,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sub,
    tanh,
)
from flatout.ops.indexing.api import index
from flatout.ops.reduction.api import max, mean, min, sum
from flatout.ops.sampling.api import grid_sample
from flatout.ops.scan.api import cummax, cummin, cumprod, cumsum, logcumsumexp

__all__ = [
    "abs",
    "accelerate",
    "add",
    "cos",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "div",
    "exp",
    "fmax",
    "fmin",
    "grid_sample",
    "index",
    "log",
    "logcumsumexp",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mul",
    "neg",
    "reciprocal",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "sub",
    "sum",
    "tanh",
]
