import multiprocessing
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from flatout import ops, optim, padding
from flatout.embedding import TTEmbedding
from flatout.runtime.device import synchronize
from flatout.runtime.faults import fault_log, raise_pending_fault, register_sites
from flatout.runtime.kernel_helpers import report_bad_index
from flatout.runtime.launch import Launch
from flatout.sparse_coding import fista

MESSAGES = ("first has no {index} of {bound}", "second has no {index} of {bound}")


@triton.jit(do_not_specialize=["site"])
def check_kernel(indices_ptr, log_ptr, site):
    """Two tables, of 10 and 20 rows, with two indices each."""
    place = tl.arange(0, 4)
    index, table = tl.load(indices_ptr + place), place // 2
    bound = 10 + 10 * table
    report_bad_index(log_ptr, site + table, index, bound, index >= bound)


def check(indices, device):
    indices = torch.tensor(indices, device=device)
    Launch(check_kernel)(indices, fault_log(device), register_sites(*MESSAGES))


def test_a_fault_names_its_site_index_and_bound_once(device):
    for indices, message in [
        ([1, 12, 3, 12], "^first has no 12 of 10$"),
        ([1, 2, 2**40, 12], f"^second has no {2**40} of 20$"),
        ([11, 2, 3, 21], "^(first has no 11 of 10|second has no 21 of 20)$"),
    ]:
        check(indices, device)
        synchronize(device)
        with pytest.raises(IndexError, match=message):
            raise_pending_fault()
        check([9, 0, 19, 0], device)
        synchronize(device)
        raise_pending_fault()


def test_a_fault_in_the_last_call_fails_the_process_and_loses_no_output(device, tmp_path):
    program = (
        "import atexit, runpy, sys, torch\n"
        "atexit.register(print, 'handler')\n"
        "unflushed = open(sys.argv[2], 'w'); unflushed.write('kept')\n"
        f"runpy.run_path(sys.argv[1])['check']([1, 12, 3, 4], torch.device('{device}'))"
    )
    command = [sys.executable, "-c", program, __file__, tmp_path / "log"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "handler\n")
    assert "IndexError: first has no 12 of 10" in done.stderr
    assert (tmp_path / "log").read_text() == "kept"


def exit_code_of_a_fork(target, *arguments):
    child = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def test_a_forked_child_inherits_no_fault(device):
    check([1, 12, 3, 4], device)
    synchronize(device)
    assert exit_code_of_a_fork(raise_pending_fault) == 0
    with pytest.raises(IndexError):
        raise_pending_fault()


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
def test_a_forked_child_fails_on_a_fault_of_its_own(device):
    assert exit_code_of_a_fork(check, [1, 2, 3, 4], device) == 0
    assert exit_code_of_a_fork(check, [1, 12, 3, 4], device) == 1


def step_an_optimizer(x):
    x.grad = torch.ones_like(x)
    optim.AdamW([x]).step()


NEXT_CALLS = {
    "AdamW": step_an_optimizer,
    "fista": lambda x: fista(x, x, 0.1, 1),
    "look-up": lambda x: TTEmbedding(100, 8, 2, device=x.device)(x.long()),
    "mm": lambda x: padding.mm(x, x),
    "cumsum": lambda x: ops.cumsum(x, 0),
    "cummax": lambda x: ops.cummax(x, 0),
    "sum": ops.sum,
    "mean": ops.mean,
    "max": ops.max,
    "sin": ops.sin,
    "add": lambda x: ops.add(x, x),
    "index": lambda x: ops.index(x, [0]),
    "grid_sample": lambda x: ops.grid_sample(x[None, None], x[None, None]),
    "softmax": lambda x: ops.softmax(x, 0),
    "layer_norm": lambda x: ops.layer_norm(x, [2]),
    "contiguous": ops.contiguous,
    "interpolate": lambda x: ops.interpolate(x[None, None], 3),
    "topk": lambda x: ops.topk(x, 1),
    "index_add": lambda x: ops.index_add(x, 0, torch.arange(2, device=x.device), x),
}


@pytest.mark.parametrize("name", NEXT_CALLS)
def test_the_next_call_of_any_feature_raises_and_changes_nothing(device, name):
    x = torch.ones(2, 2, device=device)
    check([1, 12, 3, 4], device)
    synchronize(device)
    with pytest.raises(IndexError, match="first has no 12"):
        NEXT_CALLS[name](x)
    assert x.tolist() == [[1, 1], [1, 1]]
