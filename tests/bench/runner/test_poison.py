import pytest
import torch

from flatout.bench.runner.poison import _free_sizes, poisoned_memory

pytestmark = pytest.mark.quick

MIB = 1 << 20


@pytest.mark.parametrize("length", [3, 5000, 400_000, 3_000_000])
def test_no_new_tensor_holds_what_was_freed(device, length):
    freed = [torch.ones(length, device=device) for _ in range(12)]
    kept = freed[::3]  # So that the free blocks do not merge into one.
    del freed
    with poisoned_memory(device):
        new = [torch.empty(length, device=device) for _ in range(8)]
    assert all(tensor.isnan().all() for tensor in new)
    assert all((tensor == 1).all() for tensor in kept)


def segment(kind, *free, **fields):
    blocks = [
        {"size": 512, "state": state} for state in ("active_allocated", "active_pending_free")
    ]
    blocks += [{"size": size, "state": "inactive"} for size in free]
    usual = {"device": 1, "stream": 7, "segment_pool_id": (0, 0)}
    return usual | {"segment_type": kind, "blocks": blocks} | fields


def test_requests_take_each_free_block_of_the_stream_from_its_own_pool():
    segments = [
        segment("small", 1024, MIB + 2048),
        segment("large", 3 * MIB, 20 * MIB),
        segment("large", 4 * MIB, device=0),
        segment("large", 5 * MIB, stream=0),
        segment("large", 6 * MIB, segment_pool_id=(0, 1)),
    ]
    assert _free_sizes(segments, card=1, stream=7) == [20 * MIB, 3 * MIB, MIB, 2048, 1024]
