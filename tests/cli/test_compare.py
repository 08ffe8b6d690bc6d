import json

import pytest

from support.command import run_flatout
from support.sample_results import case, results, untimed

pytestmark = pytest.mark.quick


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *flags):
        old.save(tmp_path / "old.json")
        new.save(tmp_path / "new.json")
        return run_flatout(capsys, "compare", tmp_path / "old.json", tmp_path / "new.json", *flags)

    return run


def line_of(output, name):
    return next(line for line in output.splitlines() if name in line).split()


@pytest.mark.parametrize(
    ("new", "verdict", "status"),
    [
        (case("kernel", 0.9e-4), "faster", 0),
        (case("kernel", 1.05e-4), "slower", 1),
        (case("kernel", 1.005e-4), "same", 0),
        (case("kernel", 1.05e-4, jitter=0.1), "inconclusive", 0),
        (case("kernel", 1e-4, peer=1.0), "same", 0),
        (case("kernel", 9e-4, fingerprint="other shapes"), "inconclusive", 2),
        (
            case("kernel", 1, outcomes=[untimed("mine", "wrong")]),
            "slower",
            1,
        ),
    ],
)
def test_verdicts_and_exit_status(compare, new, verdict, status):
    done = compare(results(case("kernel", 1e-4)), results(new))
    assert (line_of(done.out, "kernel")[1], done.status) == (verdict, status)


def test_the_margin_and_the_clock_can_be_chosen(compare):
    old, new = results(case("kernel", 1e-4)), results(case("kernel", 1e-4))
    samples = new.cases[0].outcomes[0].samples
    samples["call"] = [1.1 * time for time in samples["call"]]
    assert compare(old, new).status == 0
    assert compare(old, new, "--clock", "call").status == 1
    assert compare(old, new, "--clock", "call", "--margin", "0.2").status == 0


def test_missing_cases_are_listed_on_both_sides(compare):
    done = compare(results(case("dropped", 1)), results(case("added", 1)))
    assert line_of(done.out, "dropped")[2].endswith("new.json:")
    assert line_of(done.out, "added")[2].endswith("old.json:")
    assert done.status == 2
    assert "no case in common" in done.err


def only(name, candidate, status):
    return case(name, 1, outcomes=[untimed(candidate, status)])


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (case("kernel", 1), only("kernel", "renamed", "wrong")),
        (case("kernel", 1), only("added", "mine", "failed")),
        (only("kernel", "mine", "wrong"), only("kernel", "mine", "wrong")),
        (only("kernel", "mine", "skipped"), only("kernel", "mine", "failed")),
    ],
)
def test_no_wrong_candidate_of_ours_passes(compare, was, now):
    done = compare(results(was, case("fine", 1)), results(now, case("fine", 1)))
    assert (line_of(done.out, now.name)[1], done.status) == (now.outcomes[0].status, 1)


def test_a_comparison_of_nothing_does_not_pass(compare):
    old, brief = results(case("kernel", 1)), case("kernel", 9)
    brief.outcomes[0].samples = {"call": [9.0]}
    for new in (only("kernel", "mine", "skipped"), brief):
        done = compare(old, results(new))
        assert done.status == 2
        assert "nothing was compared" in done.err
    assert compare(old, results(case("kernel", 9)), "--margin", "nan").status == 2


def test_an_unfinished_new_run_does_not_pass(compare):
    whole, cut = results(case("kernel", 1)), results(case("kernel", 1))
    cut.complete = False
    assert compare(cut, whole).status == 0
    done = compare(whole, cut)
    assert done.status == 2
    assert "new.json: is an unfinished run" in done.err


def test_different_cards_are_refused_unless_allowed(compare):
    old, new = results(case("kernel", 1)), results(case("kernel", 1), card="Card B")
    refused = compare(old, new)
    assert refused.status == 2
    assert "Card B" in refused.err
    assert compare(old, new, "--allow-different-cards").status == 0


def set_outcome(**fields):
    return lambda document: document["cases"][0]["outcomes"][0].update(fields)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda document: document.update(version=99), "has version 99"),
        (lambda document: document.pop("ceilings"), "missing required field `ceilings`"),
        (lambda document: document.pop("complete"), "has no `complete`"),
        (lambda document: document["cases"][0]["outcomes"][0].pop("status"), "field `status`"),
        (lambda document: document["ceilings"].update(bytes_per_second=0), "> 0.0 - at `$.ceil"),
        (
            lambda document: document.update(cases={}),
            "Expected `array`, got `object` - at `$.cases`",
        ),
        (lambda document: document["cases"].extend(document["cases"]), "the same name"),
        (
            lambda document: document["cases"][0].update(parameters={"n": 10**400}),
            "'n' that cannot",
        ),
        (set_outcome(status="great\n"), "'great\\n' - at `$.cases[0].outcomes[0].status`"),
        (set_outcome(samples={"call": ["1\n"]}), "Expected `float`, got `str`"),
        (set_outcome(samples={"call": [float("nan")]}), "Expected `float` >= 1e-15"),
        (set_outcome(samples={"call": [0]}), "Expected `float` >= 1e-15"),
        (set_outcome(samples={"call": []}), "length >= 1 - at `$.cases[0].outcomes[0].samples"),
        (set_outcome(samples={}), "do not fit their status"),
        (set_outcome(error=float("nan")), "outcomes[0].error`"),
        (set_outcome(bytes=10**400), "outcomes[0].bytes`"),
        (set_outcome(peak_memory=10**400), "outcomes[0].peak_memory`"),
    ],
)
def test_a_damaged_file_gets_one_line_and_status_2(tmp_path, capsys, damage, cause):
    path = tmp_path / "bad.json"
    results(case("kernel", 1)).save(path)
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    done = run_flatout(capsys, "compare", path, path)
    assert done.status == 2
    (line,) = done.err.splitlines()
    assert "bad.json" in line
    assert cause in line
