"""One `torchrun` job, whose ranks run this file as their script."""

import itertools
import pickle
import runpy
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from flatout.padding.training import collect as collecting
from flatout.padding.training import shapes
from flatout.padding.training.collect import collect
from flatout.padding.training.logs import read_log
from flatout.runtime.collectives import Ranks
from flatout.runtime.files import BadFileError
from support.ranks import torchrun


def stream():
    return shapes.generated(0, shapes.Limits(1e5, 64 << 20))


def run_the_command(folder):
    """`flatout pad collect`, with the other scenarios inside the process group that it opens."""
    seen = {}

    def collect_and_more(gemms, count, device, log, *, ranks, **options):
        import torch._dynamo  # noqa: F401  As the first call of a custom operator does.

        seen.update(rank=ranks.rank, group=weakref.ref(ranks.group))
        pair = dist.new_group([0, 1])
        if ranks.rank < 2:
            collect(stream(), 5, device, log, ranks=Ranks(pair))
        with pytest.raises(BadFileError) as refusal:
            collect(stream(), 1, device, folder / "notes", ranks=ranks)
        with mock.patch.object(collecting, "_time", side_effect=collecting._time) as timing:
            result = collect(gemms, count, device, log, ranks=ranks, **options)
        timed = [call.args[0] for call in timing.call_args_list]
        seen.update(error=str(refusal.value), timed=timed, samples=result.samples)
        return result

    command = "flatout pad collect --device cpu --max-flops 1e5 --num-samples 13 -o"
    sys.argv = [*command.split(), str(folder / "log")]
    with (
        mock.patch.object(collecting, "collect", collect_and_more),
        pytest.raises(SystemExit) as stop,
    ):
        runpy.run_module("flatout", run_name="__main__")
    assert stop.value.code == 0
    seen["has_ended"] = seen.pop("group")() is None
    (folder / str(seen["rank"])).write_bytes(pickle.dumps(seen))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "notes").write_text("no log")
    printed = torchrun(3, __file__, folder)
    ranks = [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(3)]
    by_name = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    return {**by_name, "printed": printed, "log": read_log(folder / "log")}


def test_two_ranks_start_a_log_and_three_finish_it(job):
    expected = list(itertools.islice(stream(), 13))
    assert [len(share) for share in job["timed"]] == [3, 3, 2]
    assert sorted(itertools.chain(*job["timed"])) == sorted(expected[5:])
    assert [sample.gemm for sample in job["log"]] == expected
    assert job["samples"][0] == job["samples"][1] == job["samples"][2]
    assert job["printed"].count("Timed 8 products") == 1


def test_a_bad_log_stops_every_rank(job):
    assert all("does not start as this log would" in error for error in job["error"])


def test_the_group_and_its_threads_end_with_the_command(job):
    assert job["has_ended"] == [True] * 3


if __name__ == "__main__":
    run_the_command(Path(sys.argv[1]))
