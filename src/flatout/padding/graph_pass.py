"""An Inductor pass that pads a graph's matrix products. Importing this module loads Inductor.

It times nothing. It writes the padding into the graph, so that Inductor fuses the copies with their
neighbours. A staggered, unsure or dynamically shaped product instead becomes a call of an operator,
which decides when it first runs, and cannot fuse.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from flatout.padding.autograd import forward_only_op
from flatout.padding.decide import current_model, predict
from flatout.padding.gemm import Gemm, Recipe, describe, recipe_for
from flatout.padding.plan import bias_padding
from flatout.runtime import private

PASS_OPTION = "post_grad_custom_post_pass"

config, custom_graph_pass = private.inductor_passes()
_Pass: Any = custom_graph_pass.CustomGraphPass

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_RESHAPES = (aten.view.default, aten.reshape.default, private.unsafe_view_op())
_VIEWS = (*_RESHAPES, aten.slice.Tensor)
_REDUCTIONS = ("amax.", "argmax.", "mean.", "prepare_softmax_online.", "sum.", "var_mean.")
_FLOPS_TO_HIDE_A_CALL = 1e11
_CAST = torch.ops.prims.convert_element_type.default


class _NoSuchPass(_Pass):
    """Stands in for a kind of pass that torch 2.11 lacks."""


_InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", _NoSuchPass)


class PaddingPass(_InferenceAwarePass):
    def __init__(self, earlier: Sequence[Callable[..., None]]) -> None:
        self.earlier = tuple(earlier)

    @classmethod
    def after(cls, options: Mapping[str, Any]) -> "PaddingPass":
        """A pass that first runs the user's. Inductor takes a list of them only from 2.13 on."""
        passes = options.get(PASS_OPTION, getattr(config, PASS_OPTION))
        if isinstance(passes, cls):  # A second pass would pad what the first has padded.
            return passes
        return cls(passes if isinstance(passes, list | tuple) else [passes] if passes else [])

    def __call__(self, graph: fx.Graph, is_inference: bool = False) -> None:
        for earlier in self.earlier:
            if isinstance(earlier, _InferenceAwarePass):
                earlier(graph, is_inference=is_inference)
            else:
                earlier(graph)
        for node in list(graph.nodes):
            if node.op == "call_function" and node.target in _PRODUCTS:
                _pad(node)

    def __eq__(self, other: object) -> bool:
        """Dynamo compares options, and would compile each block anew for a pass of its own."""
        return isinstance(other, PaddingPass) and self.earlier == other.earlier

    def __hash__(self) -> int:
        return hash(self.earlier)

    def uuid(self) -> Any:
        """None, which turns Inductor's cache off, if one of the user's passes has no identity."""
        others = [getattr(earlier, "uuid", lambda: None)() for earlier in self.earlier]
        if any(identity is None for identity in others):
            return None
        cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        models = repr([current_model(device) for device in cards or [torch.device("cpu")]])
        return (_source_hash(), hashlib.sha256(models.encode()).hexdigest(), *others)


