"""Checking and timing cases, in this process (`api`) or in a worker (`supervisor`)."""
