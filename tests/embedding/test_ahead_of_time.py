import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from flatout.embedding import EmbeddingBagCollection, EmbeddingBagConfig, TTEmbeddingBag


def train(width, rank, options):
    bag = TTEmbeddingBag(1000, width, rank, **options)
    bag(torch.zeros(64, dtype=torch.int64), torch.arange(4)).sum().backward()


def train_through_the_full_weight():
    bag = TTEmbeddingBag(8, 4, 2, fused_optimizer="sgd")
    bag.full_weight().sum().backward()


def train_on_a_large_batch():
    bag = TTEmbeddingBag(1000, 64, 32)
    bag(torch.zeros(4096, 20, dtype=torch.int64)).sum().backward()


def train_named_tables():
    configs = [EmbeddingBagConfig(100_000, 64, "a", rank=4), EmbeddingBagConfig(9, 64, "b")]
    tables = EmbeddingBagCollection(configs, fused_optimizer="adam")
    tables.stacks[0].passes = 4  # The cache is not due, and could not be filled without a GPU.
    ids = torch.ones(64, dtype=torch.int64)
    tables(ids, ids).values().sum().backward()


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


@pytest.mark.parametrize(
    ("program", "hot"),
    [
        (train_on_a_large_batch, {"tail_forward_kernel", "tail_backward_kernel"}),
        (train_named_tables, {"gather_kernel", "scatter_kernel", "step_rows_kernel"}),
    ],
)
def test_ahead_prefixes_and_dense_rows_load_widely_and_do_not_spill(compile_ahead, program, hot):
    kernels = compile_ahead(program)
    assert hot <= {kernel.name for kernel in kernels if kernel.has_wide_loads}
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
