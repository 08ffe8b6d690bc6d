"""Softmax along any dimension, and the losses that are built on it."""
