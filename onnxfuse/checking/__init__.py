"""Holds each kernel against an evaluation of its ONNX body that shares no code with the compiler."""
