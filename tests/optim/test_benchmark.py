import pytest
import torch

from flatout import bench, optim
from flatout.bench.suites import optimizer as suite
from flatout.bench.suites.optimizer.elementwise import STATE_COUNTS
from flatout.bench.suites.optimizer.workloads import workload_shapes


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


def test_gpt2_is_gpt2():
    shapes = workload_shapes("gpt2", small=False)
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (148, 124_439_808)
