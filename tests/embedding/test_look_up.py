"""Values and gradients, against torch's dense ops in float64."""

import pytest
import torch
import torch.nn.functional as F

from flatout.embedding import TTEmbedding, TTEmbeddingBag
from support.embedding_oracle import (
    assert_close,
    assert_matches_oracle,
    expected_of,
    leaves,
    on_cpu,
    ragged,
    rows_of,
    small_bag,
)

LENGTHS = [3, 0, 1, 9, 0, 5, 0]


@pytest.mark.quick
def test_the_published_test_vector(device, backend):
    table = TTEmbedding(12, 4, 2, (2, 3, 2), (2, 1, 2), device=device)
    for k, core in enumerate(table.cores):
        core.detach().view(-1).copy_(torch.arange(core.numel()) * (k + 2) % 7 - 3)
    rows = [[-20, 8, -12, 0], [7, -48, -5, 48], [-6, 18, 15, -54], [0, 18, -3, 9]]
    assert table(torch.tensor([0, 3, 7, 11], device=device)).tolist() == rows
    assert table.full_weight()[[0, 3, 7, 11]].tolist() == rows


@pytest.mark.parametrize(
    ("width", "rank", "p_shapes", "q_shapes"),
    [
        (64, 32, (5, 3, 4), (4, 4, 4)),
        (105, (5, 19), (7, 2, 5), (3, 5, 7)),
        (7, 1, (60, 1, 1), (1, 7, 1)),
        (16, 128, (30, 1, 2), (4, 1, 4)),
        (768, 16, (6, 2, 5), None),
        (96, 24, (20, 3), None),
        (36, (3, 20, 6), (3, 2, 2, 5), (2, 3, 2, 3)),
    ],
    ids=["benchmark", "odd", "rank 1", "rank 128", "width 768", "two cores", "four cores"],
)
def test_shapes(device, backend, width, rank, p_shapes, q_shapes):
    bag = TTEmbeddingBag(60, width, rank, p_shapes, q_shapes, device=device)
    assert_matches_oracle(bag, *ragged(60, LENGTHS, device))


# Only max pooling reads the offsets in a kernel of its own.
@pytest.mark.parametrize(
    ("mode", "closing"), [("sum", False), ("mean", True), ("max", False), ("max", True)]
)
def test_modes_with_empty_bags_and_padding(device, backend, mode, closing):
    bag = small_bag(device, mode=mode, padding_idx=-2, include_last_offset=closing)
    ids, offsets = ragged(57, LENGTHS, device, closing=closing)
    ids[[1, 3, 8]] = 55  # Position 3 is a whole bag.
    assert_matches_oracle(bag, ids, offsets)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_two_dimensional_int32_ids(device, backend, mode):
    ids = torch.randint(57, (5, 4), dtype=torch.int32, device=device)
    assert_matches_oracle(small_bag(device, mode=mode), ids)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_hot_groups_span_chunks_and_blocks(device, backend, mode):
    ids, offsets = ragged(57, [150, 2, 148], device)
    ids[20:220] = 33
    assert_matches_oracle(small_bag(device, mode=mode), ids, offsets)


def test_more_groups_and_bags_than_one_block_holds(device, backend):
    bag = TTEmbeddingBag(2400, 16, 8, (2, 600, 2), (2, 2, 4), device=device)
    ids, offsets = ragged(2400, [2, *[0] * 200, 3, 1], device)
    ids[:2] = torch.tensor([2399, 0])
    assert_matches_oracle(bag, ids, offsets)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("shape", [(3, 0), (0, 3), None])
def test_no_ids_at_all(device, backend, mode, shape):
    bag = small_bag(device, mode=mode)
    ids = torch.zeros(shape or 0, dtype=torch.int64, device=device)
    output = bag(ids) if shape else bag(ids, ids.new_zeros(3))
    output.sum().backward()
    assert output.shape == (shape[0] if shape else 3, 16)
    assert not output.any()
    assert not any(core.grad.any() for core in bag.cores)


