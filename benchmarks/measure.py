"""Measure the headline and every suite into a folder, as the files that results/ holds.

Compiling takes longer than timing, so several workers first run the suites' cases once, side by
side, to fill the compilers' caches. One worker then times them alone. The same command resumes a
stopped run, and measures again whatever was measured before Flatout's code changed.

A checkout with uncommitted changes is refused, except for a --quick trial, so that a published
figure can be traced to its code.

With --tests, the test suite runs first. PYTEST_ADDOPTS gives it options.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

from flatout.bench.results import Results
from flatout.bench.runner.sources import SUITES, Source, changed_files
from flatout.bench.runner.supervisor import Job, supervise

ROOT = Path(__file__).resolve().parents[1]
NAMES = ("headline", *SUITES)
# The padding suite times its compiling, so it has no share.
WORKER_SHARES = {"optimizer": 4, "fista": 2, "embedding": 1, "ops": 9, "programs": 8}
# The ops have no matmuls. The programs' only unaligned ones are their heads, which no noise could
# keep from being padded; and to lower their graphs again would take minutes.
KEEPING_GRAPHS = {"ops", "programs"}
# Each worker holds two copies of a model in training, and more of them would not fit on a card.
MOST_WORKERS = {"programs": 6}
# These peers compile nothing, and would only fill the card.
WITHOUT_PEERS = {"optimizer": {"library": ["flatout"]}}
LONGEST_PRECOMPILE_SECONDS = 1800  # Only a worker that hangs takes so long.


def precompile(suites, options):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        claims = manager.dict()
        workers = [
            context.Process(target=run_unclaimed, args=(suite, options.quick, claims), daemon=True)
            for suite, share in worker_counts(suites, options.workers).items()
            for _ in range(share)
        ]
        for worker in workers:
            worker.start()
        deadline = time.monotonic() + LONGEST_PRECOMPILE_SECONDS
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
            worker.kill()


def worker_counts(suites, workers):
    shares = {suite: WORKER_SHARES[suite] for suite in suites if suite in WORKER_SHARES}
    total = sum(shares.values())
    counts = {suite: max(share * workers // total, 1) for suite, share in shares.items()}
    return {suite: min(count, MOST_WORKERS.get(suite, count)) for suite, count in counts.items()}


def run_unclaimed(suite, quick, claims):
    """A case that fails here, as when the workers fill the card, compiles when it is timed."""
    # Every process imports this file, and only the workers need torch.
    from flatout.bench.machine import Monitor, resolve_device
    from flatout.bench.runner.measuring import Runner
    from flatout.bench.runner.trial import Sampling
    from flatout.runtime.private import inductor_passes

    inductor_config, _ = inductor_passes()
    # Inductor tunes by timing, and what it picks on a shared card must not reach the timed run.
    # It stores a kernel's launch settings apart from the graph, but a matmul's padding inside it.
    inductor_config.autotune_local_cache = False
    if suite not in KEEPING_GRAPHS:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += "-untimed"
    inductor_config.compile_threads = 1

    device = resolve_device(None)
    runner = Runner(device, 0, Sampling(calls=1, warmup=0, rounds=1), Monitor())
    for case in Source(suite, WITHOUT_PEERS.get(suite, {}), quick).cases(device):
        if claims.setdefault((suite, case.name), os.getpid()) == os.getpid():
            runner.measure(case, {})


def measure(name, options):
    path = options.folder / f"{name}.json"
    source = Source(None if name == "headline" else name, quick=options.quick)
    if path.exists() and (earlier := Results.load(path)).complete:
        changed = changed_files(earlier.digests, source.inputs)
        if earlier.source == str(source) and not changed:
            return earlier
    return supervise(Job(source, sampling={"seconds": options.seconds}), path, resume=True)


def check_committed():
    """Results name the commit of the working directory, which must be that of the code."""
    status = subprocess.run(["git", "status", "--porcelain"], capture_output=True, text=True)
    if status.returncode or not Path.cwd().is_relative_to(ROOT):
        sys.exit(f"run this in {ROOT}, as a git checkout, or make a --quick trial")
    if status.stdout:
        sys.exit(f"commit these changes first, or make a --quick trial:\n{status.stdout}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, or that of a stopped run")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--workers", type=int, default=16, help="how many compile side by side")
    parser.add_argument("--seconds", type=float, default=1.0, help="sampling time for a case")
    parser.add_argument("--quick", action="store_true", help="a few cases, as a trial")
    parser.add_argument("--tests", action="store_true", help="run pytest first; stop if it fails")
    options = parser.parse_args(arguments)

    if not options.quick:
        check_committed()
    # Before the caches are chosen, so that the tests do not fill them.
    if options.tests and subprocess.call([sys.executable, "-m", "pytest"], cwd=ROOT):
        sys.exit("the tests failed, so nothing was measured")

    cache = options.folder.resolve() / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    os.environ["FLATOUT_TUNING"] = str(cache)  # The figures are those of the shipped tables.

    results = {}
    if "headline" in options.only:  # It goes first, so that its first calls find the caches empty.
        results["headline"] = measure("headline", options)
    suites = [name for name in options.only if name != "headline"]
    if not any((options.folder / f"{name}.json").exists() for name in suites):
        precompile(suites, options)
    results |= {name: measure(name, options) for name in suites}
    if failed := [name for name, each in results.items() if not each.ok]:
        sys.exit(f"a candidate was wrong or failed, or none was checked, in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
