"""Measure the headline and every suite into a folder, as the files that results/ holds.

Compiling takes longer than timing, so several workers first run the suites' cases once, side by
side, to fill Triton's cache. One worker then times them alone. The same command resumes a stopped
run.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

from flatout.bench.results import Results
from flatout.bench.sources import SUITES, Source
from flatout.bench.supervisor import supervise
from flatout.bench.worker import Job, Worker, WorkerLostError

NAMES = ("headline", *SUITES)
ONCE = {"calls": 1, "warmup": 0, "rounds": 1}
# Of every 16 workers. The padding suite's time goes into tracing, which a warm cache does not save.
WORKER_SHARES = {"optimizer": 4, "fista": 2, "embedding": 1, "ops": 9}
# These peers compile nothing, and would only fill the card.
WITHOUT_PEERS = {"optimizer": {"library": ["flatout"]}}


def precompile(suites, options):
    """A case that fails here, as when the workers fill the card, compiles when it is timed."""
    crew = [
        suite
        for suite, share in WORKER_SHARES.items()
        if suite in suites
        for _ in range(max(share * options.workers // 16, 1))
    ]
    claims = {}

    def run_unclaimed(number, suite):
        job = Job(Source(suite, WITHOUT_PEERS.get(suite, {}), options.quick), sampling=ONCE)
        with suppress(WorkerLostError), closing(Worker(job)) as worker:
            for name in worker.case_names:
                if claims.setdefault((suite, name), number) == number:
                    worker.measure(name, {})

    # Inductor tunes by timing, so what it picks on a shared card must not reach the timed run.
    apart = {
        "TORCHINDUCTOR_CACHE_DIR": os.environ["TORCHINDUCTOR_CACHE_DIR"] + "-untimed",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    with mock.patch.dict(os.environ, apart), ThreadPoolExecutor(len(crew) or 1) as pool:
        list(pool.map(run_unclaimed, range(len(crew)), crew))


def measure(name, options):
    path = options.folder / f"{name}.json"
    if path.exists() and (earlier := Results.load(path)).complete:
        return earlier
    source = Source(None if name == "headline" else name, quick=options.quick)
    return supervise(Job(source, sampling={"seconds": options.seconds}), path, resume=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, or that of a stopped run")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--workers", type=int, default=16, help="how many compile side by side")
    parser.add_argument("--seconds", type=float, default=1.0, help="sampling time for a case")
    parser.add_argument("--quick", action="store_true", help="a few cases, as a trial")
    options = parser.parse_args()

    cache = options.folder.resolve() / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")

    results = {}
    if "headline" in options.only:  # It goes first, so that its first calls find the caches empty.
        results["headline"] = measure("headline", options)
    suites = [name for name in options.only if name != "headline"]
    if not any((options.folder / f"{name}.json").exists() for name in suites):
        precompile(suites, options)
    results |= {name: measure(name, options) for name in suites}
    if failed := [name for name, each in results.items() if not each.ok]:
        sys.exit(f"a candidate was wrong or failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
