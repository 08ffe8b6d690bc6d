"""Preconditioned SGD (Li, arXiv 1512.04202 and 2402.11858), which learns its preconditioner."""
