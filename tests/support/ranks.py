"""Runs a test's function as a real `torchrun` job, on gloo over loopback."""

import datetime
import inspect
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from support.c_compiler import build_quickly

TESTS = Path(__file__).parents[1]


def torchrun(ranks, *command):
    """Run `torchrun ... COMMAND` to its end, and return what it printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
    }
    done = subprocess.run(
        [*launcher, *map(str, command)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done.stdout


def run_on_ranks(ranks, program, *arguments):
    """What the top-level function `program(*arguments)` returns on each rank, in order.

    The process group is already set up inside it. A job takes seconds to start, so run many
    scenarios in one, from a module-scoped fixture.
    """
    with tempfile.TemporaryDirectory() as folder:
        torch.save((inspect.getfile(program), program.__name__, arguments), Path(folder, "job"))
        torchrun(ranks, "-m", "support.ranks", folder)
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(ranks)]


if __name__ == "__main__":
    path, name, arguments = torch.load(Path(sys.argv[1], "job"), weights_only=False)
    # A collective that some rank never joins then fails, instead of hanging.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=180))
    build_quickly()
    torch.manual_seed(0)
    result = runpy.run_path(path)[name](*arguments)
    torch.save(result, Path(sys.argv[1], str(dist.get_rank())))
    dist.barrier()
    # Python's own shutdown is skipped. torch's caches keep the group and its threads alive past
    # `destroy_process_group`, and a thread that frees a tensor during shutdown aborts the process.
    sys.stdout.flush()
    os._exit(0)
