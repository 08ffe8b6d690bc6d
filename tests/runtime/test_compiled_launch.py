"""What `Launch` would hand to the driver, for kernels that are really compiled. Needs no GPU."""

import ctypes
import itertools
import re
import shutil
import struct
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from flatout.runtime import helper, private
from flatout.runtime.launch import Launch, _handles

STREAM = 77
_POINTER = ctypes.c_void_p
_LAUNCH_KERNEL = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, *[ctypes.c_uint] * 7, _POINTER, ctypes.POINTER(_POINTER), _POINTER
)
_PTX_BITS = {"O": "64", "l": "64", "i": "32", "f": "32"}


@triton.jit
def axpy_kernel(x_ptr, absent_ptr, y_ptr, factor, length, sizes, BLOCK: tl.constexpr = 128):
    offsets = tl.arange(0, BLOCK) * sizes[0] + sizes[1]
    tl.store(y_ptr + offsets, tl.load(x_ptr + offsets, offsets < length) * factor, offsets < length)


class Driver:
    """Stands in for the launchers. A kernel's handle is the compiled kernel, or its `id`."""

    def __init__(self, native=None):
        self._native = native

    def _launch_kernel(self, *arguments):
        *settings, words, _ = arguments
        self.cuda.append((*settings, [ctypes.string_at(words[at], 8) for at in range(5)]))
        return self.status

    def __enter__(self):
        self.triton, self.inductor, self.cuda, self.status = mock.Mock(), mock.Mock(), [], 0
        self._callback = _LAUNCH_KERNEL(self._launch_kernel)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._patches = [
            mock.patch.multiple(
                private,
                raw_stream=lambda _: STREAM,
                load_kernel=lambda compiled: (self.triton, compiled, ("metadata",)),
                load_binary=lambda compiled, device: id(compiled),
                inductor_launcher=lambda: self.inductor,
            ),
            mock.patch("flatout.runtime.launch._driver_launcher", return_value=address),
            mock.patch.multiple(helper, loaded=self._native, request=mock.Mock()),
            mock.patch.dict(_handles, clear=True),
            mock.patch.multiple(torch.cuda, current_device=lambda: -1, device=mock.MagicMock()),
        ]
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *exception):
        for patch in self._patches:
            patch.stop()


def launch_every_kind_of_argument():
    launch, storage = Launch(axpy_kernel, (3, 2), sizes=(1, 5)), torch.empty(64)
    tensors = [storage, storage[1:], storage[4:], storage.half()]
    with Driver() as driver:
        for x, length in itertools.product(tensors, [7, 1, 32, 9, 2**31 + 3, -(2**31)]):
            launch(x, None, storage, 0.5, length)
            sent = driver.triton.call_args.args
            assert sent[:4] == (3, 2, 1, STREAM)
            assert sent[4] is launch.compile(x, None, storage, 0.5, length), "another's kernel"
            addresses = (x.data_ptr(), None, storage.data_ptr())
            assert sent[5:] == ("metadata", *addresses, 0.5, length, (1, 5), 128)
        with mock.patch.object(Launch, "compile", side_effect=AssertionError("bound again")):
            launch(storage[8:], None, storage, 2.0, 11, grid=(9,))
        assert driver.triton.call_args.args[:3] == (9, 1, 1)


def repeat_a_vouched_for_call():
    launch = Launch(axpy_kernel, (3,), length=2**40, sizes=(1, 5), num_warps=2)
    x, y = torch.empty(64), torch.empty(64)
    with Driver() as driver:
        launch.run((x, None, y), 0.5)
        launch.run((y[4:], None, x), 2.0, programs=8)
        launch.run((y[1:], None, x), 2.0)
    compiled = launch.compile(x, None, y, 0.5)
    assert driver.triton.call_args.args[4] is launch.compile(y[1:], None, x, 2.0) is not compiled
    assert (driver.triton.call_count, driver.inductor.call_count) == (1, 2)
    handle, *settings, codes, parameters, stream = driver.inductor.call_args.args
    assert handle == id(compiled)
    assert (settings, stream) == ([8, 1, 1, 2, compiled.metadata.shared], STREAM)
    # Triton has made constants of the absent pointer and of the size that is 1.
    assert parameters[:5] == (y[4:].data_ptr(), x.data_ptr(), 2.0, 2**40, 5)
    assert set(parameters[5:]) <= {None}
    declared = re.findall(r"\.param \.[a-z](\d+) ", compiled.asm["ptx"])
    assert [_PTX_BITS[code] for code in codes] == declared
    assert len(parameters) == len(declared)


def launch_through_the_helper():
    helper.request().join()
    launch = Launch(axpy_kernel, (3,), length=2**40, sizes=(1, -5), num_warps=2)
    x, y = torch.empty(64), torch.empty(64)
    compiled = launch.compile(x, None, y, 0.5)
    with Driver(helper.loaded) as driver:
        launch.run((x, None, y), 0.5)
        launch.run([y[4:], None, x], 2.5, programs=8)
        assert not driver.inductor.called
        launch.run((y[1:], None, x), 2.0)
        assert (len(driver.cuda), driver.triton.call_count) == (2, 1)
        driver.status = 201  # A thread without a context, which Inductor's launcher gives one.
        launch.run((x, None, y), 0.5)
        assert driver.inductor.call_count == 1
    *settings, words = driver.cuda[1]
    assert settings == [id(compiled), 8, 1, 1, 64, 1, 1, compiled.metadata.shared, STREAM]
    values = [struct.unpack_from(code, word)[0] for code, word in zip("QQfqi", words, strict=True)]
    assert values == [y[4:].data_ptr(), x.data_ptr(), 2.5, 2**40, -5]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_helper_hands_the_driver_the_same(compile_ahead):
    compile_ahead.run(launch_through_the_helper)


def test_each_call_gets_the_kernel_that_triton_would_choose(compile_ahead):
    compile_ahead.run(launch_every_kind_of_argument)


def test_the_fast_launcher_gets_the_parameters_that_the_kernel_declares(compile_ahead):
    compile_ahead.run(repeat_a_vouched_for_call)
