from unittest import mock

import torch

from flatout.sparse_coding import FistaSolver, api, fista


def solve(features, atoms, settings):
    from flatout.sparse_coding.solvers import tiled

    # No kernel runs, so there are no gaps to act on.
    with (
        mock.patch.object(api, "_warn_of_unconverged_rows"),
        mock.patch.object(
            tiled.Workspace, "_drop_finished_rows", lambda self, origins: len(origins)
        ),
    ):
        fista(torch.empty(512, features), torch.zeros(features, atoms), 0.1, 1, step=1, **settings)


def products(kernels):
    names = ("residual_kernel", "step_kernel", "resident_kernel", "solve_kernel")
    return [kernel for kernel in kernels if kernel.name in names]


def test_ahead_of_time_the_hot_kernels_use_tensor_cores_and_do_not_spill(compile_ahead):
    for features, atoms, precision, count in [
        (768, 3072, "high", 1),
        (768, 2304, "high", 1),  # The members' shares of the residual need a mask.
        (768, 3072, "highest", 2),
        (768, 768, "highest", 1),
        (64, 256, "high", 1),
    ]:
        kernels = products(compile_ahead(solve, features, atoms, {"precision": precision}))
        assert len(kernels) == count
        assert all(kernel.uses_tensor_cores for kernel in kernels)
        # With Triton 3.9 the on-chip kernel is a few registers short.
        assert sum(kernel.spilled_bytes for kernel in kernels) <= (64 if atoms == 256 else 0)


def solve_twice():
    solver = FistaSolver(torch.zeros(768, 3072))
    for _ in range(2):
        solver(torch.empty(512, 768), 0.1, 1)


def test_ahead_of_time_the_step_size_uses_tensor_cores(compile_ahead):
    kernels = compile_ahead(solve_twice)
    assert "step_size_kernel" in {kernel.name for kernel in kernels}
    grams = [kernel for kernel in kernels if kernel.name == "gram_kernel"]
    assert [(each.uses_tensor_cores, each.spilled_bytes) for each in grams] == [(True, 0)] * 2


def test_ahead_of_time_the_certificate_compiles(compile_ahead):
    tiled = {kernel.name for kernel in compile_ahead(solve, 768, 1536, {"tol": 1e-3})}
    assert {"certify_kernel", "restart_kernel", "accurate_product_kernel"} <= tiled
    (on_chip,) = products(compile_ahead(solve, 64, 128, {"tol": 1e-3}))  # The README's call.
    assert on_chip.uses_tensor_cores


def fill_the_chip():
    """The largest dictionary that this card solves on chip, with the options that need most."""
    from flatout.sparse_coding.solvers.operands import choose_layout

    cpu = torch.device("cpu")
    fitting = [2**n for n in range(6, 12) if choose_layout(64, 2**n, cpu).form == "on chip"]
    atoms = max(fitting, default=64)
    solve(64, atoms, {"precision": "highest", "init": torch.empty(512, atoms), "l2": 1.0})


def test_ahead_of_time_a_dictionary_that_is_put_on_chip_fits(compile_ahead):
    assert [kernel.name for kernel in products(compile_ahead(fill_the_chip))] == ["solve_kernel"]
