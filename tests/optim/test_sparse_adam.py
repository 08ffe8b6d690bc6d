import pytest
import torch

from flatout import optim
from support.accuracy import relative_error
from support.optim_contract import assert_identical, joined, make_params, state_of, through_a_file

IDS = ([1, 1, 7], [7, 2], [], [0, 1], [2])


def look_up(table, ids):
    table.grad = None
    ids = torch.tensor(ids, device=table.device).long()
    torch.nn.functional.embedding(ids, table, sparse=True).square().sum().backward()


@pytest.mark.quick
def test_follows_torch_and_leaves_other_rows_alone(device, backend):
    results = []
    for library in (optim, torch.optim):
        (table,) = make_params([(10, 4)], device)
        start, optimizer = table.detach().clone(), library.SparseAdam([table], 0.1, (0.8, 0.9), 0.3)
        for ids in IDS:
            look_up(table, ids)
            optimizer.step()
        assert optimizer.state[table]["step"] == len(IDS)
        assert torch.equal(table[3:7], start[3:7])
        results.append(table - start)
    assert relative_error(*results) < 1e-5


def test_a_checkpoint_resumes_bit_for_bit_with_corrections(device):
    results = []
    for resumes in (False, True):
        (table,) = make_params([(10, 4)], device)
        optimizer = optim.SparseAdam([table], lr=0.1, ecc="bf16+8", max_grad_norm=1.0)
        for ids in IDS:
            look_up(table, ids)
            optimizer.step()
            if resumes:
                saved, optimizer = through_a_file(optimizer.state_dict()), optim.SparseAdam([table])
                optimizer.load_state_dict(saved)
        results.append(table.detach())
    assert_identical(*results)


def test_what_would_reach_every_row_is_refused_before_any_write(device):
    params = make_params([(10, 4), (3,)], device)
    refused = [("caution", True), ("ema_decay", 0.9), ("offload_state", True)]
    for name, value in (*refused, ("state_dtype", torch.int8), ("state_dtype", torch.int4)):
        with pytest.raises(ValueError, match=name):
            optim.SparseAdam(params, **{name: value})
    optimizer = optim.SparseAdam(params)
    with pytest.raises(RuntimeError, match="step_in_backward"):
        optimizer.step_in_backward()
    look_up(params[0], [1])
    optimizer.step()
    before = joined(params), state_of(optimizer)

    params[1].grad = torch.ones_like(params[1])
    with pytest.raises(TypeError, match="sparse_coo"):
        optimizer.step()
    params[1].grad = None
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="weight_decay"):
        optimizer.step()
    assert_identical((joined(params), state_of(optimizer)), before)
