import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from flatout.bench import Results
from flatout.bench.runner.sources import SUITES
from support.command import run_flatout

PRELUDE = """
import os, pathlib, signal, time, torch
from flatout.bench import Case

def case(name, device="cpu", **candidates):
    inputs = lambda: (torch.randn(64, device=device),)
    return Case(name=name, inputs=inputs, candidates=candidates, reference=abs)
"""


@pytest.fixture
def cases_file(tmp_path):
    def write(body):
        path = tmp_path / "cases.py"
        path.write_text(PRELUDE + body)
        return path

    return write


def statuses(path):
    return {
        case.name: {outcome.name: (outcome.status, outcome.reason) for outcome in case.outcomes}
        for case in Results.load(path).cases
    }


def test_the_headline_covers_all_five_features(tmp_path, capsys):
    done = run_flatout(capsys, "bench", "--quick", "--json", tmp_path / "out.json")
    assert done.status == 0, done.out + done.err
    saved = Results.load(tmp_path / "out.json")
    assert saved.complete
    assert len({case.group for case in saved.cases}) == 5
    assert ("CPU path" in done.out) != torch.cuda.is_available()


def test_a_users_file_with_filters_a_table_and_a_plot(tmp_path, capsys):
    example = Path(__file__).parents[2] / "examples" / "benchmark_cases.py"
    outputs = ["--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.png"]
    filters = ["--filter", "x256", "--filter", "soft*1024"]
    done = run_flatout(capsys, "bench", example, "--quick", *filters, *outputs)
    assert done.status == 0, done.out + done.err
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + 2 * 2
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_crash_a_hang_or_a_wrong_result_fails_only_its_own(cases_file, tmp_path, capsys):
    path = cases_file("""
cases = [
    case("crash", mine=abs, bad=lambda x: os.kill(os.getpid(), signal.SIGKILL)),
    case("hang", bad=lambda x: time.sleep(600), peer=abs),
    case("wrong", bad=torch.neg, peer=abs),
]""")
    output = tmp_path / "out.json"
    flags = ["--device", "cpu", "--quick", "--timeout", 5, "--json", output]
    assert run_flatout(capsys, "bench", path, *flags).status == 1
    found = statuses(output)
    assert found["crash"] == {"mine": ("ok", ""), "bad": ("failed", "crashed: Killed")}
    assert found["hang"] == {"bad": ("failed", "hung: no progress in 5 s"), "peer": ("ok", "")}
    assert [status for status, _ in found["wrong"].values()] == ["wrong", "ok"]


@pytest.mark.gpu
def test_a_dead_cuda_context_fails_only_its_own(cases_file, tmp_path, capsys):
    path = cases_file("""
stray = lambda x: x[torch.full_like(x, 999, dtype=torch.long)]
cases = [case("assert", "cuda", bad=stray, peer=abs), case("next", "cuda", mine=abs)]""")
    assert run_flatout(capsys, "bench", path, "--quick", "--json", tmp_path / "o.json").status == 1
    found = statuses(tmp_path / "o.json")
    assert [status for case in found.values() for status, _ in case.values()] == [
        "failed",
        "ok",
        "ok",
    ]


def test_ctrl_c_leaves_a_file_that_resumes(cases_file, tmp_path, capsys):
    blocked, output = tmp_path / "blocked", tmp_path / "out.json"
    path = cases_file(f"""
def blocks_once(x):
    marker = pathlib.Path({str(blocked)!r})
    if not marker.exists():
        marker.touch()
        time.sleep(600)
    return __import__("kernel").run(x)

cases = [case("first", mine=abs), case("second", mine=blocks_once)]""")
    (tmp_path / "kernel.py").write_text("run = abs")
    arguments = ["bench", path, "--device", "cpu", "--quick", "--json", output]
    command = [sys.executable, "-m", "flatout", *arguments]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not blocked.exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        assert "add --resume" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    partial = Results.load(output)
    assert ([case.name for case in partial.cases], partial.complete) == (["first"], False)

    assert run_flatout(capsys, *arguments, "--resume").status == 0
    whole = Results.load(output)
    assert ([case.name for case in whole.cases], whole.complete) == (["first", "second"], True)
    assert whole.cases[0] == partial.cases[0]

    assert {Path(name).name for name in whole.digests} == {"<flatout>", "cases.py", "kernel.py"}
    (tmp_path / "kernel.py").write_text("run = lambda x: -x")
    assert run_flatout(capsys, *arguments, "--resume").status == 1
    assert statuses(output)["second"]["mine"][0] == "wrong"


