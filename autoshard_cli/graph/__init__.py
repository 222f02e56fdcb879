"""Tensors, operators and their order."""
