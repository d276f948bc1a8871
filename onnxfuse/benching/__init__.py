"""Timing a fused model against its original under onnxruntime, as a whole and group by group."""
