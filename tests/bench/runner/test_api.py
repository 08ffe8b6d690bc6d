import itertools
from unittest import mock

import pytest
import torch

from flatout import bench
from flatout.bench import Case, Results
from flatout.bench.figures import all_rows
from flatout.bench.machine import Monitor

pytestmark = pytest.mark.quick


def test_a_sweep_makes_a_case_of_every_combination(device, tmp_path, capsys):
    results = bench.compare(
        {"[red]mine": lambda x: x + x, "torch": lambda x: x * 2},
        lambda length, dtype: torch.randn(length, dtype=dtype, device=device),
        reference=lambda x: x * 2,
        name="double",
        sweep={"length": [8, 64], "dtype": [torch.bfloat16]},
        bytes=lambda length, dtype: 2 * length * dtype.itemsize,
        seconds=0,
    )
    assert results.ok
    assert [(case.name, case.outcomes[0].bytes) for case in results.cases] == [
        ("double/length=8 dtype=torch.bfloat16", 32),
        ("double/length=64 dtype=torch.bfloat16", 256),
    ]
    assert results.cases[0].fingerprint != results.cases[1].fingerprint
    assert results.environment.device == device.type
    printed = capsys.readouterr().out
    assert "[red]mine" in printed
    assert ("CPU path" in printed) == (device.type == "cpu")
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results


def test_a_candidate_is_credited_only_with_its_own_work():
    candidates = {"mine": abs, "idle": bench.Candidate(abs, flops=0)}
    case = Case(
        name="a", inputs=lambda: (torch.randn(8),), candidates=candidates, reference=abs, flops=100
    )
    mine, idle = all_rows(bench.run([case], device="cpu", seconds=0, show=False))
    assert (mine.outcome.flops, mine.bound) == (100, "matmul")
    assert (idle.outcome.flops, idle.share) == (0, None)


def test_candidates_are_interleaved_on_inputs_with_the_users_layout():
    calls, layouts = [], set()

    def candidate(name):
        def call(x):
            calls.append(name)
            layouts.add((x.stride(), x.storage_offset()))
            return x + 1

        return call

    state = torch.get_rng_state()
    bench.compare(
        {name: candidate(name) for name in "ab"},
        lambda: torch.randn(8, 8)[1:, ::2].T,
        reference=lambda x: x + 1,
        seconds=0,
        show=False,
    )
    assert len(list(itertools.groupby(calls))) >= 11
    assert layouts == {((2, 8), 8)}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"candidates": {}}, ValueError, "needs at least one"),
        ({"candidates": {"a": 3}}, TypeError, "must be callable"),
        ({"tolerance": 1}, ValueError, "below 1"),
        ({"seconds": -1}, ValueError, "seconds is -1"),
        ({"sweep": {"n": [1]}}, TypeError, "inputs is not a function"),
        ({"inputs": "text"}, TypeError, "tuple of arguments"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, message):
    good = {"candidates": {"a": abs}, "inputs": (torch.ones(2),), "reference": abs}
    with pytest.raises(kind, match=message):
        bench.compare(**good | arguments)


def test_cases_need_their_own_names_and_a_device_that_exists():
    case = Case(name="a", inputs=lambda: (torch.ones(2),), candidates={"a": abs}, reference=abs)
    with pytest.raises(ValueError, match="2 cases are called 'a'"):
        bench.run([case, case])
    with pytest.raises(ValueError, match="device is 'cuda:99'; this machine has cpu"):
        bench.run([case], device="cuda:99")


def test_throttling_and_other_users_are_flagged():
    queries = ["nvmlDeviceGetCurrentClocksThrottleReasons", "nvmlDeviceGetComputeRunningProcesses"]
    nvml = mock.Mock(spec=queries)
    nvml.nvmlDeviceGetCurrentClocksThrottleReasons.side_effect = [0x1, 0x4, 0x24]
    nvml.nvmlDeviceGetComputeRunningProcesses.return_value = ["ours", "theirs"]
    warnings = []
    with Monitor(nvml).watching(warnings) as read_card:
        for _ in range(3):
            read_card()
    assert warnings == [
        "the card was slowed by heat and its power cap in 2 of 3 rounds",
        "other processes were using the card: 1",
    ]
