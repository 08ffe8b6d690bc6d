"""What a tensor-train table must do: torch's own dense ops on the table, in float64 autograd."""

import contextlib

import torch
import torch.nn.functional as F

from flatout.embedding import TTEmbeddingBag
from flatout.runtime.device import synchronize
from flatout.runtime.faults import raise_pending_fault
from support.accuracy import relative_error


def small_bag(device, **options):
    return TTEmbeddingBag(57, 16, 8, (4, 3, 5), (2, 2, 4), device=device, **options)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def raise_any_fault(device):
    synchronize(device)
    raise_pending_fault()


def leaves(cores):
    return [core.detach().cpu().double().requires_grad_() for core in cores]


def rows_of(cores, ids):
    """Rows straight from the definition, one id at a time."""
    rows = []
    for remaining in ids:
        row = torch.ones(1, 1, dtype=torch.float64)
        for core in reversed(cores):
            remaining, digit = divmod(remaining, len(core))
            row = (core[digit] @ row).flatten(1)
        rows.append(row[0])
    return torch.stack(rows)


def on_cpu(tensor):
    if tensor is None:
        return None
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu().long()


def expected_bags(cores, ids, offsets=None, weights=None, *, padding_idx=None, **options):
    """`F.embedding_bag` over just the rows that `ids` names, so that the table may be huge."""
    used = sorted({0, padding_idx or 0, *ids.flatten().tolist()})
    compact = torch.searchsorted(torch.tensor(used), on_cpu(ids).contiguous())
    return F.embedding_bag(
        compact,
        rows_of(cores, used),
        on_cpu(offsets),
        per_sample_weights=on_cpu(weights),
        padding_idx=None if padding_idx is None else used.index(padding_idx),
        **{"mode": "sum", **options},
    )


def expected_of(bag, cores, *batch):
    options = {name: getattr(bag, name) for name in ("mode", "padding_idx", "include_last_offset")}
    return expected_bags(cores, *batch, **options)


def assert_close(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected, strict=True):
        assert relative_error(one, other) <= tolerance


def assert_matches_oracle(bag, *batch, tolerance=1e-5):
    """Values and the cores' gradients."""
    cores = leaves(bag.cores)
    output, expected = bag(*batch), expected_of(bag, cores, *batch)
    gradient = torch.randn_like(output)
    actual = torch.autograd.grad(output, list(bag.cores), gradient)
    wanted = torch.autograd.grad(expected, cores, on_cpu(gradient))
    assert output.dtype == bag.cores[0].dtype
    assert_close([output, *actual], [expected, *wanted], tolerance)


def ragged(rows, lengths, device, *, closing=False):
    """Random ids, and the offsets of bags with these lengths."""
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    ids = torch.randint(rows, (sum(lengths),))
    return ids.to(device), (offsets if closing else offsets[:-1]).to(device)
