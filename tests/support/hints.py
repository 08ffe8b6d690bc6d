"""Makes Triton's interpreter check the hints that it would ignore, and that the compiler believes.

Along each axis, `max_contiguous(x, n)` claims that `x` splits into runs of n values that count up
by one. `multiple_of(x, n)` claims that each run starts at a multiple of n. Pointers count up by one
element, and are multiples of a number of bytes.
"""

import inspect

import numpy

checked_lines = set()  # The file and line of every hint that has been given values.


def check_hints():
    from triton.runtime.interpreter import TensorHandle

    def check_and_set(handle, key, claims):
        handle.attr[key] = claims
        caller = inspect.currentframe().f_back.f_back
        checked_lines.add((caller.f_code.co_filename, caller.f_lineno))
        _check(handle)

    TensorHandle.set_attr = check_and_set


def _check(handle):
    assert "tt.constancy" not in handle.attr, "max_constancy has no check yet"
    unit = max(handle.dtype.element_ty.primitive_bitwidth // 8, 1) if handle.dtype.is_ptr() else 1
    values = numpy.atleast_1d(handle.data).astype(numpy.int64)
    runs, divisors = handle.attr.get("tt.contiguity"), handle.attr.get("tt.divisibility")
    for axis in range(values.ndim):
        lines = numpy.moveaxis(values, axis, -1)
        run = runs[axis] if runs else _longest_run(lines, unit)
        assert _counts_up(lines, run, unit), f"no runs of {run} along axis {axis}: {values}"
        if divisors:
            assert not (lines[..., ::run] % divisors[axis]).any(), (
                f"no multiples of {divisors[axis]} along axis {axis}: {values}"
            )


def _longest_run(lines, unit):
    run = lines.shape[-1]
    while not _counts_up(lines, run, unit):
        run //= 2
    return run


def _counts_up(lines, run, unit):
    return lines.shape[-1] % run == 0 and (numpy.diff(lines.reshape(-1, run)) == unit).all()
