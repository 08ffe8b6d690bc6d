import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental.proxy_tensor import make_fx

from flatout import padding
from flatout.padding.autograd import forward_only_op, padded_product_op
from flatout.padding.gemm import Gemm
from flatout.padding.measure import random_operands
from support.padding_fixtures import PADDED, always, padded_products, timings, without_cpu_vectors

PASS = "post_grad_custom_post_pass"
OPERATOR = forward_only_op
PAD = torch.ops.aten.constant_pad_nd.default


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rewritten(function, *tensors, mode="fake"):
    module = make_fx(function, tracing_mode=mode)(*tensors)
    padding.compile_options()[PASS](module.graph)
    module.recompile()
    return module, {node.target for node in module.graph.nodes}


@pytest.mark.parametrize("choice", PADDED)
@pytest.mark.parametrize(
    "gemm",
    [
        Gemm(65, 11, 257, "float32"),
        Gemm(13, 11, 9, "float32", True, True),
        Gemm(3, 16, 67, "float32", False, True),
        Gemm(13, 11, 9, "float32", True, False, batch=2),
    ],
    ids=str,
)
def test_the_pass_keeps_values_and_strides(device, tmp_path, choice, gemm):
    def products(a, b, bias):
        if a.ndim == 3:
            return torch.bmm(a, b)
        return a @ b, torch.addmm(bias, a, b, beta=2, alpha=3), (a.sin() @ b).cos().view(-1)

    tensors = (*random_operands(gemm, device), torch.randn(gemm.n, device=device))
    with always(choice, device, tmp_path):
        module, targets = rewritten(products, *tensors)
        torch.testing.assert_close(
            module(*tensors), products(*tensors), check_stride=True, rtol=1e-4, atol=1e-4
        )
    assert PAD in targets
    assert (OPERATOR in targets) == (choice == "staggered" and gemm.n == 257)


def test_the_pass_leaves_alone_what_needs_no_padding(device, tmp_path):
    for choice, size in (("none", 7), ("all", 8)):
        a = torch.ones(size, size, device=device)
        with always(choice, device, tmp_path):
            assert not rewritten(lambda a: a @ a, a)[1] & {PAD, OPERATOR}


def test_an_unsure_product_keeps_its_free_copies(device, tmp_path):
    a, b = random_operands(Gemm(1027, 1029, 1031, "float16"), device)
    with always("layout", device, tmp_path, sure=False):
        assert rewritten(lambda a, b: (a @ b).sin(), a, b)[1] & {PAD, OPERATOR} == {PAD}
        assert rewritten(lambda a, b: a @ b, a, b)[1] & {PAD, OPERATOR} == {OPERATOR}


def test_a_long_product_with_nothing_to_fuse_makes_its_own_copies(device, tmp_path):
    a = torch.empty(4099, 4099, dtype=torch.float16, device=device)
    with always("layout", device, tmp_path):
        assert rewritten(lambda a: (a @ a).sin(), a)[1] & {PAD, OPERATOR} == {PAD}
        assert rewritten(lambda a: a @ a, a)[1] & {PAD, OPERATOR} == {OPERATOR}


def test_an_odd_count_of_rows_alone_is_not_worth_an_operator(device, tmp_path):
    for inner, targets in ((1024, set()), (1029, {OPERATOR})):
        a, b = random_operands(Gemm(1027, inner, 1024, "float16"), device)
        with always("none", device, tmp_path, sure=False):
            assert rewritten(lambda a, b: a @ b, a, b)[1] & {PAD, OPERATOR} == targets


def test_dynamic_shapes_are_decided_when_they_run(device, tmp_path):
    a, b = random_operands(Gemm(5, 7, 9, "float32"), device)
    with always("layout", device, tmp_path):
        module, targets = rewritten(lambda a, b: a @ b, a, b, mode="symbolic")
        assert OPERATOR in targets
        for sizes in ((6, 8, 16), (13, 3, 21)):
            a, b = random_operands(Gemm(*sizes, "float32"), device)
            torch.testing.assert_close(module(a, b), a @ b)


