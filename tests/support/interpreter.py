"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses
import functools


def skip_overflow_checks():
    """The interpreter computes them, and drops them unread unless it is debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_language_once_a_launch():
    """At each call of a jit function it patches `triton.language`, which lasts the whole launch."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    @functools.cache
    def modules_seen_by(function):
        """Only these are patched for it. Triton's own functions see `tl.core`."""
        return frozenset(
            each for each in function.__globals__.values() if each is tl or each is tl.core
        )

    def patch_if_new(function):
        if (modules := modules_seen_by(function)) not in patched:
            patched.add(modules)
            return patch(function)
        return None

    def launch_unpatched(*arguments, **options):
        patched.clear()
        try:
            return launch(*arguments, **options)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_unpatched


def reduce_xor_in_numpy():
    """`tl.sort` is made of these, and the interpreter would take them an element at a time."""
    import numpy
    import triton.language as tl
    from triton.runtime.interpreter import ReduceOps

    reduce = ReduceOps.apply_impl

    def reduce_quickly(self, inputs):
        if self.combine_fn is not tl.standard._xor_combine:
            return reduce(self, inputs)
        result = numpy.bitwise_xor.reduce(inputs[0].handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, inputs[0].dtype)

    ReduceOps.apply_impl = reduce_quickly
