"""Spares Triton's interpreter half of its time.

At every call of a `triton.jit` function, it walks `triton.language` to put its own operations in
place. They stay there until the launch ends, so once a launch is enough.
"""

import functools


def patch_language_once_a_launch():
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
