"""Lets tapes play without a GPU: a stand-in for CUDA's driver, which calls the interpreter."""

import contextlib
import ctypes
import importlib
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from flatout.runtime import tapes
from flatout.runtime.cache import forget_plans
from flatout.runtime.launch import Launch

backends = importlib.import_module("flatout.runtime.backend")
_recorded = []  # A launch's place here stands for its function's handle.


def _for_tape(launch, axes, arguments):
    _recorded.append((launch, [x.dtype if torch.is_tensor(x) else x for x in arguments]))
    return (len(_recorded), *axes, 32, 0), [x for x in arguments if torch.is_tensor(x)]


@CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(ctypes.c_int64)), c_void_p)
def _launch(function, x, y, z, _threads, _y, _z, _shared, _stream, parameters, _extra):
    launch, arguments = _recorded[function - 1]
    addresses = (parameters[place][0] for place in range(len(arguments)))
    tensors = [
        torch.frombuffer((ctypes.c_char * 8).from_address(next(addresses)), dtype=each)
        if isinstance(each, torch.dtype)
        else each
        for each in arguments
    ]
    launch._interpret((x, y, z), tensors)
    return 0


@CFUNCTYPE(c_int, POINTER(c_void_p))
def _get_context(context):
    context[0] = 1
    return 0


@CFUNCTYPE(c_int, c_int, POINTER(c_void_p))
def _get_stream(_device, stream):
    stream[0] = 0
    return 0


@contextlib.contextmanager
def playing_tapes():
    """Kernels run for tensors of any size, as in `backend("triton")`, which would stop tapes."""
    library = tapes.library()
    with contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        stack.enter_context(
            mock.patch.object(backends, "_environment_backend", return_value="triton")
        )
        if not torch.cuda.is_available():
            tapes.connect(library, (_launch, _get_context, _get_stream))
            unseen = _disable_current_modes()(Launch._interpret)  # It copies its tensors.
            stack.enter_context(mock.patch.multiple(Launch, _for_tape=_for_tape, _interpret=unseen))
        forget_plans()
        yield
