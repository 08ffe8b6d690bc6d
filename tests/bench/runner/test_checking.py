"""Honest candidates pass, and each way of being wrong or of cheating is caught."""

import threading

import pytest
import torch

from flatout import bench
from flatout.bench import Candidate, Case
from flatout.bench.figures import all_rows
from flatout.bench.runner.checking import snapshot
from flatout.runtime.graphs import Replay


def double(x):
    return x * 2


def outcomes_of(device, candidates, **fields):
    fields = {
        "inputs": lambda: (torch.randn(256, 256, device=device),),
        "reference": double,
    } | fields
    case = Case(name="case", candidates=candidates, **fields)
    results = bench.run([case], device=device, seconds=0, show=False)
    return {row.outcome.name: row for row in all_rows(results)}


def caching():
    cache = {}
    return lambda x: cache.setdefault((x.data_ptr(), x._version), x * 2).clone()


def half_written(x):
    result = torch.empty_like(x)
    torch.mul(x[:128], 2, out=result[:128])
    return result


def zeroing_its_input(x):
    result = x * 2
    x.zero_()
    return result


def one_element_off(x):
    result = x * 2
    result[7, 7] += 1e-3
    return result


class Deferred(torch.Tensor):
    pass


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cheat", "reason"),
    [
        (torch.zeros_like, "returns zeros"),
        (caching(), "returns a cached result"),
        (torch.empty_like, "never written"),
        (half_written, "never written"),
        (zeroing_its_input, "changes its input"),
        (one_element_off, "one element is off"),
        (lambda x: (x * 2).half(), "is above"),
        (lambda x: (x * 2).half().float(), "is above"),
        (lambda x: (x * 2).flatten(), "has shape (65536,)"),
        (lambda x: (x * 2).long(), "has dtype torch.int64"),
        (lambda x: (x * 2, x), "returns 2 tensors"),
        (lambda x: None, "returns 0 tensors"),
        (lambda x: (x * 2).as_subclass(Deferred), "not a plain tensor"),
        (lambda x: (x * 2).where(x < 3, torch.nan), "NaN"),
    ],
)
def test_a_wrong_candidate_gets_no_time_and_no_speedup(device, cheat, reason):
    rows = outcomes_of(
        device, {"before": double, "cheat": Candidate(cheat, ours=True), "after": double}
    )
    assert [row.outcome.status for row in rows.values()] == ["ok", "wrong", "ok"]
    assert reason in rows["cheat"].outcome.reason
    assert not rows["cheat"].times
    assert not rows["cheat"].speedups


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("earlier_tensors", [0, 3, 8])
def test_a_right_answer_in_freed_memory_is_not_inherited(device, stateful, earlier_tensors):
    def littering(x):
        return torch.stack([x * 2 for _ in range(24)]).amax(0)

    def inheriting(x):
        results = [half_written(x) for _ in range(earlier_tensors + 1)]
        return results.pop()

    rows = outcomes_of(device, {"litter": littering, "heir": inheriting}, stateful=stateful)
    assert [row.outcome.status for row in rows.values()] == ["ok", "wrong"]
    assert "never written" in rows["heir"].outcome.reason


def test_a_cache_is_caught_on_fixed_inputs_too_and_the_inputs_survive(device):
    x = torch.randn(64, device=device)
    original = x.clone()
    candidates = {"cache": caching(), "zeroing": zeroing_its_input, "honest": double}
    results = bench.compare(candidates, (x,), reference=double, seconds=0, show=False)
    assert [outcome.status for outcome in results.cases[0].outcomes] == ["wrong", "wrong", "ok"]
    assert not results.ok
    assert torch.equal(x, original)


def test_work_left_to_a_thread_is_caught():
    def lazy(x):
        result = torch.zeros_like(x)
        timers.append(threading.Timer(0.5, result.copy_, [x * 2]))
        timers[-1].start()
        return result

    timers = []
    assert outcomes_of("cpu", {"lazy": lazy})["lazy"].outcome.status == "wrong"
    for timer in timers:
        timer.cancel()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forks", "joins", "status"),
    [(False, False, "wrong"), (True, False, "wrong"), (False, True, "wrong"), (True, True, "ok")],
)
def test_work_on_another_stream_must_be_ordered_with_the_current_one(device, forks, joins, status):
    side = torch.cuda.Stream()

    def elsewhere(x):
        result, current = torch.empty_like(x), torch.cuda.current_stream()
        if forks:
            side.wait_stream(current)
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000)
            torch.mul(x, 2, out=result)
        if joins:
            current.wait_stream(side)
        return result

    rows = outcomes_of(device, {"elsewhere": elsewhere, "plain": double})
    assert [row.outcome.status for row in rows.values()] == [status, "ok"]


