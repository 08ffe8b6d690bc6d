"""Sparse codes, a penalty for each row, and paths."""

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flatout.sparse_coding import fista, lasso_path
from support.sparse_coding_problems import lasso_gap, make_problem

pytestmark = pytest.mark.filterwarnings(
    "error::flatout.sparse_coding.ConvergenceWarning", "ignore:Sparse"
)


def problem(device, *leading, dtype=torch.float32):
    dictionary = torch.nn.functional.normalize(torch.randn(8, 20, dtype=dtype), dim=0)
    return torch.randn(*leading, 8, dtype=dtype).to(device), dictionary.to(device)


@pytest.mark.parametrize("leading", [(), (0,), (7,), (2, 3)])
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_sparse_codes_are_the_dense_ones(device, leading, tol):
    x, dictionary = problem(device, *leading)
    dense, sparse = (
        fista(x, dictionary, 0.3, tol=tol, chunk_rows=4, sparse=each) for each in (False, True)
    )
    assert sparse.codes.is_coalesced()
    assert len(sparse.codes.values()) == dense.codes.count_nonzero()
    assert torch.equal(sparse.codes.to_dense(), dense.codes)
    torch.testing.assert_close((sparse.gap, sparse.iterations), (dense.gap, dense.iterations))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("chunk_rows", [2, None])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_sparse_start_is_the_dense_one(device, layout, chunk_rows, sparse):
    x, dictionary = problem(device, 7)
    init = fista(x, dictionary, 0.5).codes
    init[2:4] = 0
    codes = fista(
        x,
        dictionary,
        0.3,
        0,
        init=init.to_sparse(layout=layout),
        chunk_rows=chunk_rows,
        sparse=sparse,
    ).codes
    assert torch.equal(codes.to_dense(), init)


def test_a_mapped_file_is_encoded_with_only_a_chunk_dense(device, tmp_path):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_sparse:
                self.elements = max(self.elements, result.untyped_storage().nbytes() // 4)
            return result

    x, dictionary = problem(device, 4000)
    numpy.save(tmp_path / "x.npy", x.cpu().numpy())
    mapped = torch.from_numpy(numpy.load(tmp_path / "x.npy", mmap_mode="c"))
    start = fista(x, dictionary, 1.0, 5, chunk_rows=500, sparse=True).codes
    with Largest() as largest:
        codes = fista(
            mapped, dictionary, 1.0, 5, init=start.cpu(), chunk_rows=500, sparse=True
        ).codes
    assert largest.elements <= x.numel() < codes.numel()
    expected = fista(x, dictionary, 1.0, 5, init=start.to_dense(), chunk_rows=500).codes
    assert torch.equal(codes.to_dense(), expected.cpu())


@pytest.mark.parametrize("sparse", [False, True])
def test_each_row_is_certified_for_its_own_penalty(device, backend, sparse):
    x, dictionary, lam = make_problem("on chip", device)
    lams = lam * torch.linspace(0.5, 3, len(x), device=device)[:, None]
    result = fista(x, dictionary, lams, tol=1e-4, sparse=sparse)
    for row, own, codes, gap in zip(x, lams, result.codes.to_dense(), result.gap, strict=True):
        true_gap = lasso_gap(row[None], dictionary, own.item(), codes[None])
        assert true_gap.item() == pytest.approx(gap.item(), abs=2e-6)
    assert not fista(x, dictionary, lams, tol=2e-4, init=result.codes).iterations.any()


def test_penalties_of_rows_have_gradients_and_compile():
    x, dictionary = problem("cpu", 2, 2, dtype=torch.float64)
    lams = torch.rand(2, 2, 1, dtype=torch.float64) + 0.2

    def codes(x, lams):
        return fista(x, dictionary, lams, 1000, l2=0.1, differentiable=True).codes

    compiled = torch.compile(codes, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, lams), codes(x, lams))
    assert compiled(x, -lams).isnan().all()
    alone = fista(x[1, 0], dictionary, lams[1, 0].item(), 1000, l2=0.1).codes
    torch.testing.assert_close(codes(x, lams)[1, 0], alone)
    assert torch.autograd.gradcheck(
        codes, (x.requires_grad_(), lams.requires_grad_()), fast_mode=True
    )
    assert not fista(x, dictionary, lams).codes.requires_grad


@pytest.mark.parametrize("sparse", [False, True])
def test_a_path_is_certified_in_the_order_given(device, sparse):
    x, dictionary = problem(device, 6)
    lams = [0.3, 1.0, 0.1, 0.3]
    path = lasso_path(x, dictionary, torch.tensor(lams) if sparse else lams, sparse=sparse)
    for lam, result in zip(lams, path, strict=True):
        assert result.codes.is_sparse == sparse
        assert lasso_gap(x, dictionary, lam, result.codes.to_dense()).max() <= 1.02e-4
    assert path[0].iterations.any()
    assert not path[3].iterations.any()  # It starts from the same penalty's codes.


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *given: fista(*given, torch.ones(4, 1)), ValueError, r"must be \(3, 1\)"),
        (lambda *given: fista(*given, torch.zeros(3, 1)), ValueError, "not above 0"),
        (lambda *given: fista(*given, torch.ones(3)), ValueError, "for each row"),
        (lambda *given: fista(*given, 1, sparse=True, differentiable=True), ValueError, "sparse"),
        (lambda *given: fista(*given, 1, init=torch.ones(3, 2).to_sparse()), ValueError, "shape"),
        (lambda *given: fista(*given, 1, init=torch.ones(3, 20).to_sparse(1)), ValueError, "part"),
        (lambda *given: lasso_path(*given, [1, -1]), ValueError, "each of lams is -1"),
        (lambda *given: lasso_path(*given, 0.5), TypeError, "several numbers"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(*problem("cpu", 3))
