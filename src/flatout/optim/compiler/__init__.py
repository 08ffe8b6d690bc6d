"""Turns an update rule into passes over memory, and those into Triton source."""
