"""Random rules, whose passes, reloads and in-place results must equal plain evaluation."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import flatout
from flatout import optim
from flatout.optim import rules

STATES = 2
OPERATIONS = {
    "blend": lambda x, y, m: x * 0.5 + y * 0.25,
    "product": lambda x, y, m: x * y * 0.1 + x,
    "quotient": lambda x, y, m: y - x / (y * y + 1) * 0.5,
    "choice": lambda x, y, m: m.where(x > 0.123, y, -x),
    "centre": lambda x, y, m: x - (torch.sum if m is torch else m.sum_of)(y) * 0.01,
}
indices = st.integers(0, 20)
# Operations on earlier values, and then which values become the state and the update.
recipes = st.tuples(
    st.lists(st.tuples(st.sampled_from(sorted(OPERATIONS)), indices, indices), max_size=7),
    st.lists(indices, min_size=STATES + 1, max_size=STATES + 1),
)


def follow(recipe, values, library):
    operations, picks = recipe
    values = list(values)
    for name, first, second in operations:
        x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
        values.append(OPERATIONS[name](x, y, library))
    return [values[-1 - pick % len(values)] for pick in picks]


def check(recipe, device, dtype):
    def rule(update, step):
        states = [step.state(f"s{index}", init=index + 0.5) for index in range(STATES)]
        *results, update = follow(recipe, [update, step.param, *(x.value for x in states)], rules)
        for state, result in zip(states, results, strict=True):
            state.value = result
        return update

    torch.manual_seed(0)
    param = torch.randn(9, device=device, dtype=dtype)
    optimizer = optim.Optimizer([param], rule, lr=0.5, weight_decay=0.25)
    expected, states = param.clone(), [torch.full_like(param, i + 0.5) for i in range(STATES)]
    for _ in range(2):
        param.grad = grad = torch.randn_like(param)
        untouched = grad.clone()
        *states, update = follow(recipe, [untouched, expected, *states], torch)
        expected = expected * 0.875 - update * 0.5
        optimizer.step()
        held = [optimizer.state[param][f"s{index}"] for index in range(STATES)]
        torch.testing.assert_close([param, grad, *held], [expected, untouched, *states])


@settings(max_examples=150)
@given(recipes)
def test_on_the_reference_path(device, recipe):
    check(recipe, device, torch.float64)


@settings(max_examples=8)
@given(recipes)
@example(([("blend", 0, 3), ("centre", 1, 0), ("centre", 0, 0)], [2, 3, 0]))
def test_on_the_kernels(device, recipe):
    with flatout.backend("triton"):
        check(recipe, device, torch.float32)
