"""Finds a model's matrices that hold several maps: fused projections, and attention's heads.

Nothing in a weight says so. The layers are known by the names that the common model libraries give
them, and the heads' size by their attention module's attributes.
"""

from typing import Any

from torch import Tensor, nn

from flatout.optim.matrix.muon.parts import Parts
from flatout.runtime.checks import check_choice, check_integer

Split = tuple[str, Parts]  # A group's setting, and its value.

_QKV = {"qkv", "qkv_proj", "c_attn", "to_qkv", "Wqkv", "W_pack"}
# Some libraries keep each head's query, key and value together in these, and others do not. Only
# a cut into heads is right for both.
_QKV_IN_ANY_ORDER = {"query_key_value", "wqkv"}
_ONE_PROJECTION = {
    *(form.format(x) for x in "qkv" for form in ("{}", "{}_proj", "w{}", "to_{}", "c_{}")),
    *("query", "key", "value", "q_attn"),
}
_GATE = {"gate_up_proj", "gate_up", "w12", "w13"}
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "dim_head")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")


def find_splits(model: nn.Module, split: str | None, head_dim: int | None) -> dict[Tensor, Split]:
    """How to cut each weight that `split` applies to."""
    check_choice("split", split, (None, "parts", "heads"))
    if head_dim is not None:
        check_integer("head_dim", head_dim, at_least=1)
    if split is None:
        return {}
    found: dict[Tensor, Split] = {}
    for path, parent in model.named_modules():
        if isinstance(parent, nn.MultiheadAttention):
            found |= _of_torchs_attention(parent, by_head=split == "heads")
        for name, layer in parent.named_children():
            layer = getattr(layer, "base_layer", layer)  # As under a LoRA adapter.
            is_transposed = hasattr(layer, "nf")  # Hugging Face's Conv1D, of GPT-2.
            if not (is_transposed or isinstance(layer, nn.Linear)) or layer.weight.ndim != 2:
                continue
            outputs, inputs = layer.weight.shape[:: -1 if is_transposed else 1]
            try:
                parts = _parts(parent, name, inputs, outputs, split, head_dim)
            except ValueError as error:
                raise ValueError(
                    f"{f'{path}.{name}'.lstrip('.')} cannot be split: {error}"
                ) from None
            if parts not in (None, 1):
                found[layer.weight] = ("column_parts" if is_transposed else "row_parts", parts)
    return found


def _of_torchs_attention(module: nn.MultiheadAttention, *, by_head: bool) -> dict[Tensor, Split]:
    each = module.num_heads if by_head else 1
    if module.in_proj_weight is not None:
        return {module.in_proj_weight: ("row_parts", 3 * each)}
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    return dict.fromkeys(weights if each > 1 else (), ("row_parts", each))


def _parts(
    parent: nn.Module, name: str, inputs: int, outputs: int, split: str, head_dim: int | None
) -> Parts:
    if name in _GATE:
        return 2
    heads = _first_of(parent, _HEAD_COUNTS)
    size = head_dim or _first_of(parent, _HEAD_SIZES)
    if name in _QKV and split == "parts":
        if getattr(parent, "is_cross_attention", False):  # Its queries are another layer's.
            return 2
        queries = heads * size if heads and size else None
        if queries is None and outputs % 3 == 0 and (outputs >= 3 * inputs or not heads):
            return 3
        queries = queries or inputs
        keys, odd = divmod(outputs - queries, 2)
        if odd or keys < 1:
            raise ValueError(f"its {outputs} outputs are not {queries} queries, keys and values")
        return 3 if keys == queries else (queries, keys, keys)
    is_fused = name in _QKV | _QKV_IN_ANY_ORDER
    if not (is_fused or (name in _ONE_PROJECTION and split == "heads")):
        return None
    if size is None and heads and inputs % heads == 0:
        size = inputs // heads
    if size is None or outputs % size:
        raise ValueError(
            f"head_dim is {size}; give from_model one that divides its {outputs} outputs"
        )
    return outputs // size


def _first_of(module: nn.Module, names: tuple[str, ...]) -> int | None:
    """The first of these attributes that is a count, on the module or else on its `config`."""
    owners: list[Any] = [module, getattr(module, "config", None)]
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)
