"""The tools behind `flatout pad`: collect timings, train a model on them, and evaluate it."""
