"""Tapes: the allocations and launches of a call, recorded once and then played from C++.

What a call does depends on its tensors' layouts and its other arguments, and not on what the
tensors hold. So the second call of each kind is recorded, and later ones never enter Python, nor
does their backward pass. A call that does anything else, such as one of torch's ops, gets no tape.

The C++ takes half a minute to build, once for each machine and torch. Without it every call runs in
Python, and gives the same bits.
"""

import atexit
import ctypes
import functools
import threading
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from flatout.runtime.backend import OVERRIDES, triton_installed
from flatout.runtime.cache import forget_with_plans
from flatout.runtime.dispatch import RECORDER, EagerMode
from flatout.runtime.faults import is_fault_log
from flatout.runtime.native import build_against_torch, has_cxx_compiler
from flatout.runtime.private import hidden_from_dynamo, tensor_impl_address

T = TypeVar("T")
Request = tuple[object, tuple[Tensor, ...]]  # A place for a tape, and the tensors of its call.

_CALLS_BEFORE_BUILDING = 100  # A program with fewer has nothing to gain.
_PATIENCE_SECONDS = 60.0
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_NO_SLOT = -1


class Tape(NamedTuple):
    """As `struct Tape` in `tapes.cpp`. Bytes hold int64s, which but for the launches are slots."""

    buffers: list[Tensor]
    launches: bytes
    results: bytes
    package: Callable[[tuple[Any, ...]], Any] | None  # Makes one value of several results.
    sources: bytes = b""
    saved: bytes = b""
    differentiate: Callable[..., Any] | None = None


class Native(Protocol):
    """The functions of `tapes.cpp`."""

    def call(self, name: Hashable, function: Callable[..., Any] | None, /, *arguments: Any) -> Any:
        """`taped`. Without a function it only plays a tape that is there, or returns None."""

    def fill(self, entry: object, tape: Tape | bool, /) -> None:
        """In place of a tape, True keeps such calls in Python, and False has them declined."""

    def take_request(self) -> Request | None:
        """For a kernel behind a gate: whether to record this call."""

    def cache_clear(self) -> None: ...


loaded: Native | None = None
_calls = 0


