"""The ops on which torch wastes the card, with its signatures, and fast in any layout.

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
# (torch's gradients) or resizing/ (its own, through differentiable.py), export it here, and list it
# in acceleration.py. Those that total something along a lane and then use it also have walks.py.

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
from flatout.ops.elementwise.copying import contiguous
from flatout.ops.indexing.api import index
from flatout.ops.normalization.api import batch_norm, group_norm, layer_norm, rms_norm
from flatout.ops.reduction.api import max, mean, min, sum
from flatout.ops.resizing.api import interpolate
from flatout.ops.sampling.api import grid_sample
from flatout.ops.scan.api import cummax, cummin, cumprod, cumsum, logcumsumexp
from flatout.ops.scatter.api import index_add
from flatout.ops.selection.api import kthvalue, median, topk
from flatout.ops.softmaxes.api import cross_entropy, log_softmax, logsumexp, softmax

__all__ = [
    "abs",
    "accelerate",
    "add",
    "batch_norm",
    "contiguous",
    "cos",
    "cross_entropy",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "div",
    "exp",
    "fmax",
    "fmin",
    "grid_sample",
    "group_norm",
    "index",
    "index_add",
    "interpolate",
    "kthvalue",
    "layer_norm",
    "log",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "median",
    "min",
    "minimum",
    "mul",
    "neg",
    "reciprocal",
    "rms_norm",
    "rsqrt",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "sub",
    "sum",
    "tanh",
    "topk",
]
