"""An original model and its fused form, side by side under onnxruntime."""

import onnxruntime

import onnxfuse
from onnxfuse.timing import race

THREADS = 2


def options():
    chosen = onnxruntime.SessionOptions()
    chosen.intra_op_num_threads = THREADS
    chosen.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    chosen.log_severity_level = 3
    return chosen


def pair(original, fused):
    """`original` is a path or a model's bytes; `fused` is a path."""
    plain = onnxruntime.InferenceSession(original, options(), providers=["CPUExecutionProvider"])
    return plain, onnxfuse.session(fused, options())


def seconds(plain, fused, feeds, **method):
    times = race({"plain": lambda: plain.run(None, feeds), "fused": lambda: fused.run(None, feeds)}, **method)
    return times["plain"], times["fused"]