def taped(name: Hashable, function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, from a tape if it has one. `name` tells it from other functions.

    The first argument is a tensor. A function that returns None for one call of a kind is taken
    to do so for all.
    """
    global _calls
    if loaded:
        return loaded.call(name, function, *arguments)
    _calls += arguments[0].is_cuda
    if _calls == _CALLS_BEFORE_BUILDING:
        _load_in_the_background()
    return function(*arguments)


@functools.cache
def are_expected() -> bool:
    """Whether calls will come to be played. Unlike `loaded`, this never changes."""
    return triton_installed() and has_cxx_compiler()


def is_wanted() -> bool:
    """Whether a call has run that could have had a tape. A benchmark then waits for `library`."""
    return _calls > 0 or loaded is not None


@functools.cache
def _load_in_the_background() -> None:
    thread = threading.Thread(target=library, name="flatout-tapes", daemon=True)
    thread.start()
    atexit.register(thread.join, _PATIENCE_SECONDS)  # Or short programs would never get it.


_building = threading.Lock()


def library() -> ctypes.PyDLL | None:
    """The C++ of tapes and gates, if it can be built. It is kept in Triton's cache."""
    with _building:
        return _library()


@functools.cache
def _library() -> ctypes.PyDLL | None:
    if not are_expected():
        return None
    files = (resources.files(__package__).joinpath(name) for name in ("tapes.cpp", "gates.cpp"))
    source = "".join(file.read_text("utf-8") for file in files)
    try:
        built = build_against_torch(source, "torch_cpu", "torch_python")
    except (OSError, RuntimeError):  # Python's headers are missing, say, or there is no cache.
        return None
    connect(built, _driver())
    return built


class _Host(ctypes.Structure):
    _fields_ = (
        ("driver", ctypes.c_void_p * 3),
        ("overrides", ctypes.POINTER(ctypes.c_int)),
        ("record", ctypes.py_object),
    )


def connect(built: ctypes.PyDLL, driver: Sequence[Any]) -> None:
    """`driver` has the C functions that launch, and that give the current context and stream."""
    global loaded
    addresses = (ctypes.c_void_p * 3)(*(ctypes.cast(each, ctypes.c_void_p) for each in driver))
    built.create_module.restype = ctypes.py_object
    loaded = built.create_module(ctypes.byref(_Host(addresses, ctypes.pointer(OVERRIDES), record)))
    forget_with_plans(loaded)


def _driver() -> Sequence[Any]:
    if not (torch.version.cuda and torch.cuda.device_count()):
        return ()
    cuda, torchs = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libtorch_cuda.so")
    return cuda.cuLaunchKernel, cuda.cuCtxGetCurrent, torchs.aoti_torch_get_current_cuda_stream


@hidden_from_dynamo
def record(request: Request, function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """Return `function(*arguments)`, and answer the request with what it did."""
    assert loaded is not None
    entry, tensors = request
    recorder = Recorder(tensors)
    token = RECORDER.set(recorder)
    try:
        with recorder:
            result = function(*arguments)
    finally:
        RECORDER.reset(token)
    loaded.fill(entry, result is not None and (recorder.tape(result) or True))
    return result


class Recorder(EagerMode):
    """Watches torch's ops, and is told of launches and of autograd functions."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._slots, self._given = list(tensors), len(tensors)
        # Each tensor that is known, with its slot. Holding it keeps its address from being reused.
        self._known = {tensor_impl_address(x): (slot, x) for slot, x in enumerate(tensors)}
        self._launches = array("q")
        self._passes: tuple[Any, ...] = ()
        self._is_playable = len({tensor.device for tensor in tensors}) == 1

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATORS:
            self._known[tensor_impl_address(result)] = (len(self._slots), result)
            self._slots.append(result)
        elif func.is_view and _is_view_of(result, args[0]):
            self._known[tensor_impl_address(result)] = (self._slot(args[0]), result)
        elif func.overloadpacket is not torch.ops.aten.result_type:
            self._is_playable = False
        return result

    def note_launch(self, settings: Sequence[int] | None, parameters: Sequence[Any]) -> None:
        """`settings` are the start of `struct Launch`, if C++ can make it. Numbers are words."""
        self._is_playable &= settings is not None
        words, slots = [], []
        for each in parameters:
            slot = _NO_SLOT
            if isinstance(each, Tensor):
                slot = _NO_SLOT if is_fault_log(each) else self._slot(each)
                each = each.data_ptr() - (0 if slot == _NO_SLOT else self._slots[slot].data_ptr())
            words.append(each)
            slots.append(slot)
        self._launches.extend([*(settings or ()), len(words), *words, *slots])

    def note_passes(
        self,
        inputs: Sequence[Any],
        result: Tensor,
        saved: Sequence[Tensor | None],
        differentiate: Callable[[Tensor, Sequence[Any], Sequence[bool]], Sequence[Any]],
    ) -> None:
        """`differentiate` takes a gradient, `saved`, and whether each input wants one."""
        self._is_playable &= not self._passes
        self._passes = (inputs, result, saved, differentiate)

    def tape(self, result: Any) -> Tape | None:
        results = [result] if isinstance(result, Tensor) else list(result)
        package: Any = None if isinstance(result, Tensor) else type(result)
        buffers = self._slots[self._given :]
        tape = Tape(buffers, self._launches.tobytes(), self._whole(results), package)
        if self._passes:
            inputs, output, saved, differentiate = self._passes
            sources = [each if isinstance(each, Tensor) else None for each in inputs]
            given = [tensor_impl_address(each) for each in self._slots[: self._given]]
            self._is_playable &= result is output and all(
                each is None or tensor_impl_address(each) in given for each in sources
            )
            tape = tape._replace(
                sources=self._whole(sources), saved=self._whole(saved), differentiate=differentiate
            )
        else:  # Any other autograd function would be lost.
            fresh = (x for x in results if x is not None and self._slot(x) >= self._given)
            self._is_playable &= not any(each.requires_grad for each in fresh)
        return tape if self._is_playable and self._launches else None

    def _slot(self, tensor: Tensor) -> int:
        slot, _ = self._known.get(tensor_impl_address(tensor), (_NO_SLOT, None))
        self._is_playable &= slot != _NO_SLOT
        return slot

    def _whole(self, tensors: Iterable[Tensor | None]) -> bytes:
        """The slots of tensors that leave the call, and so must be no mere part of theirs."""
        slots = array("q")
        for each in tensors:
            slots.append(_NO_SLOT if each is None else self._slot(each))
            if each is not None:
                self._is_playable &= _extent(each) == _extent(self._slots[slots[-1]])
        return slots.tobytes()


def _is_view_of(result: object, source: Tensor) -> bool:
    """Below autograd, `reshape` and its like arrive whole, and count as views even if they copy."""
    return isinstance(result, Tensor) and result.untyped_storage() is source.untyped_storage()


def _extent(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
