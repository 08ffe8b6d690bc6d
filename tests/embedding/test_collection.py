import pytest
import torch

from flatout.embedding import TTEmbeddingBagCollection
from support.embedding_oracle import assert_close, expected_bags, leaves, on_cpu, ragged
from support.launches import counted_launches

ROWS = [57, 3, 9000, 200]


MIXED = ([16, 6, 16, 16], [8, [3], 8, 8])


@pytest.mark.parametrize(
    ("mode", "widths", "rank"), [("sum", 16, 8), ("mean", *MIXED), ("max", *MIXED)]
)
def test_each_table_matches_the_oracle(device, backend, mode, widths, rank):
    padding = [None, 1, None, None]
    tables = TTEmbeddingBagCollection(
        ROWS, widths, rank, mode=mode, padding_idx=padding, device=device
    )
    lengths = [[2, 0, 1], [3, 3, 0], [0, 1, 2], [1, 1, 1]]
    batches = [ragged(rows, bags, device) for rows, bags in zip(ROWS, lengths, strict=True)]
    offsets = torch.tensor([0, *(n for bags in lengths for n in bags)]).cumsum(0)[:-1].to(device)
    output = tables(torch.cat([ids for ids, _ in batches]), offsets)
    gradient = torch.randn_like(output)
    output.backward(gradient)

    cores = [leaves(tables.table_cores(t)) for t in range(4)]
    parts = [
        expected_bags(cores[t], *batches[t], mode=mode, padding_idx=padding[t]) for t in range(4)
    ]
    expected = torch.cat(parts, dim=1)
    expected.backward(on_cpu(gradient))
    assert_close([output], [expected])
    for parameter in tables.parameters():
        parameter.data = parameter.grad
    for t in range(4):
        assert_close(tables.table_cores(t), [core.grad for core in cores[t]])


@pytest.mark.quick
def test_three_dimensional_ids_with_weights_read_the_full_weights(device, backend):
    tables = TTEmbeddingBagCollection(ROWS, 16, 8, device=device)
    ids = torch.stack([torch.randint(rows, (2, 3), device=device) for rows in ROWS])
    weights = torch.randn(ids.shape, device=device)
    parts = [(tables.full_weight(t)[ids[t]] * weights[t, ..., None]).sum(1) for t in range(4)]
    assert_close([tables(ids, None, weights)], [torch.cat(parts, dim=1)])


def test_launches_do_not_grow_with_the_tables(device, kernels):
    def launches(count):
        rows = [50 + 70 * table for table in range(count)]
        tables = TTEmbeddingBagCollection(rows, 16, 8, fused_optimizer="sgd", device=device)
        with counted_launches() as launched:
            tables(torch.zeros(count, 2, 3, dtype=torch.int64, device=device)).sum().backward()
        return len(launched)

    assert launches(26) == launches(1) > 0


@pytest.mark.quick
def test_lists_must_have_an_entry_for_each_table():
    with pytest.raises(ValueError, match="each of 4 tables"):
        TTEmbeddingBagCollection(ROWS, [16, 16])