def test_ids_past_the_closing_offset_are_ignored(device, backend):
    bag = small_bag(device, include_last_offset=True, validate=True)
    ids, offsets = ragged(57, [2, 3], device, closing=True)
    padded = torch.cat([ids, ids.new_tensor([4, -1])])
    assert_close([bag(padded, offsets)], [expected_of(bag, leaves(bag.cores), ids, offsets)])


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_stored_rows_wider_than_a_tile(device, backend, mode):
    bag = TTEmbeddingBag(57, 70, [8], mode=mode, cache_size=2, device=device)
    ids, offsets = ragged(57, [3, 0, 2], device)
    bag(ids, offsets)
    bag.populate_cache()
    weights = torch.randn(5, device=device, requires_grad=True) if mode == "sum" else None
    sources = [*bag.parameters(), *([] if weights is None else [weights])]
    results = []
    for output in (
        bag(ids, offsets, weights),
        F.embedding_bag(ids, bag.full_weight(), offsets, mode=mode, per_sample_weights=weights),
    ):
        results.append([output, *torch.autograd.grad(output.square().sum(), sources)])
    assert_close(*results)


def test_a_maximum_keeps_nan(device, backend):
    bag = small_bag(device, mode="max")
    bag.cores[0].detach()[3] = float("nan")
    output = bag(torch.tensor([[0, 56, 1], [0, 1, 2]], device=device))
    assert output.isnan().sum(1).tolist() == [16, 0]


def test_fixed_weights(device, backend):
    ids, offsets = ragged(57, LENGTHS, device)
    assert_matches_oracle(small_bag(device), ids, offsets, torch.randn(len(ids), device=device))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
def test_gradient_of_weights(device, backend, frozen, dtype, tolerance):
    bag = small_bag(device, padding_idx=7, dtype=dtype).requires_grad_(not frozen)
    ids, offsets = ragged(57, LENGTHS, device)
    ids[4] = 7
    weights = torch.randn(len(ids), device=device, dtype=dtype, requires_grad=True)
    *cores, wide_weights = leaves([*bag.cores, weights])
    bag(ids, offsets, weights).square().sum().backward()
    expected_of(bag, cores, ids, offsets, wide_weights).square().sum().backward()
    assert_close([weights.grad], [wide_weights.grad], tolerance)
    if not frozen:
        assert_close([core.grad for core in bag.cores], [core.grad for core in cores], tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("cores", [3, 4])
def test_half_precision(device, backend, dtype, tolerance, cores):
    bag = TTEmbeddingBag(57, 16, [8] * (cores - 1), device=device, dtype=dtype)
    assert_matches_oracle(bag, *ragged(57, LENGTHS, device), tolerance=tolerance)


@pytest.mark.quick
def test_float64_takes_the_reference_path(device):
    bag = small_bag(device, mode="mean", dtype=torch.float64)
    assert_matches_oracle(bag, *ragged(57, LENGTHS, device), tolerance=1e-13)


def test_autocast_keeps_the_tables_precision_and_takes_half_weights(device, backend):
    ids, offsets = ragged(57, LENGTHS, device)
    weights = torch.randn(len(ids), device=device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_oracle(small_bag(device), ids, offsets, weights)


def test_strided_inputs_cores_and_gradient(device, backend):
    bag = small_bag(device).to(memory_format=torch.channels_last)
    ids, offsets = ragged(57, LENGTHS, device)
    weights = torch.randn(len(ids), device=device)
    batch = [part.repeat_interleave(2)[1::2] for part in (ids, offsets, weights)]
    cores = leaves(bag.cores)
    bag(*batch).sum().backward()
    expected_of(bag, cores, ids, offsets, weights).sum().backward()
    assert not bag.cores[1].is_contiguous()
    assert_close([core.grad for core in bag.cores], [core.grad for core in cores])


@pytest.mark.parametrize("p_shapes", [(2000, 2000, 2000), None])
def test_more_rows_than_32_bits_count(device, backend, p_shapes):
    bag = TTEmbeddingBag(8 * 10**9, 4, 2, p_shapes, device=device)
    ids = torch.tensor([[7_999_999_999, 2**32], [2**31, 2**32 + 1]], device=device)
    assert_matches_oracle(bag, ids)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 2)])
