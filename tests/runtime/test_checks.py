import re

import numpy as np
import pytest
import torch

from flatout.runtime import checks
from flatout.runtime.integers import ceil_div, next_power_of_2, round_up
from flatout.runtime.optional import MissingExtraError, require

pytestmark = pytest.mark.quick

vector = torch.zeros(2)


@pytest.mark.parametrize(
    ("check", "kind", "message"),
    [
        (lambda: checks.check_tensor("x", [1]), TypeError, "x is a list; it must be a tensor"),
        (lambda: checks.check_tensor("x", vector, ndim=2), ValueError, "x has shape (2,)"),
        (lambda: checks.check_tensor("x", vector, dtypes=[torch.int8]), TypeError, "be torch.int8"),
        (lambda: checks.check_choice("mode", [], {"a": 1, "b": 2}), ValueError, "be 'a' or 'b'"),
        (lambda: checks.check_integer("n", True), TypeError, "n is True; it must be an integer"),
        (lambda: checks.check_integer("n", 0, at_least=1), ValueError, "be at least 1"),
        (lambda: checks.check_number("lr", float("nan")), ValueError, "it must be finite"),
        (lambda: checks.check_number("b", 1, at_least=0, below=1), ValueError, "0 and below 1"),
        (lambda: checks.wrap_dim("dim", -3, 2), IndexError, "dim is -3; it must be in [-2, 1]"),
        (
            lambda: checks.check_same_device(x=vector, absent=None, y=vector.to("meta")),
            ValueError,
            "y is on meta; it must be on cpu, as x is",
        ),
        (lambda: require("absent.part", extra="learn"), MissingExtraError, "'.[learn]'"),
    ],
)
def test_errors_name_the_argument_and_what_is_allowed(check, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        check()


def test_dims_wrap_as_torchs_do():
    assert [checks.wrap_dim("dim", dim, 3) for dim in (-3, -1, np.int64(2))] == [0, 2, 2]
    assert checks.wrap_dim("dim", -1, 0) == 0


def test_integer_arithmetic():
    assert [ceil_div(count, 4) for count in (0, 4, 5)] == [0, 1, 2]
    assert [round_up(count, 8) for count in (0, 1, 8)] == [0, 8, 8]
    assert [next_power_of_2(count) for count in (0, 1, 2, 3, 1024, 1025)] == [
        1,
        1,
        2,
        4,
        1024,
        2048,
    ]
