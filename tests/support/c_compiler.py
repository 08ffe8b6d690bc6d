"""For testing the CPU's loops in C. The suite builds hundreds, so it optimises them little."""

import contextlib
from unittest import mock

import pytest
import torch

import flatout
from flatout.runtime import native

AS_SHIPPED = native._FAST


@pytest.fixture(params=["reference", "triton", *["auto"] * (not torch.cuda.is_available())])
def backend(request):
    """Runs the test on every path, for a feature that has the loops as a third."""
    with flatout.backend(request.param):
        yield request.param


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def build_quickly():
    native._FAST = ["-O1"]


@contextlib.contextmanager
def building_with(flags):
    """What is built inside the block is built anew, and forgotten after it."""
    build, why_no_builds = (x.__wrapped__ for x in (native.build, native.why_no_builds))
    fresh = {"build": native.cached(build), "why_no_builds": native.cached(why_no_builds)}
    with mock.patch.multiple(native, _FAST=flags, **fresh):
        yield