class Named(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return "named"


def test_the_users_options_and_passes_are_kept():
    first, second = Named(), Named()
    assert padding.compile_options() == padding.compile_options()
    assert padding.compile_options() != padding.compile_options({PASS: first})
    options = padding.compile_options({"max_autotune": True, PASS: [first, second]})
    assert (options["max_autotune"], options["shape_padding"]) == (True, False)
    assert padding.compile_options(options) == options
    options[PASS](torch.fx.Graph())
    with config.patch({PASS: first}):
        padding.compile_options()[PASS](torch.fx.Graph())
    assert (first.calls, second.calls) == (2, 1)


def test_cached_graphs_depend_on_the_model_and_the_users_pass(device, tmp_path):
    def identity(options=None):
        return padding.compile_options(options)[PASS].uuid()

    shipped = identity()
    assert identity() == shipped != identity({PASS: Named()})
    assert identity({PASS: lambda graph: None}) is None
    with always("all", device, tmp_path):
        assert identity() != shipped


def test_the_operator_passes_torchs_checks(device, backend):
    a, b = (x.requires_grad_() for x in random_operands(Gemm(5, 7, 9, "float32", True), device))
    bias = torch.randn(9, device=device, requires_grad=True)
    torch.library.opcheck(padded_product_op, (a, b, bias, 0.5, 2.0, "all"))
    torch.library.opcheck(forward_only_op, (a.detach(), b.detach(), None, 1.0, 1.0, "layout"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_converted_model_compiles_whole(device, tmp_path, dynamic):
    layer = padding.convert(torch.nn.Linear(11, 9, device=device))
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with always("layout", device, tmp_path), padded_products() as padded:
        for rows in (5, 6):
            x = torch.randn(2, rows, 11, device=device)
            results = compiled(x), F.linear(x, layer.weight, layer.bias)
            torch.testing.assert_close(*results)
            gradients = (torch.autograd.grad(y.square().sum(), layer.parameters()) for y in results)
            torch.testing.assert_close(*gradients)
    assert padded.call_count == 4


def test_inductor_runs_the_pass(device, tmp_path):
    """The operator alone needs no C++ compiler, so this is quick on a CPU."""
    a, b = random_operands(Gemm(64, 8, 257, "float32"), device)
    with always("staggered", device, tmp_path), padded_products() as padded, without_cpu_vectors():
        options = padding.compile_options({"fx_graph_cache": False})
        result = torch.compile(lambda a, b: a @ b, fullgraph=True, options=options)(a, b)
    torch.testing.assert_close(result, a @ b, check_stride=True)
    assert padded.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("choice", "dynamic"), [("layout", False), ("staggered", True)])
def test_inductor_trains_as_eager_does(device, tmp_path, choice, dynamic):
    def function(x, first, bias, second):
        hidden = F.linear(x.sin(), first, bias).tanh()
        return F.linear(hidden, second), (hidden.mT @ hidden).as_strided((7,), (3,))

    with always(choice, device, tmp_path), timings() as timed:
        options = padding.compile_options()
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)
        for rows in (67, 80) if dynamic else (3,):
            shapes = [(2, rows, 19), (35, 19), (35,), (259, 35)]
            tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
            results = compiled(*tensors), function(*tensors)
            torch.testing.assert_close(*results, check_stride=True, rtol=1e-4, atol=1e-4)
            gradients = (torch.autograd.grad(y.sin().sum() + z.sum(), tensors) for y, z in results)
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)
    assert not timed.called


@pytest.mark.gpu
def test_an_unsure_product_is_timed_when_it_first_runs(device, tmp_path):
    a, b = random_operands(Gemm(1027, 1029, 1031, "float16"), device)
    with always("none", device, tmp_path, sure=False), timings() as timed:
        module, _ = rewritten(lambda a, b: a @ b, a, b)
        assert not timed.called
        module(a, b)
        module(a, b)
    assert timed.call_count == 1
