import pytest
import torch

import flatout
from flatout.sparse_coding import omp, pursuit
from support.accuracy import relative_error
from support.sparse_coding_problems import mixtures


def textbook(x, dictionary, nonzeros):
    """One row at a time, with a fresh least-squares fit for each atom."""
    x, dictionary = x.cpu().double(), dictionary.cpu().double()
    codes = x.new_zeros(len(x), dictionary.shape[1])
    for row, code in zip(x, codes, strict=True):
        chosen = []
        for _ in range(nonzeros):
            cosines = (row - dictionary @ code) @ dictionary / dictionary.norm(dim=0)
            chosen.append(int(cosines.abs().argmax()))
            code[chosen] = dictionary[:, chosen].pinverse() @ row
    return codes


@pytest.fixture
def problem(device):
    dictionary = torch.randn(70, 24).T * torch.logspace(-2, 2, 70)
    return torch.randn(24, 9).T.to(device), dictionary.to(device)


@pytest.mark.quick
@pytest.mark.parametrize("chunk_rows", [None, 4])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 1e-5)]
)
def test_a_fixed_number_of_atoms(problem, dtype, tolerance, chunk_rows):
    x, dictionary = (each.to(dtype) for each in problem)
    result = omp(x.view(3, 3, 24), dictionary, 7, chunk_rows=chunk_rows)
    assert result.codes.dtype == torch.promote_types(dtype, torch.float32)
    expected = textbook(x, dictionary, 7)
    residual = (x.cpu().double() - expected @ dictionary.cpu().double().T).norm(dim=1)
    assert relative_error(result.codes.view(9, 70), expected) < tolerance
    assert relative_error(result.residual.view(9), residual) < tolerance
    assert result.nonzeros.tolist() == [[7] * 3] * 3


def test_each_row_stops_at_the_first_atom_that_meets_tol(problem):
    x, dictionary = problem
    x = x * torch.linspace(0.1, 2, 9, device=x.device)[:, None]
    result = omp(x, dictionary, tol=1.0)
    assert (result.residual <= 1).all()
    assert torch.equal(result.codes.count_nonzero(1), result.nonzeros.long())
    counts = result.nonzeros.tolist()
    assert counts[0] == 0 < counts[-1]
    for row, count in zip(x, counts, strict=True):
        assert count < 2 or omp(row, dictionary, count - 1).residual > 1
    assert omp(x, dictionary, 3, 1.0).nonzeros.tolist() == [min(count, 3) for count in counts]


def test_a_row_takes_no_atom_that_it_does_not_need(device, backend):
    atoms = torch.randn(30, 4, device=device)
    dictionary = torch.cat([atoms, atoms * 2, atoms * 0], 1)  # Copies and zeros.
    x = torch.stack([atoms[:, 2] * 3, atoms[:, 0] * 0, torch.randn(30, device=device)])
    result = omp(x, dictionary, 12)
    assert result.nonzeros.tolist() == [1, 0, 4]
    assert relative_error(result.codes @ dictionary.T, x @ atoms.pinverse().T @ atoms.T) < 1e-5


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_does_not_matter(problem, backend, scale):
    x, dictionary = problem[0][:2], problem[1]
    expected = textbook(x, dictionary, 5)
    assert relative_error(omp(x * scale, dictionary * scale, 5).codes, expected) < 1e-5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(problem, backend, bad):
    x, dictionary = problem[0][:2], problem[1]
    expected = omp(x, dictionary, 5).codes
    x[0, 3] = bad
    result = omp(x, dictionary, 5)
    assert result.codes[0].isnan().all()
    assert result.residual[0].isnan()
    assert torch.equal(result.codes[1:], expected[1:])


def test_rows_may_be_on_the_host_or_none(problem):
    x, dictionary = problem
    result = omp(x.cpu(), dictionary, 5, chunk_rows=4)
    assert result.codes.is_cpu
    assert relative_error(result.codes, textbook(*problem, 5)) < 1e-5
    assert omp(x[:0], dictionary, 5).codes.shape == (0, 70)


def test_compiles_whole_and_ignores_autocast_and_gradients(problem):
    x, dictionary = problem
    expected = omp(x, dictionary, 5).codes
    solve = torch.compile(
        lambda x: omp(x, dictionary, 5).codes, fullgraph=True, backend="aot_eager"
    )
    with torch.autocast(x.device.type):
        codes = solve(x.requires_grad_())
    assert torch.equal(codes, expected)
    assert not codes.requires_grad


