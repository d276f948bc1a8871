"""ONNX in, ONNX out: shapes, tidying, what to leave to the host, partitioning and outlining."""
