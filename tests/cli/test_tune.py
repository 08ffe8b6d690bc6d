import pytest
import torch

import flatout
from flatout.bench import tuning as tuner
from flatout.bench.doctor import KERNEL_CHECKS
from flatout.bench.results import CaseResult, Outcome, Results
from flatout.bench.runner.supervisor import Worker
from flatout.bench.suites.tuning import case_name
from flatout.ops.indexing.plan import TILE_BYTES
from flatout.ops.sampling.plan import POINTS
from flatout.padding import decide
from flatout.padding.model import Model
from flatout.runtime import tuning
from flatout.runtime.device import device_facts
from flatout.runtime.tuning import Table
from support.command import run_flatout
from support.launches import pin_choice


@pytest.fixture
def table_path(monkeypatch, tmp_path, device, kernels):
    monkeypatch.setenv("FLATOUT_TUNING", str(tmp_path))
    monkeypatch.setenv("FLATOUT_BACKEND", "triton")
    yield tuning.users_path(device_facts(device))
    tuning.pin(None)


def test_an_interrupted_run_resumes_and_its_table_is_used(table_path, capfd, monkeypatch, device):
    measured, measure = [], Worker.measure

    def interrupt_the_second(worker, name):
        measured.append(name)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return measure(worker, name)

    monkeypatch.setattr(Worker, "measure", interrupt_the_second)
    assert run_flatout(capfd, "tune", "index").status == 130
    assert not table_path.exists()
    done = run_flatout(capfd, "tune", "index")
    assert done.status == 0, done
    first, second, third = (case_name(TILE_BYTES, choice) for choice in TILE_BYTES.choices)
    assert measured == [first, second, second, third]
    assert Table.load(table_path).settings == {TILE_BYTES.name: TILE_BYTES.on(device)}
    assert TILE_BYTES.name in done.out
    assert list(table_path.parent.iterdir()) == [table_path]


@pytest.fixture
def with_trials(table_path, monkeypatch, capsys):
    """Tunes `grid_sample`, given a time or a status for each choice and then for the reference."""

    def tune(*trials):
        cases = []
        for choice, trial in zip([*POINTS.choices, None], trials, strict=True):
            outcome = Outcome.blank("flatout", ours=True)
            if isinstance(trial, str):
                outcome.status = trial
            else:
                outcome.samples = {"call": [trial], "device": [trial]}
            blank = {"flops": None, "parameters": {}, "unit": None, "units": None, "warnings": []}
            name = case_name(POINTS, choice)
            cases.append(CaseResult(name=name, fingerprint="", outcomes=[outcome], **blank))

        def supervise(job, path, **_):
            path.touch()
            return Results(source="", seed=0, environment=None, ceilings=None, cases=cases)

        monkeypatch.setattr(tuner, "supervise", supervise)
        status = run_flatout(capsys, "tune", "grid_sample").status
        table = Table.load(table_path)
        return status, table.settings.get(POINTS.name), table.reference

    return tune


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ((1.0, 0.9, 0.8, 5.0), (0, 128, ())),
        ((1.0, 0.995, 1.1, 5.0), (0, 64, ())),  # Noise does not displace the safe choice.
        (("failed", 2.0, "failed", "failed"), (0, 32, ())),
        ((1.0, "wrong", 1.2, 5.0), (1, 64, ())),
        ((1.0, 0.9, 0.8, 0.5), (0, 128, ("grid_sample",))),
        ((1.0, 0.9, 0.8, 0.79), (0, 128, ())),
        (("wrong", "wrong", "failed", 5.0), (1, None, ("grid_sample",))),
        (("failed", "failed", "failed", 5.0), (1, None, ())),  # As when the card was full.
    ],
)
def test_the_fastest_right_choice_is_kept(with_trials, trials, expected):
    assert with_trials(*trials) == expected


def test_another_run_replaces_only_its_own_families(with_trials, table_path, device):
    card = device_facts(device)
    settings = {TILE_BYTES.name: 4096, POINTS.name: 32}
    facts = (card.name, card.capability, card.multiprocessors, "")
    Table(*facts, settings, ("grid_sample", "scan")).save(table_path)
    assert with_trials(1.0, 2.0, 2.0, 5.0) == (0, 64, ("scan",))
    assert TILE_BYTES.on(device) == 4096


def test_the_padding_model_is_trained_and_then_used(table_path, device, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(Model, "covers", lambda *_: False)
    monkeypatch.setattr(decide, "_model_for", decide._model_for.__wrapped__)
    with flatout.backend("auto"):
        tuner._train_padding(device, 24)
    trained = Model.load(tuning.users_path(device_facts(device), decide.TUNED_MODEL))
    assert decide.current_model(device) == trained != Model.load(decide.SHIPPED_MODEL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["scans"], "family is 'scans'"), (["--device", "cpu"], "nothing to tune")],
)
def test_bad_usage_is_refused(table_path, capsys, arguments, message):
    with flatout.backend("auto"):
        done = run_flatout(capsys, "tune", *arguments)
    assert (done.status, message in done.err) == (2, True)
    assert not list(table_path.parent.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(5))
def test_every_choice_is_right_on_awkward_shapes(table_path, number, device):
    pin_choice(number, device)
    for check in KERNEL_CHECKS:
        assert check.error(device) <= check.tolerance, check.name
    torch.cuda.synchronize()
