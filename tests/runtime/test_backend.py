import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

import flatout
from flatout.runtime.backend import current_backend, use_kernel, why_no_kernels
from support.ahead_of_time import CARDS


def run_python(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_auto_takes_kernels_only_on_cuda_and_below_float64(device):
    assert not use_kernel(torch.empty(1))
    assert use_kernel(torch.empty(1, device=device)) == (device.type == "cuda")
    assert not use_kernel(torch.empty(1, device=device, dtype=torch.float64))


def test_triton_never_falls_back(device, monkeypatch):
    with flatout.backend("triton"):
        assert use_kernel(torch.empty(1, device=device))
        with pytest.raises(TypeError, match="float64"):
            use_kernel(torch.empty(1, device=device, dtype=torch.float64))
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
            use_kernel(torch.empty(1))


def test_blocks_nest_unwind_and_stay_on_their_thread():
    seen = []
    with flatout.backend("reference"):
        with pytest.raises(KeyError), flatout.backend("triton"):
            raise KeyError
        assert current_backend() == "reference"
        thread = threading.Thread(target=lambda: seen.append(current_backend()))
        thread.start()
        thread.join()
    assert seen == [current_backend()] == ["auto"]


def test_the_environment_sets_the_default():
    program = "from flatout.runtime.backend import current_backend; print(current_backend())"
    assert run_python(program, FLATOUT_BACKEND="reference").stdout == "reference\n"
    assert "FLATOUT_BACKEND is 'fast'" in run_python(program, FLATOUT_BACKEND="fast").stderr


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend is 'cuda'"), flatout.backend("cuda"):
        pass


def test_importing_loads_nothing_heavy():
    program = (
        "import sys; from flatout import optim, ops, padding, embedding, sparse_coding, bench\n"
        "from flatout.compat import fista, heavyball, tt_embeddings_ops\n"
        "print([name for name in ('triton', 'matplotlib', 'sklearn') if name in sys.modules])"
    )
    done = run_python(program)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(
    ("card", "plain", "with_products"),
    [(75, True, False), (80, True, True), (120, True, True), ("gfx942", False, False)],
)
def test_auto_leaves_a_card_that_kernels_do_not_suit(monkeypatch, card, plain, with_products):
    monkeypatch.setattr("flatout.runtime.device._cuda_facts", lambda index: CARDS[card])
    monkeypatch.setattr("flatout.runtime.backend.why_no_kernels", why_no_kernels.__wrapped__)
    tensor = mock.Mock(is_cuda=True, dtype=torch.float32, get_device=lambda: 0)
    assert use_kernel(tensor) == plain
    assert use_kernel(tensor, "embedding") == with_products