def _pad(node: fx.Node) -> None:
    *bias, a, b = cast(tuple[fx.Node, ...], node.args)
    if not all("val" in each.meta for each in (node, *bias, a, b)):
        return
    gemm = describe(a.meta["val"], b.meta["val"], compiled=True)
    is_dynamic = has_free_symbols((a.meta["val"], b.meta["val"]))
    if gemm is None or gemm.is_aligned or (is_dynamic and not recipe_for(gemm, "layout")):
        return
    gemm = replace(
        gemm,
        prepadded_a=_is_pointwise(_source(a)),
        prepadded_b=_is_pointwise(_source(b)),
        fused_trim=_has_fusable_users(node),
    ).normalised()
    answer = predict(gemm, a.meta["val"].device)
    can_stagger = node.target is aten.mm.default and not gemm.fused_trim
    choice = next(choice for choice in answer.ranking if can_stagger or choice != "staggered")
    recipe = recipe_for(gemm, choice)
    # In the shipped log, timing never overturns that guess where only the count of rows is odd.
    has_odd_rows = not any(map(gemm.shortfall, (gemm.k, gemm.n))) and not gemm.transposed_a
    if recipe is None and (answer.sure or (has_odd_rows and answer.samples)):
        return

    # The operator's copies are faster than Inductor's, and a long product hides its call.
    copies_itself = not gemm.has_free_copy and gemm.flops >= _FLOPS_TO_HIDE_A_CALL
    with node.graph.inserting_before(node):
        if answer.sure and recipe and not (is_dynamic or recipe.staggered or copies_itself):
            replacement = _spell_out(node, gemm, recipe)
        else:
            scales = (node.kwargs.get(name, 1) for name in ("beta", "alpha"))
            fixed = choice if answer.sure and not is_dynamic else None
            replacement = _call(forward_only_op, a, b, bias[0] if bias else None, *scales, fixed)
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _spell_out(node: fx.Node, gemm: Gemm, recipe: Recipe) -> fx.Node:
    """The recipe in torch's own operations, whose copies Inductor fuses with their neighbours."""
    *bias, a, b = cast(tuple[fx.Node, ...], node.args)
    if recipe.copies_a(gemm):
        a = _zero_pad(a, recipe.m - gemm.m, recipe.k - gemm.k, recipe.transposed_a)
    if recipe.copies_b(gemm):
        b = _zero_pad(b, recipe.k - gemm.k, recipe.n - gemm.n, recipe.transposed_b)
    if bias and any(widths := bias_padding(bias[0].meta["val"].shape, recipe)):
        bias = [_call(aten.constant_pad_nd.default, bias[0], widths)]

    if recipe.transposed_result:
        bias = [_transpose(_call(aten.expand.default, each, [recipe.m, recipe.n])) for each in bias]
        result = _transpose(_call(node.target, *bias, _transpose(b), _transpose(a), **node.kwargs))
    else:
        result = _call(node.target, *bias, a, b, **node.kwargs)
    result = _call(aten.slice.Tensor, result, -2, 0, gemm.m)
    result = _call(aten.slice.Tensor, result, -1, 0, gemm.n)
    if result.meta["val"].stride() == node.meta["val"].stride():
        return result
    return _call(aten.clone.default, result, memory_format=torch.contiguous_format)


def _zero_pad(matrix: fx.Node, rows: int, columns: int, transposed: bool) -> fx.Node:
    if transposed:
        return _transpose(_zero_pad(_transpose(matrix), columns, rows, transposed=False))
    return _call(aten.constant_pad_nd.default, matrix, [0, columns, 0, rows])


def _transpose(matrix: fx.Node) -> fx.Node:
    order = [0, 2, 1] if matrix.meta["val"].ndim == 3 else [1, 0]
    return _call(aten.permute.default, matrix, order)


def _call(target: Any, first: fx.Node, /, *arguments: Any, **keywords: Any) -> fx.Node:
    """Add a node, with the fake result that Inductor's later stages read."""
    node = first.graph.call_function(target, (first, *arguments), keywords)
    with first.meta["val"].fake_mode, private.python_dispatcher():
        node.meta["val"] = target(*fx.map_arg(node.args, lambda each: each.meta["val"]), **keywords)
    return node


def _source(node: fx.Node) -> fx.Node:
    return _source(node.all_input_nodes[0]) if node.target in _RESHAPES else node


def _is_pointwise(node: fx.Node) -> bool:
    return node.target is _CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _has_fusable_users(node: fx.Node) -> bool:
    return all(
        _has_fusable_users(user)
        if user.target in _VIEWS
        else _is_pointwise(user) or getattr(user.target, "__name__", "").startswith(_REDUCTIONS)
        for user in node.users
    )


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
