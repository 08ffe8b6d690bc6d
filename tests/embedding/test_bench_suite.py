import pytest
import torch

from flatout import bench
from flatout.bench.suites import embedding
from flatout.bench.suites.embedding.workload import Workload
from flatout.cli.suites.embedding import flags

CPU = torch.device("cpu")
TINY = {"p_shapes": "5,6,7", "q_shapes": "2,2,4", "ranks": "8,8", "batch_size": 4}


def test_flops_are_those_of_one_step():
    assert Workload().flops == 3 * 2 * 10240 * (4 * 32 * 4 * 32 + 4 * 4 * 32 * 4)


def test_ids_follow_the_flags():
    def ids(**changes):
        torch.manual_seed(0)
        return Workload(ranks=(1, 1), batches=2, **changes).inputs(CPU).ids.flatten(1)

    shuffled, crowded = ids(alpha=1.2), ids(alpha=1.2, distribution="unshuffled")
    assert (crowded == 1).float().mean().item() == pytest.approx(0.179, abs=0.01)
    assert torch.equal(*(x.unique(return_counts=True)[1].sort()[0] for x in (shuffled, crowded)))
    assert (shuffled < 55_000).float().mean() < 0.05 < 0.8 < (crowded < 55_000).float().mean()
    assert torch.eq(*ids(reuse=0.25)).sum() == 2560
    assert len(ids(distribution="equal").unique()) == 1


@pytest.mark.parametrize(
    "given",
    [
        {"tables": 3, "weighted": True, "alpha": 1.2, "reuse": 0.5},
        {"optimizer": "adagrad", "long_index": False},
        {"sparse": False, "p_shapes": "9,8", "q_shapes": "4,4", "ranks": "8"},
    ],
)
def test_every_candidate_is_right(given):
    cases = list(embedding.cases(CPU, small=True, quick=False, **flags(**TINY | given)))
    (case,) = bench.run(cases, device="cpu", seconds=0.01, show=False).cases
    assert len(case.outcomes) == 3 + ("tables" in given)
    assert all(outcome.error is not None and outcome.error < 1e-5 for outcome in case.outcomes)


def test_click_tables_and_their_dense_twin_are_right():
    cases = [c for c in embedding.cases(CPU, small=True, quick=False) if "click" in c.name]
    for case in bench.run(cases[:2], device="cpu", seconds=0.01, show=False).cases:
        assert len(case.outcomes) == 2
        assert all(outcome.error is not None and outcome.error < 1e-5 for outcome in case.outcomes)


def test_bad_flags_are_refused():
    with pytest.raises(ValueError, match="must agree"):
        list(embedding.cases(CPU, small=True, quick=False, **flags(ranks="8")))


@pytest.mark.parametrize("ids", [{}, {"alpha": 1.2}, {"distribution": "equal"}])
def test_the_uncompressed_table_is_credited_with_the_rows_that_it_moves(ids):
    (case,) = embedding.cases(CPU, small=False, quick=True, **ids)
    workload = Workload(**ids)
    rows = len(workload.inputs(CPU).ids[0].unique())
    moved = 8 * workload.lookups + 2 * 4 * workload.width * (workload.bags + rows)
    assert case.candidates["uncompressed"].bytes == pytest.approx(moved, rel=0.05)
    assert case.candidates["uncompressed"].flops == 0
