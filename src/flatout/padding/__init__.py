"""Matrix products that are padded to aligned sizes wherever a learned model says it is faster."""

from flatout.padding.decide import use_model
from flatout.padding.modules import PaddedLinear, compile_options, convert
from flatout.padding.ops import addmm, bmm, linear, mm

__all__ = [
    "PaddedLinear",
    "addmm",
    "bmm",
    "compile_options",
    "convert",
    "linear",
    "mm",
    "use_model",
]
