import pytest
import torch

import flatout
from flatout.sparse_coding import omp
from support.accuracy import relative_error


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


def test_a_row_takes_no_atom_that_it_does_not_need(device):
    atoms = torch.randn(30, 4, device=device)
    dictionary = torch.cat([atoms, atoms * 2, atoms * 0], 1)  # Copies and zeros.
    x = torch.stack([atoms[:, 2] * 3, atoms[:, 0] * 0, torch.randn(30, device=device)])
    result = omp(x, dictionary, 12)
    assert result.nonzeros.tolist() == [1, 0, 4]
    assert relative_error(result.codes @ dictionary.T, x @ atoms.pinverse().T @ atoms.T) < 1e-5


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_does_not_matter(problem, scale):
    x, dictionary = problem
    assert relative_error(omp(x * scale, dictionary * scale, 5).codes, textbook(*problem, 5)) < 1e-5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(problem, bad):
    x, dictionary = problem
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


def test_a_transposed_dictionary_and_a_forced_kernel_are_refused(problem):
    x, dictionary = problem
    with pytest.raises(ValueError, match="transposed"):
        omp(x, dictionary.T, 2)
    with flatout.backend("triton"), pytest.raises(ValueError, match="no kernel"):
        omp(x, dictionary, 2)
