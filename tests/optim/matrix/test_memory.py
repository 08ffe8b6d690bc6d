import gc

import pytest
import torch

from flatout import optim
from flatout.bench.suites.optimizer.workloads import workload_shapes
from flatout.compat import heavyball

OPTIMIZERS = {
    "Muon": optim.Muon,
    "SOAP": lambda params: heavyball.SOAP(params, consume_grad=False),
    "PSGDKron": lambda params: heavyball.PSGDKron(
        params, consume_grad=False, preconditioner_update_probability=1.0
    ),
}


def graph_scratch():
    """The allocator counts as free what a graph keeps for its replays."""
    segments = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
    return sum(each["total_size"] - each["allocated_size"] for each in segments)


def state_size(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    storages = [value.untyped_storage() for value in values if torch.is_tensor(value)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.gpu
@pytest.mark.parametrize("workload", ["square", "gpt2-matrices"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_needs_at_most_a_gibibyte_above_the_state(device, name, workload):
    shapes = workload_shapes(workload, small=False)
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated() + graph_scratch()

    optimizer = OPTIMIZERS[name](params)
    for _ in range(6):  # Every kind of step is then replayed from a graph.
        optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        optimizer.step()
    peak = torch.cuda.max_memory_allocated() + graph_scratch() - before
    above_state = peak - state_size(optimizer)
    print(f"{name} on {workload}: {above_state >> 20} MiB above the state")
    assert 0 < above_state <= 2**30
