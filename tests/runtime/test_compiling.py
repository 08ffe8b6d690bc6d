"""Rehearsals, and the second entry in Triton's cache, for kernels that are really compiled."""

import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import flatout
from flatout import optim
from flatout.embedding import TTEmbeddingBag
from flatout.runtime import compiling
from flatout.runtime.compiling import rehearsal, rehearsing
from flatout.runtime.launch import Launch
from support.launches import launching_through


@triton.jit
def fill_kernel(target_ptr, VALUE: tl.constexpr):
    tl.static_assert(VALUE >= 0)
    tl.store(target_ptr, VALUE)


def compile_fill(value, **options):
    return Launch(fill_kernel, VALUE=value, **options).compile(torch.empty(1))


def as_a_new_process():
    fill_kernel.device_caches.clear()


def in_an_empty_cache(program):
    def run():
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            as_a_new_process()
            with mock.patch.object(triton, "compile", wraps=triton.compile) as compiler:
                program(compiler)

    run.__name__ = program.__name__
    return run


@in_an_empty_cache
def rehearse_two_kernels(compiler):
    both_have_begun = threading.Barrier(2, timeout=60)
    compiler.side_effect = lambda *_, **__: (both_have_begun.wait(), mock.DEFAULT)[1]
    with mock.patch("os.cpu_count", return_value=2), rehearsal():
        assert [compile_fill(value) for value in (1, 2, 1)][:2] == [None, None]
    assert not both_have_begun.broken
    assert compile_fill(1).hash != compile_fill(2).hash
    assert compiler.call_count == 2


@in_an_empty_cache
def rehearse_a_bad_kernel(compiler):
    with rehearsal():
        compile_fill(-1)
    with pytest.raises(triton.CompilationError):
        compile_fill(-1)


@in_an_empty_cache
def find_a_kernel_again(compiler):
    def compiles_again(*arguments, **options):
        as_a_new_process()
        before = compiler.call_count
        compile_fill(*arguments, **options)
        return compiler.call_count > before

    first = compile_fill(1)
    assert not compiles_again(1)
    again = compile_fill(1)
    assert again is not first
    assert (again.hash, again.kernel, again.metadata) == (first.hash, first.kernel, first.metadata)

    assert compiles_again(2)
    assert compiles_again(1, num_warps=2)
    with mock.patch.dict("os.environ", DISABLE_LLVM_OPT="1"):
        assert compiles_again(1)
    with mock.patch.object(compiling, "_installation", return_value="another"):
        assert compiles_again(1)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        assert compiles_again(1)
    Path(first.metadata_group["fill_kernel.json"]).unlink()
    assert compiles_again(1)


@pytest.mark.parametrize(
    "program", [rehearse_two_kernels, rehearse_a_bad_kernel, find_a_kernel_again]
)
def test_with_the_real_compiler(program, compile_ahead):
    with mock.patch("inspect.getfile", return_value=__file__):
        compile_ahead.run(program)


def test_a_rewritten_file_of_tritons_makes_another_installation(tmp_path, monkeypatch):
    monkeypatch.setattr(triton, "__file__", str(tmp_path / "__init__.py"))
    seen = set()
    for name in ("_C/libtriton.so", "backends/nvidia/compiler.py", "language/core.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        for content in ("a", "bb"):
            (tmp_path / name).write_text(content)
            seen.add(compiling._installation.__wrapped__())
    assert len(seen) == 6


def test_a_rehearsed_launch_does_not_run(device):
    target, launch = torch.zeros(1, device=device), Launch(fill_kernel, VALUE=7)
    for _ in range(2):  # Before the launch is loaded, and after.
        with rehearsal():
            launch(target)
            launch.run((target,))
        assert target.item() == 0
        launch.run((target,))
        launch(target)
        assert target.item() == 7
        target.zero_()


def step(name, **options):
    def run(device):
        params = [torch.ones(32, 48, device=device, requires_grad=True)]
        params[0].grad = torch.ones_like(params[0])
        getattr(optim, name)(params, **options).step()

    return run


def look_up(width, cores=3, **options):
    def run(device):
        bag = TTEmbeddingBag(777, width, [4] * (cores - 1), device=device, **options)
        bag(torch.zeros(2, 3, dtype=torch.int64, device=device)).sum().backward()

    return run


FIRST_CALLS = {
    "adamw": step("AdamW"),
    "clipped": step("AdamW", max_grad_norm=1.0, caution=True),
    "muon": step("Muon", max_grad_norm=1.0),
    "gradients": look_up(24),
    "adagrad": look_up(40, fused_optimizer="adagrad", dtype=torch.bfloat16),
    "four cores": look_up(48, cores=4, fused_optimizer="sgd"),
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_a_first_call_rehearses_just_the_launches_that_it_makes(name, device):
    rehearsed, made = [], []

    def note(launch, *arguments):
        kinds = [getattr(each, "dtype", type(each)) for each in arguments]
        (rehearsed if rehearsing() else made).append((launch._kernel, launch._fixed, kinds))

    with flatout.backend("triton"), launching_through(note):
        FIRST_CALLS[name](device)
    assert len(made) > 1
    assert rehearsed == made
