"""The part that gives a model's regions to `torch.compile`, and takes back what goes badly."""

import functools
import itertools
import types
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from flatout.acceleration.account import Account
from flatout.acceleration.modules import is_compiled_by_program, redirect, watching_roots
from flatout.acceleration.regions import find_regions, kind_of
from flatout.runtime import private

# Training and evaluating, each with a first shape and then with any, need four.
_MOST_COMPILES_OF_A_MODULE = 6
# With its gradient, compiled resizing takes 3 to 9 times as long as Flatout's.
_RESIZING = ("interpolate", "upsample_")
_numbers = itertools.count()


class Compiler:
    def __init__(self, account: Account, *, pads: bool) -> None:
        self._account = account
        self._pads = pads
        self._regions: dict[Hashable, _Region] = {}
        self._models = WeakIdKeyDictionary()  # Those seen since compiling was last switched on.
        self._undo: ExitStack | None = None
        self._hidden_classes: set[type] = set()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with ExitStack() as self._undo:
            self._undo.enter_context(watching_roots(self._before_call))
            try:
                yield
            finally:
                for plan in filter(None, self._models.values()):
                    plan.withdraw()
                self._undo = None
                self._models.clear()
                self._hidden_classes.clear()

    def _before_call(self, model: nn.Module) -> None:
        if self._undo is not None and model not in self._models:
            self._models[model] = self._plan(model)

    def _plan(self, model: nn.Module) -> "_Plan | None":
        if next(model.parameters(), None) is None:  # Such as a loss.
            return None
        blocks, head, trunks = find_regions(model)
        if refusal := _why_not(model) or (None if blocks else "it has no repeated blocks"):
            self._account.left["compile", type(model).__name__, refusal] = 1
            return None
        on_gpu = next(model.parameters()).is_cuda
        routes = [(x, self._region(x, on_gpu, is_head=False)) for x in blocks]
        if head is not None:
            routes.append((head, self._region(head, on_gpu, is_head=True)))
            for trunk in trunks:
                self._hide_from_dynamo(type(trunk))
        return _Plan(model, routes)

    def _region(self, module: nn.Module, on_gpu: bool, *, is_head: bool) -> "_Region":
        if (key := (kind_of(module), on_gpu, is_head)) not in self._regions:
            name, pads = type(module).__name__, self._pads and on_gpu
            self._regions[key] = _Region(name, self._account, pads=pads, is_head=is_head)
        return self._regions[key]

    def _hide_from_dynamo(self, trunk: Any) -> None:
        """So that a head's graph has no blocks. An instance's attribute would be pickled."""
        assert self._undo is not None
        if trunk not in self._hidden_classes:
            self._hidden_classes.add(trunk)
            if "forward" in vars(trunk):
                self._undo.callback(setattr, trunk, "forward", vars(trunk)["forward"])
            else:
                self._undo.callback(delattr, trunk, "forward")
            trunk.forward = _untraced(trunk.forward)


@functools.cache  # The same object each time, or Dynamo would compile the head again.
def _untraced(forward: Any) -> Any:
    return torch.compiler.disable(forward)


def _why_not(model: nn.Module) -> str | None:
    for module in model.modules():
        if private.is_compiled_wrapper(module) or is_compiled_by_program(module):
            return "the program compiles it itself"
        if isinstance(module, nn.DataParallel | torch.jit.ScriptModule):
            return f"it holds a {type(module).__name__}"
    return None


class _Plan:
    """Runs one model's calls. Regions are taken back only between them."""

    def __init__(self, model: nn.Module, routes: list[tuple[nn.Module, "_Region"]]) -> None:
        self._model = weakref.ref(model)
        self._routes = [(weakref.ref(x), region) for x, region in routes if x is not model]
        self._own_region = next((region for x, region in routes if x is model), None)
        self._regions = {region for _, region in routes}
        # Blocks that index a cache by their layer's number are each compiled for themselves.
        limit = 8 * len(routes)
        self._dynamo_settings = {
            "recompile_limit": limit,
            "accumulated_recompile_limit": limit,
            "suppress_errors": True,  # A frame that cannot be traced runs eagerly.
            "skip_nnmodule_hook_guards": False,  # Or hooks that are added later would not run.
        }
        self._connect()
        redirect(model, self._call)

    def withdraw(self) -> None:
        for reference in (self._model, *(reference for reference, _ in self._routes)):
            if (module := reference()) is not None:
                redirect(module, None)

    def _connect(self) -> None:
        self._regions = {region for region in self._regions if not region.failure}
        for reference, region in self._routes:
            if (module := reference()) is not None:
                redirect(module, region if region in self._regions else None)

    def _call(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if any(region.failure for region in self._regions):
            self._connect()
        region = self._own_region
        call = region if region in self._regions else private.call_with_hooks
        earlier = private.swap_dynamo_settings(self._dynamo_settings)
        try:
            return call(model, *args, **kwargs)
        finally:
            private.swap_dynamo_settings(earlier)


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return private.call_with_hooks(module, *args, **kwargs)


class _Region:
    """The compiled call of the modules of one kind."""

    def __init__(self, name: str, account: Account, *, pads: bool, is_head: bool) -> None:
        self.failure: str | None = None
        self._name = f"the head of {name}" if is_head else name
        self._account, self._pads, self._is_head = account, pads, is_head
        self._graphs = 0
        self._compiles: Counter[int] = Counter()  # The calls that had to compile, by module.
        # Dynamo keeps graphs, and which sizes it has seen vary, by a function's code and name.
        code = _call_module.__code__.replace(co_name=f"region_{next(_numbers)}")
        self._compiled = torch.compile(types.FunctionType(code, globals()), backend=self._backend)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        graphs = self._graphs
        result = self._compiled(module, *args, **kwargs)
        if self._graphs != graphs:
            self._compiles[id(module)] += 1
            if self._compiles[id(module)] > _MOST_COMPILES_OF_A_MODULE:
                self._fail("it kept recompiling")
        elif not graphs:
            self._fail("none of it could be traced")
        if not self.failure:
            self._account.replaced["compile", self._name] += 1
        return result

    def _backend(self, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        self._graphs += 1
        called = (getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        if self._is_head and any(name.startswith(_RESIZING) for name in called):
            self._fail("it resizes images, which Flatout's kernels do faster")
        if self.failure:
            return graph.forward
        options = {}
        if self._pads:
            from flatout.padding import compile_options

            options = compile_options()
        compiled = private.compile_both_passes(graph, inputs, options)
        if isinstance(compiled, Exception):
            cause = next(iter(str(compiled).strip().splitlines()), "")[:200]
            self._fail(f"compiling failed with {type(compiled).__name__}: {cause}")
            return graph.forward
        return compiled

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._account.left["compile", self._name, reason] = 1
