import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from flatout import padding
from flatout.padding.gemm import CHOICES, Gemm, Recipe, recipe_for
from flatout.padding.measure import random_operands
from support.accuracy import relative_error
from support.padding_fixtures import PADDED, TOLERANCE, always, padded_products

ORDERS = list(itertools.product([False, True], repeat=2))


def check(ours, theirs, *tensors, gradients=False):
    """`ours` has torch's dtype and strides, and the values and gradients of float64."""
    tensors = [tensor.detach().requires_grad_(gradients) for tensor in tensors]
    wide = [tensor.detach().double().requires_grad_(gradients) for tensor in tensors]
    result, plain, exact = ours(*tensors), theirs(*tensors), theirs(*wide)
    assert (result.dtype, result.stride()) == (plain.dtype, plain.stride())
    assert relative_error(result, exact) < TOLERANCE[result.dtype]
    if gradients:
        weights = torch.randn_like(result)
        actual = torch.autograd.grad(result, tensors, weights)
        expected = torch.autograd.grad(exact, wide, weights.double())
        for mine, right in zip(actual, expected, strict=True):
            assert relative_error(mine, right) < TOLERANCE[result.dtype]


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "sizes", [(13, 11, 9), (3, 16, 67), (1, 7, 9), (9, 1, 7), (7, 9, 1), (65, 5, 257)]
)
def test_mm(device, backend, choice, order, sizes):
    operands = random_operands(Gemm(*sizes, "float32", *order), device)
    gradients = backend == "reference" or sizes[0] < 20
    check(lambda a, b: padding.mm(a, b, choice=choice), torch.mm, *operands, gradients=gradients)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("n", range(257, 264))
@pytest.mark.quick
def test_staggering_writes_every_element_for_every_misalignment(device, dtype, n):
    a, b = random_operands(Gemm(67, 24, n, dtype), device)
    a, b = a.round().clamp(-2, 2), b.round().clamp(-2, 2)  # Every sum is exact.
    assert torch.equal(padding.mm(a, b, choice="staggered").double(), a.double() @ b.double())


@pytest.mark.parametrize("choice", PADDED)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("batch", "sizes"), [(3, (13, 11, 9)), (2, (13, 16, 8)), (1, (65, 8, 257))]
)
def test_bmm(device, kernels, choice, order, batch, sizes):
    a, b = random_operands(Gemm(*sizes, "float16", *order, batch=3), device)
    check(
        lambda a, b: padding.bmm(a, b, choice=choice),
        torch.bmm,
        a[:batch],
        b[:batch],
        gradients=True,
    )


@pytest.mark.parametrize("choice", PADDED)
@pytest.mark.parametrize("sizes", [(13, 11, 9), (3, 16, 67), (65, 8, 257)])
@pytest.mark.parametrize("dims", ["", "n", "1n", "m1", "mn"])
@pytest.mark.quick
def test_addmm_broadcasts_and_scales(device, choice, sizes, dims):
    a, b = random_operands(Gemm(*sizes, "float32", transposed_b=True), device)
    bias = torch.randn([{"m": sizes[0], "n": sizes[2], "1": 1}[dim] for dim in dims], device=device)
    check(
        lambda *tensors: padding.addmm(*tensors, beta=0.5, alpha=-2, choice=choice),
        lambda *tensors: torch.addmm(*tensors, beta=0.5, alpha=-2),
        *(bias, a, b),
        gradients=True,
    )


