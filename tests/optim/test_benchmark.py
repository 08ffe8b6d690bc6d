import pytest
import torch

from flatout import bench, optim
from flatout.bench.suites import optimizer as suite
from flatout.bench.suites.optimizer.elementwise import READS_IN_PASSES, STATE_COUNTS, step_case
from flatout.bench.suites.optimizer.workloads import Peers, Scenario, workload_shapes
from flatout.optim.compiler.graph import GRAD


def measure(device, **flags):
    cases = suite.cases(device, small=True, quick=False, shape=["40x33", "64"], **flags)
    return bench.run(cases, device=device, seconds=0, show=False)


def test_every_library_passes_its_check(device):
    results = measure(device, optimizer=["NAdam", "SUDSAdamW", "ADOPT"], dtype=["float32"])
    assert results.ok
    names = [[outcome.name for outcome in case.outcomes] for case in results.cases]
    assert names == [["flatout", "torch", "heavyball eager"], *[["flatout", "heavyball eager"]] * 2]


@pytest.mark.parametrize("name", STATE_COUNTS)
def test_every_rule_passes_its_check_in_bf16(name, device):
    flags = {"optimizer": [name], "library": ["flatout"], "dtype": ["bfloat16"]}
    assert measure(device, **flags).ok


@pytest.mark.parametrize(("fused", "peer"), [(None, "torch fused"), (False, "torch")])
def test_in_fp16_torchs_default_step_is_timed_only_when_asked_for(fused, peer):
    flags = {"library": ["torch"], "dtype": ["float16"], "fused": fused}
    (case,) = suite.cases(torch.device("cpu"), small=True, quick=False, **flags)
    assert list(case.candidates) == [peer]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_average_is_caught(dtype, device, monkeypatch):
    right = optim.AdamW
    assert measure(device, library=["flatout"], dtype=[dtype]).ok
    monkeypatch.setattr(optim, "AdamW", lambda *x, **y: right(*x, **y, betas=(0.5, 0.999)))
    assert not measure(device, library=["flatout"], dtype=[dtype]).ok


@pytest.mark.parametrize(
    "flags",
    [{"optimizer": ["Adamw"]}, {"dtype": ["int8"]}, {"shape": ["3x"]}, {"library": ["jax"]}],
)
def test_bad_flags_are_named(flags):
    with pytest.raises(ValueError, match=next(iter(flags))):
        list(suite.cases(torch.device("cpu"), small=True, quick=False, **flags))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", sorted(READS_IN_PASSES.keys() - {"Adafactor"}))
def test_rules_in_passes_read_no_more_than_they_must(name, dtype):
    optimizer = getattr(optim, name)([torch.zeros(4, 4, dtype=dtype)])
    (program,) = optimizer._programs(optimizer.param_groups[0])
    passes = [each for each in program.rounds if each.condition is None]
    slots = [slot.name for each in passes for slot in each.loads.values()]
    weights = slots.count("param")
    reads = (sum(GRAD in each.nodes for each in passes), weights, len(slots) - weights)
    assert reads == READS_IN_PASSES[name][dtype is torch.bfloat16]


@pytest.mark.parametrize(
    ("options", "peers"),
    [
        ({}, ["optimi"]),
        ({"state_dtype": torch.int8}, ["torchao", "bitsandbytes", "flashoptim"]),
        ({"state_dtype": torch.int4}, ["torchao"]),
        ({"max_grad_norm": 1.0}, []),
        ({"offload_state": True}, ["copies alone"]),
    ],
)
def test_other_libraries_join_the_cases_whose_state_they_have(options, peers):
    libraries = ("flatout", "optimi", "torchao", "bitsandbytes", "flashoptim")
    scenario = Scenario("AdamW", [(64, 64)], torch.bfloat16, options)
    case = step_case("any", scenario, Peers(libraries), torch.device("cuda"))
    assert list(case.candidates) == ["flatout", *peers]


@pytest.mark.parametrize(
    "options",
    [{"state_dtype": torch.int4}, pytest.param({"offload_state": True}, marks=pytest.mark.gpu)],
)
def test_the_smallest_states_pass_their_check(options, device):
    scenario = Scenario("AdamW", [(64, 64)], torch.bfloat16, options)
    case = step_case("any", scenario, Peers(("flatout",)), device)
    assert bench.run([case], device=device, seconds=0, show=False).ok


def test_gpt2_is_gpt2():
    shapes = workload_shapes("gpt2", small=False)
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (148, 124_439_808)
