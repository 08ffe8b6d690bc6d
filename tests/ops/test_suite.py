import functools
from collections import Counter
from dataclasses import replace

import pytest
import torch

from flatout import bench
from flatout.bench.machine import Monitor
from flatout.bench.runner.measuring import Runner
from flatout.bench.runner.trial import Sampling
from flatout.bench.suites import ops as suite
from flatout.bench.suites.layers import GROUPS

CPU = torch.device("cpu")


def group_of(case):
    return case.name.partition("/")[0]


@pytest.mark.quick
def test_the_groups_hold_the_197_cases_and_the_large_ones():
    cases = list(suite.cases(torch.device("cuda"), small=False, quick=False))
    assert len({case.name for case in cases}) == len(cases)
    assert Counter(map(group_of, cases)) == {
        "index": 15,
        "unary": 24,
        "binary": 48,
        "reduction": 8,
        "scan": 33,
        "scan_with_indices": 33,
        "grid_sampler_2d": 36,
        "large": 50,
        "grid_large": 8,
        "softmax": 12,
        "normalization": 19,
        "copies": 6,
        "interpolate": 7,
        "selection": 6,
        "scatter": 6,
    }
    assert list(cases[0].candidates) == ["flatout", "eager", "compiled", "FlagGems"]


def test_the_headline_is_a_scan_down_columns():
    (case,) = suite.headline(CPU, small=False, quick=False)
    assert case.name == "scan/cumsum 8192x8192 dim 0 fp32"


@pytest.mark.parametrize("kind", ["cpu", "mps"])
def test_off_cuda_eager_runs_against_compiled(kind):
    cases = suite.cases(torch.device(kind), small=True, quick=False, groups=["scan"])
    assert {tuple(case.candidates) for case in cases} == {("eager", "compiled")}


def test_an_unknown_group_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'scans'.*'index', 'unary'.*'scan_with_indices'"):
        list(suite.cases(CPU, small=True, quick=False, groups=["scans"]))


def test_large_cases_declare_the_bytes_that_they_read_and_write():
    for case in suite.cases(CPU, small=True, quick=False, groups=["large", "grid_large"]):
        inputs = case.inputs()
        results = case.reference(*inputs)
        results = [results] if isinstance(results, torch.Tensor) else results
        written = sum(result.nbytes for result in results)
        read = sum(each.untyped_storage().nbytes() for each in inputs if torch.is_tensor(each))
        assert case.bytes == (2 * written if "/index" in case.name else read + written), case.name


def test_the_peers_sample_in_fp32_only_where_bf16_cannot_number_the_pixels():
    cases = suite.cases(torch.device("cuda"), small=False, quick=False)
    sampling = [case for case in cases if "/grid_sample " in case.name]
    assert [
        case.name for case in sampling if case.reference is not torch.nn.functional.grid_sample
    ] == ["grid_sampler_2d/grid_sample bicubic 4x16x512x512 random bf16"]
    assert {each.tolerance for case in sampling for each in case.candidates.values()} == {None}


def test_the_kernels_are_right_in_every_case_of_a_layer(device, kernels):
    runner = Runner(device, 0, Sampling(calls=1, warmup=0, rounds=1), Monitor())
    for case in suite.cases(device, small=True, quick=False, groups=GROUPS, compiled=False):
        ours = replace(case, candidates={"flatout": case.candidates["flatout"]}, stateful=True)
        (outcome,) = runner.measure(ours, {}).outcomes
        assert outcome.status == "ok", (case.name, outcome.reason)


@pytest.mark.parametrize("group", GROUPS)
def test_a_layers_compiled_peer_traces(monkeypatch, group):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    case = next(suite.cases(CPU, small=True, quick=False, groups=[group]))
    inputs = case.inputs()
    compiled, eager = (case.candidates[name].function(*inputs) for name in ("compiled", "eager"))
    torch.testing.assert_close(compiled(), eager())


def test_a_quick_run_finds_every_candidate_right():
    results = bench.run(
        suite.cases(CPU, small=True, quick=True), device=CPU, seconds=0.01, show=False
    )
    assert results.ok
