import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import flatout
from flatout.acceleration.regions import find_regions
from flatout.runtime import private

compiling = functools.partial(flatout.accelerate, only="optimizer", compile=True, quiet=True)


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(4, width)

    def forward(self, x, word=""):
        return x + self.linear(x).relu() * (1 + len(word))


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, word=""):
        for block in self.blocks:
            x = block(x, word)
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = Trunk(), nn.Linear(4, 9)

    def forward(self, x):
        return self.head(self.trunk(x)).logsumexp(-1).mean()


@pytest.fixture
def graphs(monkeypatch):
    """Those that Inductor would have been given."""
    seen = []

    def compile_both_passes(graph, inputs, options):
        seen.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(private, "compile_both_passes", compile_both_passes)
    return seen


def test_regions():
    model = Model()
    wrapped = nn.Sequential(model)
    assert find_regions(wrapped) == (list(model.trunk.blocks), wrapped, [model.trunk])
    assert find_regions(model.trunk) == (list(model.trunk.blocks), None, [])
    stages = nn.Sequential(nn.Sequential(Block(1), Block(), Block()), nn.Sequential(Block(1)))
    assert find_regions(stages).blocks == [*stages[0], *stages[1]]
    assert not find_regions(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))).blocks


def test_blocks_share_a_graph_and_the_model_stays_as_it_was(graphs):
    model, x, forward = Model(), torch.randn(2, 4, requires_grad=True), Trunk.forward
    attributes = [set(vars(module)) for module in model.modules()]
    with compiling() as account:
        losses = [model(x), model(x)]
        assert b"flatout" not in pickle.dumps(model.trunk.blocks[0].__getstate__())
        twin = copy.deepcopy(model)
        twin.head.bias.detach().add_(1)
        losses.append(twin(x) - 1)
    torch.testing.assert_close(losses, [model(x)] * 3)
    assert [("relu" in code, "logsumexp" in code) for code in graphs] == [
        (True, False),
        (False, True),
    ]
    assert account.replaced == {("compile", "Block"): 9, ("compile", "the head of Model"): 3}
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert (Trunk.forward, nn.Module._compiled_call_impl) == (forward, None)


def test_a_hook_that_is_added_later_runs(graphs):
    model, x, seen = Trunk(), torch.randn(2, 4), []
    with compiling():
        model(x)
        model.blocks[1].linear.register_forward_hook(lambda _, args, out: seen.append(out))
        model(x)
    model(x)
    torch.testing.assert_close(*seen)


def test_a_failure_to_compile_is_undone(monkeypatch):
    monkeypatch.setattr(private, "compile_both_passes", lambda *_: OSError("no compiler\nat all"))
    model, x = Trunk(), torch.randn(2, 4)
    with compiling() as account:
        results = [model(x), model(x)]
        assert all(block._compiled_call_impl is None for block in model.blocks)
    torch.testing.assert_close(results, [model(x)] * 2)
    assert account.left == {("compile", "Block", "compiling failed with OSError: no compiler"): 1}
    assert not account.replaced


def test_a_head_that_resizes_images_stays_eager(graphs):
    class Segmenter(Model):
        def forward(self, x):
            logits = self.head(self.trunk(x))
            return nn.functional.interpolate(logits, scale_factor=2, mode="bilinear").mean()

    model, x = Segmenter(), torch.randn(1, 2, 3, 4, requires_grad=True)
    with compiling() as account:
        results = [model(x), model(x)]
    torch.testing.assert_close(results, [model(x)] * 2)
    assert (len(graphs), account.replaced) == (1, {("compile", "Block"): 6})
    assert [name for _, name, _ in account.left] == ["the head of Segmenter"]


def test_blocks_that_keep_recompiling_are_undone(graphs):
    model, x = Trunk(), torch.randn(2, 4, requires_grad=True)
    with compiling() as account:
        results = [model(x, "a" * length) for length in range(12)]
    torch.testing.assert_close(results, [model(x, "a" * length) for length in range(12)])
    assert account.left == {("compile", "Block", "it kept recompiling"): 1}
    assert len(graphs) == 7


def test_a_programs_own_errors_and_compiling_are_untouched(graphs):
    x = torch.randn(2, 4)
    with compiling() as account:
        model = Trunk()
        model.blocks[0].compile(backend="eager")
        model(x)
        torch.compile(lambda: Trunk.forward(model, x), backend="eager", fullgraph=True)()
        assert not graphs
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            Trunk()(torch.randn(2, 5))
    assert account.left["compile", "Trunk", "the program compiles it itself"]
    assert model.blocks[0]._compiled_call_impl is not None


@pytest.mark.gpu
def test_inductor_gives_the_same_gradients(device):
    model, x = Model().to(device), torch.randn(8, 4, device=device)
    with compiling() as account:
        ours = torch.autograd.grad(model(x), list(model.parameters()))
    torch.testing.assert_close(ours, torch.autograd.grad(model(x), list(model.parameters())))
    assert account.replaced["compile", "Block"] == 3
    assert account.replaced["compile", "the head of Model"] == 1
