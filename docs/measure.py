"""Measure the headline and every suite into a folder, as the files that results/ holds.

Compiling takes longer than timing, so several workers first run a suite's cases once, side by side,
to fill Triton's cache. One worker then times them alone. The same command resumes a stopped run.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

from flatout.bench.results import Results
from flatout.bench.sources import SUITES, Source
from flatout.bench.supervisor import supervise
from flatout.bench.worker import Job, Worker, WorkerLostError

NAMES = ("headline", *SUITES)
ONCE = {"calls": 1, "warmup": 0, "rounds": 1}


def precompile(job, workers, cache):
    """A case that fails here, as when the workers fill the card, compiles when it is timed."""
    claims = {}

    def run_unclaimed(number):
        with suppress(WorkerLostError), closing(Worker(replace(job, sampling=ONCE))) as worker:
            for name in worker.case_names:
                if claims.setdefault(name, number) == number:
                    worker.measure(name, {})

    # Inductor tunes by timing, so what it picks on a shared card must not reach the timed run.
    apart = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with mock.patch.dict(os.environ, apart), ThreadPoolExecutor(workers) as pool:
        list(pool.map(run_unclaimed, range(workers)))


def measure(name, options):
    path = options.folder / f"{name}.json"
    suite = None if name == "headline" else name
    job = Job(Source(suite, quick=options.quick), sampling={"seconds": options.seconds})
    if path.exists():
        if (earlier := Results.load(path)).complete:
            return earlier
    elif suite:  # The headline's first calls are to show an empty cache.
        precompile(job, options.workers, options.folder / "cache" / "inductor-untimed")
    return supervise(job, path, resume=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, or that of a stopped run")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--workers", type=int, default=8, help="how many compile side by side")
    parser.add_argument("--seconds", type=float, default=1.0, help="sampling time for a case")
    parser.add_argument("--quick", action="store_true", help="a few cases, as a trial")
    options = parser.parse_args()

    cache = options.folder.resolve() / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    if failed := [name for name in options.only if not measure(name, options).ok]:
        sys.exit(f"a candidate was wrong or failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
