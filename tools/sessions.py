"""An original model and its fused form, side by side under onnxruntime."""

from functools import cache

import onnxruntime

import onnxfuse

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


def pooled(library=None):
    """Options for sessions that share one pool of threads, and so need no pause between their turns.

    After this, the process can make no other kind.
    """
    _start_pool()
    chosen = onnxruntime.SessionOptions()
    chosen.use_per_session_threads, chosen.log_severity_level = False, 3
    if library:
        chosen.register_custom_ops_library(str(library))
    return chosen


@cache
def _start_pool():
    onnxruntime.capi._pybind_state.set_global_thread_pool_sizes(THREADS, 1)
