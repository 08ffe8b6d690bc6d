"""Takes a step: finds the tensors and their state, and runs the passes as kernels or in PyTorch."""
