"""Watching launches, and choosing their settings."""

import contextlib
from unittest import mock

import flatout
from flatout.runtime import tuning
from flatout.runtime.compiling import rehearsing
from flatout.runtime.launch import Launch


@contextlib.contextmanager
def launching_through(function):
    """Every launch becomes `function(launch, *arguments)`."""

    def call(launch, *arguments, grid=None):
        function(launch, *arguments)

    def run(launch, tensors, *values, programs=None):
        function(launch, *tensors, *values)

    with mock.patch.multiple(Launch, __call__=call, run=run):
        yield


@contextlib.contextmanager
def counted_launches():
    """A list of the launches that would have run. None does."""
    launched = []
    with launching_through(lambda launch, *_: rehearsing() or launched.append(launch)):
        yield launched


def every_setting(device):
    from flatout.bench.suites.tuning import sweeps

    with flatout.backend("triton"):
        return [sweep.setting for sweep in sweeps(device)]


def pin_choice(number, device):
    """Give each setting its choice of this number, counting round, until `tuning.pin(None)`."""
    from flatout.bench.suites.tuning import start_afresh

    chosen = {x.name: x.choices[number % len(x.choices)] for x in every_setting(device)}
    start_afresh(device, {name: tuning.stored(choice) for name, choice in chosen.items()})
