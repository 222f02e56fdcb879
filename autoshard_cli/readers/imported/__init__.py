"""Exported models: `torch.export` archives and ONNX files, lowered to the operator library."""
