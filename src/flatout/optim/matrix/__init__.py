"""Optimizers that treat a parameter as a matrix: the Muon, SOAP and PSGD families, and Adafactor.

Each family's folder has its classes in `optimizers.py`, and its rules and stages in `rules.py`.
Parameters of one shape go through a stage together, as a stack, and their preconditioners stay
stacked: `optimizer.state` holds views. A stack is cut to keep its scratch memory under 1 GiB, and
CUDA graphs replay its launches from the third step on.
"""
