"""Converters for ONNX operators, by family."""