def test_embedding_takes_ids_of_any_shape(device, backend, shape):
    table = TTEmbedding(57, 16, 8, device=device)
    ids = torch.randint(57, shape, device=device)
    assert_close([table(ids)], [rows_of(leaves(table.cores), range(57))[ids.cpu()]])


@pytest.mark.quick
@pytest.mark.parametrize(
    "options", [{"padding_idx": 3}, {"max_norm": 9.0, "norm_type": 1}, {"scale_grad_by_freq": True}]
)
def test_embedding_options_mean_what_they_do_in_torch(device, backend, options):
    table = TTEmbedding(57, 16, 8, device=device, **options)
    ids = torch.tensor([[3, 9, 9], [56, 9, 3], [0, 1, 0]], device=device)
    gradient = torch.randn(3, 3, 16, device=device)
    output = table(ids)
    output.backward(gradient)

    cores = leaves(table.cores)
    rows = rows_of(cores, range(57))
    dense = on_cpu(table.full_weight().detach()).requires_grad_()
    expected = F.embedding(ids.cpu(), dense, **options)
    expected.backward(on_cpu(gradient))
    rows.backward(dense.grad)
    assert_close([output, *(c.grad for c in table.cores)], [expected, *(c.grad for c in cores)])


def test_a_padding_id_may_be_set_later(device):
    table, ids = TTEmbedding(57, 16, 8, device=device), torch.tensor([3, 4], device=device)
    table.padding_idx = 3
    assert table(ids).any(1).tolist() == table.full_weight()[ids].any(1).tolist() == [False, True]


def test_jagged_ids_and_weights(device, backend):
    bag, table = small_bag(device), TTEmbedding(57, 16, 8, device=device)
    ids, offsets = ragged(57, [3, 0, 2], device, closing=True)
    weights = torch.randn(5, device=device)
    jagged = [torch.nested.nested_tensor_from_jagged(part, offsets) for part in (ids, weights)]
    expected = expected_of(bag, leaves(bag.cores), ids, offsets[:-1], weights)
    assert_close([bag(jagged[0], None, jagged[1])], [expected])
    rows = table(jagged[0])
    assert rows.shape == (*jagged[0].shape, 16)
    assert_close([rows.values()], [rows_of(leaves(table.cores), ids.tolist())])
    with pytest.raises(ValueError, match="per_sample_weights is not nested"):
        bag(jagged[0], None, weights)
    with pytest.raises(ValueError, match="no offsets"):
        bag(jagged[0], offsets)


def test_output_may_be_changed_in_place(device, backend):
    bag = small_bag(device)
    bag(*ragged(57, LENGTHS, device)).relu_().sum().backward()
    assert all(core.grad.any() for core in bag.cores)


@pytest.mark.gpu
@pytest.mark.parametrize("hot", [False, True])
def test_the_benchmark_shape_at_a_large_batch(device, hot):
    bag = TTEmbeddingBag(11_000_000, 64, device=device)
    wide = TTEmbeddingBag(11_000_000, 64, device=device, dtype=torch.float64)
    wide.load_state_dict(bag.state_dict())
    ids = torch.randint(1 if hot else 11_000_000, (16384, 20), device=device)
    gradient = torch.rand(16384, 64, device=device)
    results = []
    for table in (bag, wide):
        output = table(ids)
        results.append([output, *torch.autograd.grad(output, list(table.cores), gradient)])
    assert_close(*results)


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_31_elements(device):
    table = TTEmbedding(1000, 768, 16, device=device)
    ids = torch.randint(1000, (2**31 // 768 + 100,), device=device)
    with torch.no_grad():
        assert_close([table(ids)[-200:]], [table.full_weight()[ids[-200:]]])
