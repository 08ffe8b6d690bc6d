"""The names that the matrix optimizers still import from here."""

from flatout.optim.executor.batch import GradOf, own_grad

__all__ = ["GradOf", "own_grad"]
