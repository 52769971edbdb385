"""Exporting a model as a directory of ONNX files that runs without torch or a network."""

from relscene.export.directory import export_onnx

__all__ = ["export_onnx"]
