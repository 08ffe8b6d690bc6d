"""`flatout run`, as real processes."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

import flatout
from flatout.acceleration.settings import Settings
from support.command import run_flatout
from support.ranks import torchrun

NO_TORCH = "flatout: replaced nothing: this process never imported torch\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, code: (tmp_path / name).write_text(textwrap.dedent(code))


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, input="in")
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("ending", "start"),
    [
        ("sys.exit(7)", ["program.py"]),
        ("1 / 0", ["-m", "program"]),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(9)", ["program.py"]),
        ("os.kill(os.getpid(), signal.SIGTERM)", ["program.py"]),
    ],
)
def test_a_program_cannot_tell_it_from_python(write, ending, start):
    write(
        "program.py",
        f"""
        import os, signal, sys, time
        print(sys.argv, __name__, __file__, sorted(globals()), sys.path, input(), sys.flags)
        print("torch" in sys.modules, "typer" in sys.modules, sys.stdout.write_through, flush=True)
        {ending}
        """,
    )
    arguments = [*start, "--help", "--only", "-m", "--", "a b"]
    status, out, err = python("-u", *arguments)
    ours = python("-um", "flatout", "run", "--only", "optimizer", "--verify", *arguments)
    assert ours == (status, out, err + NO_TORCH * (status != -signal.SIGTERM))


def test_another_sitecustomize_still_runs(write, tmp_path, monkeypatch):
    write("sitecustomize.py", "mark = 'theirs'")
    write("program.py", "import sitecustomize; print(sitecustomize.mark)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    assert python("-m", "flatout", "run", "program.py") == (0, "theirs\n", NO_TORCH)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py: there is no such file"),
        (["-m"], "needs the name of a module"),
        (["--only", "optimizer,sofmax", "x.py"], "'sofmax'; it must be"),
        (["--except", "all", "x.py"], "'softmax'"),
        (["-o", "report", "x.py"], "it is for a profile"),
        (["--verfy", "x.py"], "--verify"),
        (["--verify"], "Missing argument"),
    ],
)
def test_bad_usage(capsys, write, arguments, message):
    finished = run_flatout(capsys, "run", *arguments)
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err


def test_choosing_parts():
    known = ["scan", "copy"]
    settings = Settings(only=("copy", "optimizer"))
    assert (settings.parts(), settings.families(known)) == (["optimizer", "ops"], ["copy"])
    settings = Settings(exclude=("copy", "optimizer"), compile=True)
    assert settings.parts() == ["clipping", "padding", "ops", "layers", "compile"]
    assert settings.families(known) == ["scan"]


def test_the_block_prints_its_account(capsys):
    with flatout.accelerate(only="optimizer"):
        torch.optim.LBFGS([torch.ones(1)]).step(lambda: 0.0)
    assert capsys.readouterr() == (
        "",
        "flatout: replaced nothing\nflatout: left to torch\n"
        "  optimizer  LBFGS ×1: this class is not covered\n",
    )


def test_a_caught_difference_fails_a_program_and_its_child_is_accelerated(write):
    write(
        "parent.py", "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'a.py']))"
    )
    write(
        "a.py",
        """
        import os
        os.environ["OMP_NUM_THREADS"] = "2"
        from flatout.acceleration import optimizers, shadow  # These import torch.
        import torch

        print(torch.get_num_threads(), torch.cuda.is_initialized())
        optimizers._FEWEST_ON_A_CPU = 0
        shadow.Shadow.step = lambda *_: None
        param = torch.ones(3)
        param.grad = torch.ones(3)
        try:
            torch.optim.SGD([param], weight_decay=0.1).step()
        except AssertionError:
            print("caught")
        """,
    )
    status, out, err = python("-m", "flatout", "run", "--verify", "parent.py")
    assert (status, out) == (1, f"{min(os.cpu_count(), 2)} False\ncaught\n"), err
    assert "flatout: verification FAILED: SGD differs from torch" in err


def test_ddp_fsdp2_and_a_data_loader_under_torchrun(write, tmp_path):
    write(
        "train.py",
        """
        import copy, os, sys
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel
        from flatout.acceleration import optimizers

        optimizers._FEWEST_ON_A_CPU = 0
        os.dup2(1, 2)
        dist.init_process_group("gloo")
        mesh = dist.init_device_mesh("cpu", (2,))
        torch.manual_seed(0)
        whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))
        replica = DistributedDataParallel(copy.deepcopy(whole))
        sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
        loader = torch.utils.data.DataLoader(torch.randn(8, 4), 2, num_workers=1)
        batches = list(loader)
        for model in (whole, replica, sharded):
            # A fused optimizer on a CPU is left to torch.
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=model is whole)
            for batch in batches:
                rows = batch if model is whole else batch.chunk(2)[dist.get_rank()]
                model(rows).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        expected = list(whole.parameters())
        torch.testing.assert_close(list(replica.parameters()), expected)
        torch.testing.assert_close([x.full_tensor() for x in sharded.parameters()], expected)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    out = torchrun(2, "-m", "flatout", "run", "--verify", "train.py")
    assert out.count("flatout: replaced\n  optimizer  AdamW ×6\n") == 1, out
    assert "verified against torch: 4 calls" in out


@pytest.mark.gpu
def test_ddp_and_fsdp2_over_nccl(write, monkeypatch):
    """With the one rank that a GPU allows, and sizes at which every part takes over."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    write(
        "train.py",
        """
        import copy, os
        import torch, torch.distributed as dist
        from torch import nn
        from torch.distributed.fsdp import fully_shard

        os.dup2(1, 2)
        dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(768, 768), nn.LayerNorm(768), nn.Linear(768, 50257)).cuda()
        replica = nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
        sharded = fully_shard(copy.deepcopy(whole))
        x, labels = torch.randn(4096, 768).cuda(), torch.randint(50257, (4096,)).cuda()

        def train(model):
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
            for _ in range(5):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = nn.functional.cross_entropy(model(x), labels)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                yield loss.item()

        expected = list(train(whole))
        assert expected[-1] < expected[0] - 1, expected
        for model in (replica, sharded):
            torch.testing.assert_close(list(train(model)), expected, rtol=1e-3, atol=0)
        dist.destroy_process_group()
        """,
    )
    out = torchrun(1, "-m", "flatout", "run", "--verify", "train.py")
    replaced = out.partition("flatout: replaced\n")[2].partition("flatout: left")[0]
    for expected in ("AdamW ×12", "clip_grad_norm_", "cross_entropy_loss ×15", "padding"):
        assert expected in replaced, out
