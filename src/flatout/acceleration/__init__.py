"""Puts the features beneath a program that does not import them. See docs/run.md."""