@pytest.mark.gpu
def test_clocks_and_memory_on_a_gpu(device):
    def syncing(x):
        x.sum().item()
        return x * 2

    def wasteful(x):
        return x.repeat(16, 1).mul_(2)[:256].clone()

    candidates = {"plain": double, "syncing": syncing, "wasteful": wasteful}
    rows = outcomes_of(device, candidates | {"queued": Candidate(double, capturable=False)})
    assert rows["plain"].times.keys() == {"call", "device", "cold"}
    assert rows["queued"].outcome.status == "ok"
    assert rows["syncing"].times.keys() == {"call"}
    size = 256 * 256 * 4
    assert (rows["plain"].outcome.held_memory, rows["plain"].outcome.peak_memory) == (0, size)
    assert rows["wasteful"].outcome.peak_memory == 17 * size


@pytest.mark.gpu
def test_scratch_that_a_graph_holds_counts_as_memory(device):
    def replayed(x):
        result = torch.empty_like(x)
        replay = Replay(lambda: result.copy_(x.repeat(128, 1).mul_(2)[:256]), device)
        return lambda: replay() or result

    rows = outcomes_of(device, {"replayed": Candidate(replayed, setup=True), "plain": double})
    size = 256 * 256 * 4
    assert 129 * size <= rows["replayed"].outcome.held_memory < 140 * size
    assert rows["replayed"].outcome.peak_memory == rows["replayed"].outcome.held_memory
    assert rows["plain"].outcome.peak_memory == size


def test_a_candidate_that_raises_or_is_missing_leaves_the_others_alone(device):
    def too_greedy(x):
        raise torch.OutOfMemoryError("out of memory\nand a long explanation")

    missing = Candidate(double, requires="not_installed.part")
    rows = outcomes_of(device, {"mine": double, "greedy": too_greedy, "missing": missing})
    assert [(row.outcome.status, row.outcome.reason) for row in rows.values()] == [
        ("ok", ""),
        ("failed", "OutOfMemoryError: out of memory"),
        ("skipped", "not_installed.part is not installed"),
    ]


def test_a_broken_reference_is_blamed(device):
    row = outcomes_of(device, {"mine": double}, reference=lambda x: 1 / 0)["mine"]
    assert row.outcome.status == "failed"
    assert "the reference raised ZeroDivisionError" in row.outcome.reason


def test_indices_nans_overflow_and_strides_are_compared(device):
    def peaks(x):
        return x.max(0), x.sqrt(), (x * 1e5).exp()

    def wrong_index(x):
        (values, indices), *rest = peaks(x)
        return (values, indices.flip(0)), *rest

    def column_major(x):
        top, root, large = peaks(x)
        return top, root.T.contiguous().T, large

    candidates = {"right": peaks, "index": wrong_index, "strides": column_major}
    rows = outcomes_of(device, candidates, reference=peaks, same_strides=True, tolerance=1e-3)
    assert rows["right"].outcome.status == "ok"
    assert "integers differ" in rows["index"].outcome.reason
    assert "has strides (1, 256)" in rows["strides"].outcome.reason


def test_a_stateful_case_is_judged_by_what_is_observed(device):
    def stepper(rate):
        return Candidate(lambda x: lambda: x.add_(rate), setup=True)

    rows = outcomes_of(
        device,
        {"right": stepper(1e-2), "nearly": stepper(1.1e-2)},
        reference=lambda x: x + 3e-2,
        stateful=True,
        checked_calls=3,
        observe=lambda result, inputs: result - inputs[0],
        tolerance=1e-2,
    )
    assert [row.outcome.status for row in rows.values()] == ["ok", "wrong"]


def test_an_answer_of_zeros_is_flagged(device):
    row = outcomes_of(device, {"mine": torch.zeros_like}, reference=torch.zeros_like)["mine"]
    assert "all zeros" in row.case.warnings[0]


def test_a_compiled_peer_must_really_compile(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    row = outcomes_of(device, {"peer": Candidate(double, compiled=True)})["peer"]
    assert "compiled nothing" in row.outcome.reason


def test_a_snapshot_of_a_view_leaves_the_rest_of_its_storage():
    view = torch.arange(1000.0).view(10, 100)[3:5, 7:10].T
    copy = snapshot(view)
    assert torch.equal(copy, view)
    assert (copy.stride(), copy.untyped_storage().nbytes()) == (view.stride(), 4 * 103)
