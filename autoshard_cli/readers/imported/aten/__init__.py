"""Converters for ATen operators, by family."""
