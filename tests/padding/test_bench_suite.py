import torch

from flatout import bench
from flatout.bench.suites import padding as suite
from flatout.cli.suites.padding import flags
from support.padding_fixtures import without_cpu_vectors

CPU = torch.device("cpu")


def test_the_default_cases():
    groups = [
        case.name.split("/")[0] for case in suite.cases(CPU, small=False, quick=False, **flags())
    ]
    assert (groups.count("held-out generator"), groups.count("held-out models")) == (24, 24)
    assert {"padding decision", "padded GPT-2", "compiled padding"} <= set(groups)


def test_every_candidate_is_right_at_a_small_size():
    cases = suite.cases(CPU, small=True, quick=False, samples=1)
    with without_cpu_vectors():
        results = bench.run(list(cases), device=CPU, seconds=0, show=False)
    assert {outcome.status for case in results.cases for outcome in case.outcomes} == {"ok"}


def test_a_shape_list_replaces_the_cases(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("m;k;n;compiled\n70;9;259;0\n70;9;259;1\n")
    (case,) = suite.cases(CPU, small=True, quick=False, **flags(shapes=path))
    assert case.name == "listed shapes/70x9x259 bfloat16 NN"
    assert {"flatout", "torch", "pad all", "pad layout", "pad staggered"} == set(case.candidates)
