"""Serializes a trained model as ONNX or StableHLO."""