def test_makes_no_float64(without_float64):
    assert omp(torch.randn(3, 8), torch.randn(8, 20), 2).nonzeros.tolist() == [2] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give at least one"),
        ({"nonzeros": 0}, "nonzeros"),
        ({"nonzeros": 71}, "nonzeros"),
        ({"tol": -1.0}, "tol"),
        ({"tol": 1.0, "chunk_rows": 0}, "chunk_rows"),
    ],
)
def test_bad_arguments_are_named(problem, arguments, message):
    with pytest.raises(ValueError, match=message):
        omp(*problem, **arguments)


def test_a_transposed_dictionary_and_too_wide_a_kernel_are_refused(problem):
    x, dictionary = problem
    with pytest.raises(ValueError, match="transposed"):
        omp(x, dictionary.T, 2)
    with flatout.backend("triton"), pytest.raises(ValueError, match="at most 8192"):
        omp(x.new_ones(1, 8193), x.new_ones(8193, 2), 2)


def test_near_ties_are_settled_as_in_float32(device, backend):
    """Atoms that fp16 cannot tell apart, within a tile of the kernel and across tiles."""
    dictionary = torch.randn(40, 1, device=device) + 4e-3 * torch.randn(40, 300, device=device)
    x = dictionary[:, :1].T + torch.randn(1, 40, device=device)
    dictionary[:, 8:290] = torch.randn(40, 282, device=device)
    assert relative_error(omp(x, dictionary, 1).codes, textbook(x, dictionary, 1)) < 1e-5


def test_nearly_parallel_atoms_are_fitted_accurately(device, backend):
    dictionary = torch.randn(30, 1, device=device) + 0.02 * torch.randn(30, 12, device=device)
    codes = torch.randn(1, 12, device=device)
    assert relative_error(omp(codes @ dictionary.T, dictionary, 12).codes, codes) < 1e-4


def test_long_atoms_can_be_favoured(problem, backend):
    x, dictionary = problem
    codes, _, _ = pursuit.pursue(x, dictionary, 1, None, None, False, by_angle=False)
    assert torch.equal(codes.abs().argmax(1), (x @ dictionary).abs().argmax(1))


def test_rows_that_need_more_room_start_again(problem, backend, monkeypatch):
    x, dictionary = problem
    x = x[:3] * torch.tensor([[0.1], [0.3], [0.6]], device=x.device)
    with flatout.backend("reference"):
        expected = omp(x, dictionary, tol=1.0)
    assert expected.nonzeros.min() < 2 < expected.nonzeros.max()
    monkeypatch.setattr(pursuit, "_FIRST_CAPACITY", 1)
    torch.testing.assert_close(vars(omp(x, dictionary, tol=1.0)), vars(expected))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("leading", [(0,), (3, 3)])
def test_sparse_codes_are_the_dense_ones(problem, leading):
    x, dictionary = problem
    x = x[: 9 * all(leading)].reshape(*leading, 24)
    dense, sparse = (omp(x, dictionary, 5, chunk_rows=4, sparse=each) for each in (False, True))
    assert sparse.codes.is_coalesced()
    assert torch.equal(sparse.codes.to_dense(), dense.codes)
    assert torch.equal(sparse.residual, dense.residual)


@pytest.mark.gpu
@pytest.mark.parametrize(("features", "atoms"), [(768, 32_768), (3000, 5001), (64, 256)])
def test_at_full_size_the_kernels_take_float64s_atoms(device, features, atoms):
    x, dictionary = mixtures(500, features, atoms, 20, device, clusters=50)
    codes, expected = (omp(each, dictionary, 20).codes for each in (x, x.double()))
    assert torch.equal(codes, omp(x, dictionary, 20).codes)
    agrees = ((codes != 0) == (expected != 0)).all(1)
    assert agrees.sum() >= 497
    assert relative_error(codes[agrees], expected[agrees]) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("features", [30, 200, 768])
def test_scores_that_are_all_rounding_add_no_atom(device, features):
    atoms = torch.randn(features, 4, device=device)
    result = omp(torch.randn(5000, features, device=device), atoms.repeat(1, 3), 12)
    assert (result.nonzeros == 4).all()


def take_a_step():
    omp(torch.zeros(128, 768), torch.ones(768, 4096), 1)


def test_ahead_of_time_a_step_compiles(compile_ahead):
    _, cosines, add = compile_ahead(take_a_step)
    assert cosines.uses_tensor_cores
    assert not cosines.spilled_bytes
    assert add.has_wide_loads
    assert "fma.rn.f32" not in add.ptx  # Or threads could disagree on the best atom.
