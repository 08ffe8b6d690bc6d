import torch

from flatout.optim.linalg.rows import Term, row_dots, weighted_sum
from support.accuracy import relative_error

SHAPE = (2, 5, 530)  # Neither rows nor columns fill their last block.


def test_row_dots(backend, device):
    first, second = torch.randn(2, *SHAPE, device=device)
    expected = (first.double() * second).sum(2)
    assert relative_error(row_dots(first, second.mT.contiguous().mT), expected) < 1e-6


def test_a_weighted_sum_reorders_and_does_not_read_what_has_no_weight(backend, device):
    first, second = torch.randn(2, *SHAPE, device=device)
    first[1] = torch.nan
    order = torch.tensor([[4, 2, 0, 1, 3]] * 2, device=device)
    weights = torch.tensor([[2.0, 0.0], [-1.0, 1.0]], device=device)
    total = weighted_sum(Term(first, weights[0], order), Term(second, weights[1]))
    assert torch.equal(total, torch.stack([2 * first[0, order[0]] - second[0], second[1]]))
