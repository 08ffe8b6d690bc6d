"""Every op on the samples that torch tests its own with, forward and backward."""

import copy
import operator

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import flatout
from flatout import ops
from support.ops_tensors import assert_same_layout

pytest.importorskip("expecttest")
from torch.testing._internal.common_methods_invocations import op_db

RENAMED = {"__getitem__": "index"}
# Where several elements tie, any of their indices will do.
ANY_INDEX = ("topk", "kthvalue", "median")
MOST_SAMPLES = 14


def name_of(info):
    name = info.name.removeprefix("nn.functional.")
    return RENAMED.get(name, name)


INFOS = {
    f"{info.name} {info.variant_test_name}".strip(): info
    for info in op_db
    if name_of(info) in ops.__all__
}
WITHOUT_KERNELS = (
    "contiguous",
    "softmax with_dtype",
    "div floor",
    "div trunc",
    "interpolate area",
    "interpolate bicubic",
    "interpolate inter-area",
    "interpolate linear",
    "interpolate nearest-exact",
    "interpolate trilinear",
)


def test_every_op_has_samples():
    assert {*map(name_of, INFOS.values())} == {*ops.__all__} - {"accelerate"}


def results_and_gradients(function, sample, widen=False):
    def as_leaf(tensor):
        leaf = copy.deepcopy(tensor.detach())
        leaf = leaf.double() if widen and leaf.is_floating_point() else leaf
        return leaf.requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(
        torch.Tensor, as_leaf, ((sample.input, *sample.args), sample.kwargs)
    )
    leaves = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
    results = tree_leaves(function(*args, **kwargs))
    if not (leaves and results[0].requires_grad):
        return results, []
    weights = torch.arange(results[0].numel()).remainder(5).sub(1.5).view(results[0].shape)
    grads = torch.autograd.grad(results[0], leaves, weights.to(results[0]), materialize_grads=True)
    return results, grads


def on_a_kernel_if_there_is_one(name):
    def function(*args, **kwargs):
        try:
            with flatout.backend("triton"):
                return getattr(ops, name)(*args, **kwargs)
        except (ValueError, TypeError) as error:
            if "no kernel" not in str(error):
                raise
        return getattr(ops, name)(*args, **kwargs)

    return function


def assert_near(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    is_finite = expected.isfinite()
    torch.testing.assert_close(actual[~is_finite], expected[~is_finite], equal_nan=True)
    scale = max(expected[is_finite].norm(), 1)
    assert (actual - expected)[is_finite].norm() <= 1e-4 * scale


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("title", INFOS)
def test_results_and_gradients_are_torchs(title, device, launches):
    info, name = INFOS[title], name_of(INFOS[title])
    in_torch = operator.getitem if name == "index" else info.op
    samples = list(info.sample_inputs(device, torch.float32, requires_grad=info.supports_autograd))
    # A GPU compiles a kernel for nearly each, and the interpreter is slow.
    for sample in samples[:: len(samples) // MOST_SAMPLES + 1]:
        ours = on_a_kernel_if_there_is_one(name)
        results, grads = results_and_gradients(ours, sample)
        expected, expected_grads = results_and_gradients(in_torch, sample)
        for result, wanted in zip(results, expected, strict=True):
            assert_same_layout(result, wanted)
        if "norm" in name:  # Over a single element, torch's own gradients are noise.
            expected_grads = results_and_gradients(in_torch, sample, widen=True)[1]
        count = 1 if name in ANY_INDEX else None
        for actual, wanted in zip(
            [*results[:count], *grads], [*expected[:count], *expected_grads], strict=True
        ):
            assert_near(actual, wanted)
    assert launches or any(part in title for part in WITHOUT_KERNELS)
