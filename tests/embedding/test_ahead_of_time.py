import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from flatout.embedding import TTEmbeddingBag


def train(width, rank, options):
    bag = TTEmbeddingBag(1000, width, rank, **options)
    bag(torch.zeros(64, dtype=torch.int64), torch.arange(4)).sum().backward()


def train_through_the_full_weight():
    bag = TTEmbeddingBag(8, 4, 2, fused_optimizer="sgd")
    bag.full_weight().sum().backward()


def train_a_replica():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    train(64, 32, {"fused_optimizer": "adagrad", "process_group": dist.group.WORLD})
    dist.destroy_process_group()


def test_ahead_the_usual_shape_uses_tensor_cores_and_does_not_spill(compile_ahead):
    kernels = compile_ahead(
        train, 64, 32, {"fused_optimizer": "adagrad", "cache_size": 4, "mode": "max"}
    )
    products = [kernel for kernel in kernels if kernel.uses_tensor_cores]
    assert len(products) == 2
    assert all(kernel.has_wide_loads for kernel in products)
    assert [kernel for kernel in kernels if kernel.spilled_bytes] == []


def test_ahead_a_replica_writes_its_gradients_and_then_steps(compile_ahead):
    assert [kernel.name for kernel in compile_ahead(train_a_replica)].count("update_kernel") == 2


def test_ahead_a_step_without_look_ups_reads_the_fault_log(compile_ahead):
    kernels = compile_ahead(train_through_the_full_weight)
    assert [kernel.name for kernel in kernels] == ["pending_fault_kernel", "update_kernel"]


@pytest.mark.parametrize(
    ("width", "rank", "options"),
    [
        (768, 128, {"fused_optimizer": "sgd", "dtype": torch.bfloat16}),
        (3, [3, 2, 6], {"mode": "mean", "fused_optimizer": "sgd", "dtype": torch.float16}),
    ],
    ids=["largest", "four small cores"],
)
def test_ahead_other_shapes_fit_every_card(compile_ahead, width, rank, options):
    assert compile_ahead(train, width, rank, options)