SLOW_PEERS = """
from flatout.bench import Candidate

def taking(seconds):
    return lambda x: (time.sleep(seconds), abs(x))[1]

absent = Candidate(abs, requires="no_such_module")
cases = [
    case("one", mine=abs, slow=taking(0.002), slower=taking(0.02), absent=absent),
    case("two", mine=torch.neg, peer=abs, absent=absent),
]"""


def test_a_case_is_one_row_with_its_best_peer(cases_file, capsys):
    done = run_flatout(capsys, "bench", cases_file(SLOW_PEERS), "--device", "cpu", "--seconds", 0)
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    start = lines.index("Case Ours Best peer Speed-up Ceiling")
    one, two, reason, end = lines[start + 1 : start + 5]
    assert re.fullmatch(r"one [\d.]+ .?s [\d.]+ .?s slow ≈?[\d.]+×", one)
    assert (two, end) == ("two wrong", "")
    assert reason.startswith("mine: wrong: error")
    assert done.out.count("no_such_module is not installed") == 1


def test_details_has_every_candidate(cases_file, capsys):
    flags = ["--device", "cpu", "--seconds", 0, "--filter", "one", "--details"]
    done = run_flatout(capsys, "bench", cases_file(SLOW_PEERS), *flags)
    assert ["mine", "slow", "slower"] in [line.split() for line in done.out.splitlines()]
    assert "First call" in done.out


@pytest.mark.parametrize(
    ("lock", "ending"),
    [("multiprocessing.get_context('spawn')", "abs"), ("multiprocessing", "lambda x: os._exit(1)")],
)
def test_a_lock_in_the_worker_leaves_no_warning(cases_file, lock, ending):
    """torch.compile's progress bars make one."""
    body = (
        f"import multiprocessing\ntorch.held = {lock}.RLock()\ncases = [case('a', mine={ending})]"
    )
    command = [sys.executable, "-m", "flatout", "bench", cases_file(body), "--device", "cpu"]
    done = subprocess.run([*command, "--seconds", "0"], capture_output=True, text=True)
    assert "Speed-up" in done.stdout
    assert "leaked" not in done.stderr


def test_listing_runs_nothing(cases_file, capsys):
    path = cases_file("cases = [case(name, mine=os.abort) for name in ('[b]one', 'two')]")
    assert run_flatout(capsys, "bench", path, "--list")[:2] == (0, "[b]one\ntwo\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimiser"], "nor one of optimizer, fista"),
        (["cases.py", "ops"], "unexpected extra argument"),
        (["--resume"], "--resume needs --json"),
        (["--plot", "out.bmp"], "must end in .png"),
        (["--timeout", "0"], "--timeout"),
    ],
)
def test_bad_usage_has_status_2(capsys, arguments, message):
    done = run_flatout(capsys, "bench", *arguments)
    assert done.status == 2
    assert message in done.err


def test_help_does_not_import_torch():
    commands = ["", "pad", "bench", *(f"bench {suite}" for suite in SUITES)]
    program = f"""
import contextlib, sys
from flatout.cli import main
for command in {commands}:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
sys.exit("torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for command in commands:
        assert " ".join(["Usage: flatout", *command.split(), "[OPTIONS]"]) in done.stdout
