"""`flatout bench` replaces only what it measures again. A stand-in worker keeps these quick."""

from pathlib import Path

import pytest

from flatout.bench import Results
from flatout.bench.runner import sources, supervisor
from support.command import run_flatout
from support.sample_results import case, results, untimed


@pytest.fixture
def worker(monkeypatch, tmp_path):
    class Worker:
        card, measured, stop_at, outcomes = "Card A", [], None, {}

        def __init__(self, job):
            self._job = job
            self.case_names = list(filter(job.source.matches, ["one", "two", "three"]))
            self.digests = sources.Digests(job.source.inputs).so_far()

        def blank_results(self):
            blank = results(card=self.card)
            blank.source, blank.seed, blank.complete = str(self._job.source), self._job.seed, False
            return blank

        def measure(self, name):
            if name == self.stop_at:
                raise KeyboardInterrupt
            self.measured.append(name)
            return case(name, 1e-4, **self.outcomes)

        def close(self):
            pass

    monkeypatch.setattr(supervisor, "Worker", Worker)
    monkeypatch.setattr(sources, "_PACKAGE", tmp_path / "package")
    monkeypatch.chdir(tmp_path)
    Path("package").mkdir()
    for name in ("cases.py", "shapes.csv", "package/kernel.py"):
        Path(name).write_text("first")
    return Worker


@pytest.fixture
def bench(worker, capsys):
    def run(flags, status=0):
        worker.measured.clear()
        done = run_flatout(capsys, "bench", *flags.split())
        assert done.status == status, done.out + done.err
        return done.out + done.err

    return run


def contents():
    return {path: path.read_bytes() for path in Path().glob("*.*")}


@pytest.mark.parametrize(
    ("earlier", "flags", "cause"),
    [
        ("", "--json new --csv ./new", "named for two outputs"),
        ("", "cases.py --csv cases.py", "one of the inputs"),
        ("", "padding --shapes shapes.csv --csv shapes.csv", "one of the inputs"),
        ("", "--json cases.py", "not JSON"),
        ("", "--csv shapes.csv", "not a table"),
        ("--json a.json", "--csv a.json", "not a table"),
        ("--json a.json", "--json a.json --filter one", "'two', which the filter leaves out"),
        ("--json a.json", "--json a.json --quick", "another run: it has cases"),
        ("--json a.json", "--json a.json --seed 1", "another run: it has seed"),
        ("--json a.json", "ops --json a.json --resume", "cannot be resumed"),
        ("--csv a.csv", "--csv a.csv --filter one", "'two' on 'Card A'"),
        ("--plot a.svg", "--plot a.svg --filter one", "not a plot that this command drew"),
    ],
)
def test_nothing_is_lost_unless_forced(bench, worker, earlier, flags, cause):
    bench(earlier)
    before = contents()
    (line,) = bench(flags, status=2).splitlines()
    assert cause in line
    assert line.endswith("--force")
    assert (contents(), worker.measured) == (before, [])
    bench(f"{flags} --force")
    assert worker.measured


@pytest.mark.parametrize("flags", ["--json a.json", "--csv a.csv"])
def test_another_cards_results_are_kept(bench, worker, flags):
    bench(flags)
    worker.card = "Card B"
    assert "Card A" in bench(flags, status=2)


def test_a_table_with_added_notes_is_kept(bench):
    bench("--csv a.csv")
    Path("a.csv").write_text(Path("a.csv").read_text().replace("\n", ",my note\n"))
    assert "not a table" in bench("--csv a.csv", status=2)


@pytest.mark.parametrize("kind", ["png", "svg", "pdf"])
def test_a_command_can_be_repeated(bench, worker, kind):
    for _ in range(2):
        bench(f"--json a.json --csv a.csv --plot a.{kind}")
        assert worker.measured == ["one", "two", "three"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "source"),
    [
        ("", "headline"),
        ("cases.py --quick", "cases.py --quick"),
        ("--quick cases.py", "cases.py --quick"),
        ("--quick ops", "ops --quick"),
        ("--filter ops --filter o* --filter t*", "headline"),
        ("ops scan --quick --no-compiled", 'ops {"compiled": false, "groups": ["scan"]} --quick'),
    ],
)
def test_the_results_name_what_the_command_line_asked_for(bench, words, source):
    bench(f"{words} --json a.json")
    assert Results.load("a.json").source == source


def test_a_run_may_replace_a_part_of_itself(bench):
    bench("--json a.json --csv a.csv --filter one")
    bench("--json a.json --csv a.csv")


@pytest.mark.parametrize("path", ["package", "cases.py/table.csv"])
def test_an_unwritable_output_is_found_before_the_run(bench, worker, path):
    assert "cannot be written" in bench(f"--csv {path} --force", status=2)
    assert not worker.measured


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        ("cases.py", "cases.py"),
        ("padding --shapes shapes.csv", "shapes.csv"),
        ("ops", "package/kernel.py"),
    ],
)
def test_resuming_measures_again_after_a_change(bench, worker, source, edited):
    command = f"{source} --json a.json --csv a.csv --resume"
    bench(command)
    bench(f"{command} --filter one")
    assert not worker.measured
    Path(edited).write_text("second")
    assert "filter leaves out" in bench(f"{command} --filter one", status=2)
    assert "has changed" in bench(command)
    assert worker.measured == ["one", "two", "three"]


@pytest.mark.quick
def test_resuming_a_part_does_not_finish_the_whole(bench, worker):
    worker.stop_at = "two"
    bench("--json a.json", status=130)
    worker.stop_at = None
    bench("--json a.json --resume --filter three")
    part = Results.load("a.json")
    assert (part.complete, part.pending) == (False, ["two"])
    bench("--json a.json --resume")
    assert Results.load("a.json").complete


@pytest.mark.parametrize(
    ("status", "flags", "code", "words"),
    [("skipped", "", 2, "nothing was checked"), ("wrong", "--plot a.png", 1, "was not drawn")],
)
def test_a_run_passes_only_if_one_of_ours_is_right(bench, worker, status, flags, code, words):
    peer = case("any", 1).outcomes[1]
    worker.outcomes = {"outcomes": [untimed("mine", status), peer]}
    assert words in bench(f"--json a.json {flags}", status=code)
    assert not Results.load("a.json").ok
