"""Every private name of torch and Triton that Flatout uses. ruff bans them everywhere else.

Each has no public form, or one that costs as much as a launch. If a release drops one, importing
still works, and the call that needs it raises `UnsupportedVersionError`.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


class UnsupportedVersionError(RuntimeError):
    """The installed torch or Triton lacks something that this call needs."""


def _unsupported(package: str, name: str) -> UnsupportedVersionError:
    version = importlib.metadata.version(package)
    return UnsupportedVersionError(
        f"this part of Flatout needs {name}, which {package} {version} lacks; "
        f"upgrade Flatout, or install an earlier {package}"
    )


def _find(name: str) -> Any:
    """The object itself, so that a call costs nothing more; or else a stand-in that raises."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):

        class Missing:
            def __new__(cls, *_: Any, **__: Any) -> Any:
                raise _unsupported("torch", name.replace(":", "."))

        return Missing


def _reader(module: str, variable: str) -> Callable[[], Any]:
    """Reads a module's variable, for less than a Python function would cost."""
    found = _find(f"{module}:{variable}")
    return found if isinstance(found, type) else functools.partial(getattr, _find(module), variable)


def _from(package: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For functions that read private attributes, or import what is slow to load."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                raise _unsupported(package, error.name or str(error)) from error

        return guarded

    return decorate


# Launching.

raw_stream = _find("torch._C:_cuda_getCurrentRawStream")  # The public one builds an object.
spin_for_cycles = _find("torch.cuda:_sleep")
end_allocating_to_pool = _find("torch._C:_cuda_endAllocateToPool")
empty_strided_on_current_card = _find("torch._C._dynamo.guards:_empty_strided_cuda")


def inductor_launcher() -> Callable[..., None] | None:
    """The C++ launcher of compiled kernels, in the builds that have one."""
    return getattr(getattr(torch._C, "_StaticCudaLauncher", None), "_launch_kernel", None)


@_from("triton")
def load_kernel(compiled: Any) -> tuple[Callable[..., None], int, tuple[Any, ...]]:
    """Triton's launcher, the kernel's handle, and what goes between that and its arguments."""
    run = compiled.run  # Loads the binary, which sets `function`.
    return run, compiled.function, (compiled.packed_metadata, None, None, None)  # No hooks.


@_from("triton")
def load_binary(compiled: Any, device: int) -> int:
    """The kernel's handle alone, loaded for good. Triton 3.6 would run gcc for a launcher too."""
    from triton.runtime import driver

    binary = (compiled.name, compiled.kernel, compiled.metadata.shared)
    return driver.active.utils.load_binary(*binary, device)[1]


@_from("triton")
def kernel_defaults(kernel: Any) -> dict[str, Any]:
    """A kernel's parameters, in order, with their defaults."""
    return {parameter.name: parameter.default for parameter in kernel.params}


@_from("triton")
def kernel_interface(compiled: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The types of a compiled kernel's parameters, and its launch settings."""
    return tuple(compiled.src.signature.values()), compiled.metadata._asdict()


# Triton's cache.


@_from("triton")
def replace_compiler(kernel: Any, compiler: Callable[..., Any]) -> None:
    """Have one kernel call `compiler` in place of `triton.compile`."""
    from triton.runtime import driver

    kernel.device_caches[driver.active.get_current_device()]  # Its first use resets the compiler.
    kernel.compile = compiler


@_from("triton")
def kernel_identity(source: Any, target: Any, options: dict[str, Any], **_: Any) -> str:
    """All that tells compiled kernels apart, except for Triton's own files."""
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.compiler import make_backend

    backend = make_backend(target)
    hashes = (source.hash(), backend.hash(), backend.parse_options(options).hash())
    return f"{hashes} {sorted(get_cache_invalidating_env_vars().items())}"


@_from("triton")
def find_kernel(source: Any, key: str) -> Any:
    """The kernel that was entered under `key`, if its files are still there and may be used."""
    from triton import knobs
    from triton.compiler import CompiledKernel

    watchers = (knobs.compilation.listener, knobs.runtime.add_stages_inspection_hook)
    if knobs.compilation.always_compile or any(watchers):
        return None
    files = triton_cache(key).get_group("kernel") or {}
    if not {".json", ".cubin"} <= {Path(name).suffix for name in files}:
        return None
    compiled = CompiledKernel(source, files, key)
    compiled.hash = compiled.metadata.hash
    return compiled


@_from("triton")
def enter_kernel(compiled: Any, key: str) -> None:
    triton_cache(key).put_group("kernel", compiled.metadata_group)


@_from("triton")
def triton_cache(key: str) -> Any:
    """The folder in Triton's cache for a hexadecimal `key`, with its `get_file` and `put`."""
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(key)


# Tensors.

_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")
tensor_impl_address = _find("torch._C:TensorBase._cdata.__get__")
tensor_version = _find("torch._C:TensorBase._version.__get__")
uncoalesced_values = _find("torch:Tensor._values")
without_torch_function = _find("torch._C:_disabled_torch_function_impl")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
set_grad = _find("torch._C:TensorBase.grad.__set__")

foreach_abs_ = _find("torch:_foreach_abs_")
foreach_add_ = _find("torch:_foreach_add_")
foreach_copy_ = _find("torch:_foreach_copy_")
foreach_div_ = _find("torch:_foreach_div_")
foreach_mul_ = _find("torch:_foreach_mul_")
foreach_norm = _find("torch:_foreach_norm")


def tensor_guard(tensors: Sequence[Tensor | None]) -> Callable[..., bool]:
    """A check, in one C++ call, that others have these types, layouts and dispatch state."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@contextlib.contextmanager
def junk_in_new_cpu_tensors() -> Iterator[None]:
    """Has the CPU's allocator fill all that it hands out, in the builds that export this flag.

    Deterministic mode would too, but it also changes which kernels run.
    """
    flag = ctypes.c_bool()
    with contextlib.suppress(ValueError):
        library = ctypes.CDLL(torch._C.__file__)
        flag = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    earlier, flag.value = flag.value, True
    try:
        yield
    finally:
        flag.value = earlier


# Dispatch and autograd.

DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
is_autocasting = _find("torch._C:_is_any_autocast_enabled")
is_in_functorch = _find("torch._C:_are_functorch_transforms_active")
has_aten_kernel = _find("torch._C:_dispatch_has_computed_kernel_for_dispatch_key")
running_backward_node = _find("torch._C:_current_autograd_node")
backward_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph")
call_after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
_has_storage = _find("torch._C:_has_storage")
_is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_is_jit_tracing = _find("torch._C:_is_tracing")
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
forward_ad_level = _reader("torch.autograd.forward_ad", "_current_level")  # -1 outside it.
# The public property costs six times as much, on every float32 product.
float32_precision = functools.partial(
    _find("torch._C:_get_fp32_precision_getter"), "cuda", "matmul"
)


def is_intercepted(tensor: Tensor, own_modes: int) -> bool:
    """Whether a mode, a transform or a trace must see the ops on `tensor`, or it has no memory."""
    return bool(
        not _has_storage(tensor)  # As the batched gradients of a vectorized Jacobian.
        or _is_zero_tensor(tensor)
        or _dispatch_modes() > own_modes
        or is_in_functorch()
        or _is_jit_tracing()
        or forward_ad_level() >= 0
    )


def apply_without_functorch(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less its preparation for functorch, which costs as much as a launch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@_from("torch")
def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """A module's parameters by name, without the walk of `named_parameters`."""
    return module._parameters


@_from("torch")
def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


@_from("torch")
def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


@_from("torch")
def unregister(library: torch.library.Library) -> None:
    """Take a library's kernels out of the dispatcher now, and not when it is collected."""
    library._destroy()


@_from("torch")
def forget_dispatch(overload: str) -> None:
    """Compilers remember which key has an ATen overload's kernel, and crash if it has gone."""
    name, _, variant = overload.partition(".")
    getattr(getattr(torch.ops.aten, name), variant or "default")._dispatch_cache.clear()


# Optimizers.

unscale_and_check_ = _find("torch:_amp_foreach_non_finite_check_and_unscale_")
_optimizers = _find("torch.optim.optimizer")
idle_step_hooks: list[Callable[..., None]] = []  # Those that ignore Flatout's own optimizers.


@_from("torch")
def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler waits for `optimizer.step`."""
    for_all = _optimizers._global_optimizer_pre_hooks
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or (for_all and any(hook not in idle_step_hooks for hook in for_all.values()))
        or _optimizers._global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


@_from("torch")
def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """What is to be called before `load_state_dict`, and after it."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


@_from("torch")
def overflow_flags(scaler: torch.amp.GradScaler, optimizer: object) -> dict[torch.device, Tensor]:
    """Where `scaler.update()` looks to learn whether `optimizer` saw an overflow."""
    return scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]


# Distributed.

local_shard = operator.attrgetter("_local_tensor")  # `DTensor.to_local` goes through autograd.


@_from("torch")
def shard_corner(sharded: Any) -> tuple[int, ...]:
    """The index, in the whole DTensor, of this rank's first element."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

    return locate(sharded.shape, sharded.device_mesh, sharded.placements)[1]


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False) or is_fsdp1_flat_parameter(param)


def is_fsdp1_flat_parameter(param: Tensor) -> bool:
    return hasattr(param, "_is_flat_param")


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


@_from("torch")
def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass this is, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


@_from("torch")
def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


# torch.compile.


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def hidden_from_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """For what torch calls back, perhaps in a part of a compiled function that runs eagerly.

    Unlike `torch.compiler.disable` it imports nothing, and adds nothing to a call.
    """
    frames = _find("torch._C._dynamo:eval_frame")
    with contextlib.suppress(AttributeError):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_when_traced(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_from("torch")
def is_changed_in_trace(value: object) -> bool:
    """Whether the code that Dynamo is tracing has written to `value`, which shows only later."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    return value in effects and effects.is_modified(effects[value])


def keep_in_order(op: Any) -> None:
    """Have compiled graphs keep the calls of a custom op that returns nothing, in their order."""
    ordered = _find("torch._library.effects:EffectType.ORDERED")
    if isinstance(ordered, type):
        op.register_fake(ordered)  # The stand-in, which raises when the op is traced.
    else:
        op.register_effect(ordered)


@_from("torch")
def compiled_graph_count() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


@_from("torch")
def inductor_passes() -> tuple[Any, Any]:
    """Inductor's `config`, and its module of base classes for custom passes."""
    from torch._inductor import config, custom_graph_pass

    return config, custom_graph_pass


@contextlib.contextmanager
def python_dispatcher() -> Iterator[None]:
    """Inside it, ops on fake tensors keep symbolic sizes."""
    with _find("torch._dispatch.python:enable_python_dispatcher")():
        yield


def unsafe_view_op() -> Any:
    """The reshape that traced graphs have after a product. None if there is no such op."""
    return getattr(getattr(torch.ops.aten, "_unsafe_view", None), "default", None)


# Working beneath a program.

when_cuda_starts = _find("torch.cuda:_lazy_call")  # At once, if it has.
# Given False, it returns the pair that is in force, or None.
saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")
call_with_hooks = _find("torch.nn:Module._call_impl")
# If a module has this attribute, calling the module calls it instead. Copies and pickles drop it.
MODULE_CALL = "_compiled_call_impl"
# An optimizer's `step` has this method list a group's tensors, and then updates what is listed.
GROUP_LISTER = "_init_group"
_frame_callback = _find("torch._C._dynamo.eval_frame:get_eval_frame_callback")


def is_under_dynamo() -> bool:
    """Whether this is being traced, or runs in a compiled function that would trace its callees."""
    return torch.compiler.is_compiling() or bool(_frame_callback())


@_from("torch")
def borrowed_memory(address: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector over `size` bytes, which does not keep them from being freed."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def clipping_cell() -> Any:
    """Holds the function that torch's `clip_grad_norm_` wraps, under whatever name it is called."""
    wrapper: Any = torch.nn.utils.clip_grad_norm_
    if wrapper.__code__.co_freevars != ("func",):
        raise _unsupported("torch", "a wrapped clip_grad_norm_")
    return wrapper.__closure__[0]


@_from("torch")
def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    from torch._dynamo import OptimizedModule

    return isinstance(module, OptimizedModule)


@_from("torch")
def swap_dynamo_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns those that it replaces. `config.patch` is dearer: it defines a class each time."""
    config = torch._dynamo.config
    earlier = {name: getattr(config, name) for name in settings}
    for name, value in settings.items():
        setattr(config, name, value)
    return earlier


@_from("torch")
def compile_both_passes(graph: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """What Inductor makes of a Dynamo graph, or the exception. Its backward cannot fail later."""
    from torch._dynamo.exc import RestartAnalysis
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    try:
        with config.patch(force_non_lazy_backward_lowering=True):
            return compile_fx(graph, inputs, config_patches=options)
    except RestartAnalysis:
        raise
    except Exception as error:
        return error
