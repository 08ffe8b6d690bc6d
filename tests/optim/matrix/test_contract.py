import functools

import pytest
import torch

from flatout import optim
from flatout.compat import heavyball
from support import optim_contract
from support.matrix_problems import MUONS, NEWER_MUONS, NEWER_SOAPS, PSGDS, SOAPS
from support.optim_contract import OptimizerContract, state_of


def classes(names):
    return [
        pytest.param(getattr(library, name), id=prefix + name)
        for library, prefix in ((optim, ""), (heavyball, "heavyball."))
        for name in names
        if library is optim or name not in NEWER_MUONS + NEWER_SOAPS
    ]


class MatrixContract(OptimizerContract):
    idle_steps = 40  # test_preconditioners.py has longer pauses.
    storages = (
        *OptimizerContract.storages[:2],
        (torch.bfloat16, {"param_ecc": "bf16+8", "ecc": "bf16+8"}),
    )

    def test_kernels_agree_with_the_reference(self, make, device):
        if device.type != "cuda" and make.func not in (optim.Muon, optim.SOAP, optim.PSGDKron):
            pytest.skip("too slow in the interpreter")
        super().test_kernels_agree_with_the_reference(make, device)


class TestMuonFamily(MatrixContract):
    shapes = ((12, 8), (8, 8), (6, 4, 3, 3), (1, 1))
    tolerance = 2e-2

    @pytest.fixture(params=classes([*MUONS, "NorMuon", "Dion", "HyperBallMuon"]))
    def make(self, request):
        return functools.partial(request.param, lr=0.1, weight_decay=0, matrix_view="flatten")


class TestPreconditioned(MatrixContract):
    # Where a first Gram matrix is singular, part of SOAP's basis is arbitrary.
    shapes = ((8, 8), (8,), (6, 2, 3, 1), ())
    tolerance = 2e-3
    convergence_steps = 60

    @pytest.fixture(params=classes([*SOAPS, *NEWER_SOAPS, *PSGDS]))
    def make(self, request):
        return functools.partial(request.param, lr=0.2)


class TestSOAPMuon(MatrixContract):
    shapes, tolerance = TestPreconditioned.shapes, TestMuonFamily.tolerance

    @pytest.fixture
    def make(self):
        settings = {"lr": 0.3, "weight_decay": 0, "precondition_frequency": 2}
        return functools.partial(optim.SOAPMuon, **settings, matrix_view="flatten")

    def test_converges(self, make, device):
        """At the default frequency. Without noise, the formulas stall in bases that keep up."""
        super().test_converges(functools.partial(make, precondition_frequency=10), device)


def split(params, lr=0.2, **options):
    """SOAP for the first parameter or group, and AdamW for the others."""
    specs = [
        {"params": params[:1], "optimizer": optim.SOAP},
        {"params": params[1:], "optimizer": optim.AdamW},
    ]
    return optim.SplitOpt([{**spec, "lr": lr, **options} for spec in specs])


class SAMOnGivenGradients(optim.SAMWrapper):
    """Without a closure, it takes the loss to be linear, with the gradients that are there."""

    def step(self, closure=None):
        grads = {param: param.grad for group in self.param_groups for param in group["params"]}

        def linear():
            for param, grad in grads.items():
                param.grad = None if grad is None else grad.clone()

        return super().step(closure or linear)


def sam(params, lr=0.2, **options):
    return SAMOnGivenGradients(params, functools.partial(optim.AdamW, lr=lr, **options))


class TestWrappers(MatrixContract):
    shapes, tolerance = TestPreconditioned.shapes, TestPreconditioned.tolerance

    @pytest.fixture(params=[split, sam])
    def make(self, request, monkeypatch):
        def states_of(wrapper):
            return [state_of(optimizer) for optimizer in wrapper.optimizers]

        monkeypatch.setattr(optim_contract, "state_of", states_of)
        return functools.partial(request.param)