@pytest.mark.parametrize("choice", PADDED)
@pytest.mark.parametrize("leading", [(), (5,), (2, 33), (2, 3, 4)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.quick
def test_linear(device, choice, leading, has_bias):
    shapes = [(*leading, 11), (259, 11), (259,)][: 2 + has_bias]
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    check(lambda *args: padding.linear(*args, choice=choice), F.linear, *tensors, gradients=True)


@pytest.mark.parametrize("choice", PADDED)
def test_sliced_expanded_and_misaligned_operands(device, backend, choice):
    values = torch.randn(300, 300, device=device).half()
    lefts = (values[1:67, 1:17], values[:132:2, :32:2], values[0, :16].expand(66, 16))
    rights = (values[3:19, 2:259], values.T[1:17, :257], values[0, 0].expand(16, 257))
    for a, b in zip(lefts, rights, strict=True):
        check(lambda a, b: padding.mm(a, b, choice=choice), torch.mm, a, b)


@pytest.mark.parametrize("choice", PADDED)
def test_infinities_and_nans_stay_in_their_rows_and_columns(device, choice):
    a, b = random_operands(Gemm(65, 5, 257, "float32"), device)
    a[-1, -1], b[0, -1] = float("inf"), float("nan")
    torch.testing.assert_close(padding.mm(a, b, choice=choice), a @ b, equal_nan=True)
    nan = torch.full((257,), float("nan"), device=device)
    assert padding.addmm(nan, a[:-1], b, beta=0, choice=choice)[:, :-1].isfinite().all()


@pytest.mark.parametrize("sizes", [(0, 3, 5), (3, 0, 5), (3, 5, 0)])
def test_empty_products(device, backend, sizes):
    a, b = random_operands(Gemm(*sizes, "float32"), device)
    assert torch.equal(padding.mm(a, b, choice="all"), a @ b)
    assert torch.equal(padding.linear(a[None], b.T, choice="all"), F.linear(a[None], b.T))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_go_to_torch(device, dtype):
    a = torch.randn(5, 5, device=device, dtype=dtype)
    assert torch.equal(padding.mm(a, a, choice="all"), a @ a)


@pytest.mark.quick
def test_layout_pads_only_contiguous_dimensions():
    def sizes(*arguments):
        recipe = recipe_for(Gemm(*arguments), "layout")
        return recipe and (recipe.m, recipe.k, recipe.n, recipe.transposed_result)

    assert sizes(501, 512, 512, "float16") is None
    assert sizes(512, 501, 512, "float16", True, False) is None
    assert sizes(501, 501, 501, "float16") == (501, 504, 504, False)
    assert sizes(501, 501, 501, "tf32", True, False) == (504, 501, 504, False)
    assert sizes(8192, 768, 50257, "bfloat16", False, True) == (8192, 768, 50304, False)
    assert sizes(4, 768, 50257, "bfloat16", False, True) == (8, 768, 50257, True)
    assert sizes(64, 768, 50257, "bfloat16", False, True) == (64, 768, 50257, True)
    assert recipe_for(Gemm(501, 1, 502, "float16"), "all") == Recipe(504, 1, 504, False, False)


@pytest.mark.quick
def test_autocast(device):
    x, weight, bias = (torch.randn(shape, device=device) for shape in [(5, 11), (9, 11), (9,)])
    weight.requires_grad_()
    with torch.autocast(device.type, torch.bfloat16), padded_products() as padded:
        result = padding.linear(x.bfloat16(), weight, bias, choice="layout")
        expected = F.linear(x, weight, bias)
    assert padded.call_count == 1
    torch.testing.assert_close(result, expected)
    gradients = [torch.autograd.grad(each.sum(), weight)[0] for each in (result, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("choice", PADDED)
@pytest.mark.quick
def test_second_derivatives_and_writes_to_the_result(device, choice):
    def curvature(product):
        def function(a, b):
            loss = product(a, b).mul_(2).square().sum()
            return torch.autograd.grad(loss, a, create_graph=True)[0]

        return function

    operands = random_operands(Gemm(65, 5, 257, "float32"), device)
    ours = curvature(lambda a, b: padding.mm(a, b, choice=choice))
    check(ours, curvature(torch.mm), *operands, gradients=True)


def test_transforms_and_modes_see_the_product(device, kernels):
    a, b = random_operands(Gemm(5, 7, 9, "float32"), device)
    stack = torch.stack([a, 2 * a])
    torch.testing.assert_close(torch.vmap(lambda x: padding.mm(x, b))(stack), stack @ b)
    with forward_ad.dual_level():
        result = padding.mm(forward_ad.make_dual(a, 2 * a), b)
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, 2 * a @ b)
    with FlopCounterMode(display=False) as counter:
        padding.mm(a, b)
    assert counter.get_total_flops() == 2 * 5 * 7 * 9
    torch.testing.assert_close(padding.mm(a.to_sparse(), b), a @ b)
    negated = torch.complex(a, a).conj().imag
    torch.testing.assert_close(padding.mm(negated, b), -a @ b)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, f=f: f(x, b), a, vectorize=True)
        for f in (padding.mm, torch.mm)
    ]
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize("choice", [None, "all"])
@pytest.mark.quick
def test_bad_arguments_are_named(device, size, choice):
    a = torch.ones(size, size, device=device)
    wide = torch.ones(size + 8, size, device=device)
    for function, arguments, error, message in [
        (padding.mm, (a, wide), ValueError, rf"b has shape \({size + 8}, {size}\)"),
        (padding.mm, (a[0], a), ValueError, "a has shape .* 2-dimensional"),
        (padding.mm, (a, a.half()), TypeError, "b has dtype torch.float16"),
        (padding.mm, (a, 3), TypeError, "b is a int"),
        (padding.bmm, (a, a), ValueError, "3-dimensional"),
        (padding.bmm, (a[None], a.expand(2, -1, -1)), ValueError, "b has shape"),
        (padding.addmm, (a[0, 1:], a, a), ValueError, "bias has shape"),
        (padding.addmm, (None, a, a), TypeError, "bias is None"),
        (padding.addmm, (1.0, a, a), TypeError, "bias is a float"),
        (padding.linear, (a, wide.T), ValueError, "x has shape"),
        (padding.linear, (a, a, wide[:, 0]), ValueError, "bias has shape"),
        (padding.linear, (a, a.half()), TypeError, "dtype torch.float16"),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments, choice=choice)
    with pytest.raises(ValueError, match="choice is 'some'"):
        padding.mm(a, a, choice="some")


@pytest.mark.quick
def test_conversion_keeps_state_ties_and_hooks(device, tmp_path):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(
        nn.Embedding(37, 16), nn.Linear(16, 16), nn.Linear(16, 37), Doubling(37, 5)
    )
    model[2].weight = model[0].weight
    model[2].register_forward_hook(lambda module, inputs, output: output + 1)
    original = copy.deepcopy(model.to(device))

    assert padding.convert(model) is model
    assert [type(layer) for layer in model][1:] == [nn.Linear, padding.PaddedLinear, Doubling]
    assert model[2].weight is model[0].weight
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)

    tokens = torch.randint(37, (2, 9), device=device)
    with always("layout", device, tmp_path), padded_products() as padded:
        for each in (model, original):
            each(tokens).square().mean().backward()
    assert padded.call_count == 3
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, original)))


@pytest.mark.gpu
@pytest.mark.parametrize("choice", PADDED)
def test_results_past_two_billion_elements(device, choice):
    a, b = random_operands(Gemm(43_003, 16, 50_001, "float16"), device)
    assert relative_error(padding.mm(a, b, choice=choice)[-9:], a[-9:].double() @ b.double()) < 2e-3
    torch.cuda.empty_cache()


def test_a_backward_pass_under_autocast_does_not_spoil_later_ones(device):
    a, b = random_operands(Gemm(19, 21, 23, "float32"), device)
    loss = padding.mm(a.requires_grad_(), b, choice="all").square().sum()
    with torch.autocast(device.type, torch.bfloat16):
        loss.backward()
    check(lambda a, b: padding.mm(a, b, choice="all"), torch.mm, a, b, gradients=True)
