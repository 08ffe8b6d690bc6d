"""Dictionary learning in a real `torchrun` job."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from flatout.sparse_coding import DictionaryLearner, fista, learning
from support.ranks import run_on_ranks
from support.sparse_coding_problems import planted

SETTINGS = {"atoms": 30, "lam": 0.5, "iterations": 5, "revive_after": 10, "positive": True}


def rows():
    torch.manual_seed(0)
    return planted(54)[0].double()


def large(**settings):
    """It keeps no moments."""
    with mock.patch.object(learning, "_MOST_ATOMS_WITH_MOMENTS", 0):
        return DictionaryLearner(**SETTINGS, init=rows()[:30].T, **settings)


def own_rows(x, rank, ranks):
    """Uneven parts, of which the first is empty."""
    return x.tensor_split([0, 11][: ranks - 1])[rank]


def refusal(call):
    with pytest.raises(ValueError, match=r"ranks|x ") as caught:
        call()
    return str(caught.value)


def learn_in_groups(checkpoint):
    """On all three ranks, and on the last two, whose first is not the job's."""
    groups = {3: dist.group.WORLD, 2: dist.new_group([1, 2])}
    if dist.get_rank() == 0:
        del groups[2]
    return {size: learn_on_ranks(group, checkpoint) for size, group in groups.items()}


def learn_on_ranks(group, checkpoint):
    rank, ranks, x = group.rank(), group.size(), rows()

    def learner(**changes):
        return DictionaryLearner(**SETTINGS | changes, process_group=group)

    with mock.patch.object(learning, "fista", side_effect=fista) as encode:
        fitted = learner().fit(x, batch_size=18)
    refusals = {
        "NaN": refusal(lambda: fitted.partial_fit(x * torch.nan if rank == 1 else x)),
        "not empty": refusal(lambda: fitted.partial_fit(x[:0])),
        "width": refusal(lambda: fitted.partial_fit(x[:, rank:])),
        "seed": refusal(lambda: learner(seed=rank).fit(x)),
        "fit needs the same": refusal(lambda: fitted.fit(x[rank::ranks])),
        "batch_size": refusal(lambda: fitted.fit(x, batch_size=9 + rank)),
    }
    resumed = learner()
    resumed.load_state_dict(checkpoint)
    part = own_rows(x, rank, ranks)
    started = learner(init=x[rank : rank + 30].T)
    held, copy = started.dictionary, started.dictionary.clone()
    learners = {
        "fit": fitted,
        "partial_fit": learner().partial_fit(part).partial_fit(part),
        "init": started.fit(x),
        "resumed": resumed.fit(x, batch_size=18),
        "large": large(process_group=group).partial_fit(part).partial_fit(part),
    }
    assert torch.equal(held, copy)
    states = {name: each.state_dict() for name, each in learners.items()}
    return states, [len(call.args[0]) for call in encode.call_args_list], refusals


@pytest.fixture(scope="module")
def alone():
    x = rows()
    learners = {
        "fit": DictionaryLearner(**SETTINGS).fit(x, batch_size=18),
        "partial_fit": DictionaryLearner(**SETTINGS).partial_fit(x).partial_fit(x),
        "init": DictionaryLearner(**SETTINGS, init=x[:30].T).fit(x),
        "resumed": DictionaryLearner(**SETTINGS).fit(x, 2, batch_size=18),
        "large": large().partial_fit(x).partial_fit(x),
    }
    return {name: learner.state_dict() for name, learner in learners.items()}


@pytest.fixture(scope="module")
def groups(alone):
    return run_on_ranks(3, learn_in_groups, alone["fit"])


@pytest.fixture(params=[2, 3])
def job(request, groups):
    """What each rank of the group of this size returned."""
    return [results[request.param] for results in groups[-request.param :]]


@pytest.mark.parametrize("scenario", ["fit", "partial_fit", "init", "resumed", "large"])
def test_the_ranks_stay_identical_and_match_one_process(job, alone, scenario):
    def numbers(state):
        return {name: value for name, value in state.items() if name != "format"}

    first, *others = (numbers(states[scenario]) for states, _, _ in job)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, numbers(alone[scenario]))


def test_each_rank_encodes_only_its_part_of_a_batch(job):
    assert [encoded for _, encoded, _ in job] == [[18 // len(job)] * 3] * len(job)


def test_bad_input_on_one_rank_is_refused_on_all(job):
    for _, _, refusals in job:
        for words, message in refusals.items():
            assert words in message


def test_host_data_goes_to_the_gpu_for_a_group_that_has_only_nccl():
    move, sent = torch.Tensor.to, []

    def pretend_to_move(tensor, *arguments):
        if arguments != (torch.device("cuda"),):
            return move(tensor, *arguments)
        sent.append(tensor.clone())
        return sent[-1]

    def exchange(tensor, group, **options):
        assert tensor is sent.pop()
        assert tensor.is_contiguous()

    group = mock.Mock(dist.ProcessGroup, rank=lambda: 0, size=lambda: 1)
    with (
        mock.patch.object(torch.Tensor, "to", pretend_to_move),
        mock.patch.multiple(dist, all_reduce=exchange, broadcast=exchange),
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
    ):
        shared = DictionaryLearner(**SETTINGS, process_group=group).fit(rows())
    assert torch.equal(shared.dictionary, DictionaryLearner(**SETTINGS).fit(rows()).dictionary)
