"""The GPU check's table: the benchmark subgraphs beside their peers and a plain copy."""

import importlib.util
import statistics
import sys
import time

import numpy as np
import onnxruntime

import onnxfuse
from onnxfuse.customops import gpu
from onnxfuse.sessions import CUDA
from tests.support.cuda.provider import has_real_provider
from tools import peers
from tools.subgraphs import workloads

COLUMNS = ("onnxfuse", "copy", "PyTorch", "torch.compile", "XLA", "onnxruntime")
# Past this many seconds the remaining rows go without their compiled peers, so that the check ends in time.
BUDGET = 200


def contenders(model, feeds, rehearsal, with_peers):
    arrays = [gpu.cupy().asarray(array) for array in feeds.values()]
    found = {"onnxfuse": lambda: onnxfuse.launch(model, arrays)}
    moved = sum(array.nbytes for array in [*arrays, *found["onnxfuse"]()])
    half = gpu.cupy().empty([moved // 2], np.uint8)
    found["copy"] = lambda: [half.copy()]
    if with_peers and importlib.util.find_spec("torch"):
        found |= peers.torch_contenders(model, feeds, "cpu" if rehearsal else "cuda")
    if with_peers and importlib.util.find_spec("jax"):
        found |= peers.xla_contenders(model, feeds)
    if with_peers and has_real_provider():
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CUDA])
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda"))
        for output in model.graph.output:
            binding.bind_output(output.name, "cuda")
        found["onnxruntime"] = lambda: session.run_with_iobinding(binding) or []
    return found


def seconds(call, rehearsal):
    """Calls are queued without waiting, so this is the GPU's time unless Python's is longer."""
    turns = []
    for count in (1,) if rehearsal else (3, 20, 20, 20):
        start = time.perf_counter()
        for _ in range(count):
            results = call()
        for result in results:
            getattr(result, "block_until_ready", lambda: None)()
        # CuPy and PyTorch both use the default stream.
        gpu.cupy().cuda.get_current_stream().synchronize()
        turns.append((time.perf_counter() - start) / count)
    return statistics.median(turns[-3:])


def assert_same_answers(found, half):
    ours = [peers.to_numpy(array).ravel()[:: 1 + array.nbytes // 10**7] for array in found["onnxfuse"]()]
    for name in {"torch.compile", "XLA"} & set(found):
        for actual, theirs in zip(ours, found[name](), strict=True):
            wanted = peers.to_numpy(theirs)
            wanted = wanted.ravel()[:: 1 + wanted.nbytes // 10**7]
            tolerance = 3e-2 if half else 1e-3
            assert np.isclose(actual, wanted, tolerance, tolerance, equal_nan=True).mean() > 0.99, name


def table(rehearsal):
    chosen = [w for w in workloads() if w.name == "add_rmsnorm" or not rehearsal]
    variants = [("small", False)] if rehearsal else [("full", False), ("full", True), ("large", False)]
    print(f"\n| subgraph | size, type | {', us | '.join(COLUMNS)}, us | of copy |\n{'| --- ' * 9}|")
    start, gains = time.monotonic(), []
    for size, half in variants:
        for workload in chosen:
            workload = workload.in_float16() if half else workload
            found = contenders(
                workload.model, workload.feeds(size), rehearsal, time.monotonic() - start < BUDGET
            )
            assert_same_answers(found, half)
            times = {name: seconds(call, rehearsal) for name, call in found.items()}
            cells = [f"{times[name] * 1e6:,.0f}" if name in times else "" for name in COLUMNS]
            label = f"{size}, {'float16' if half else 'float32'}"
            share = times["copy"] / times["onnxfuse"]
            print(f"| {workload.name} | {label} | {' | '.join(cells)} | {share:.0%} |")
            sys.stdout.flush()
            gains += [times["PyTorch"] / times["onnxfuse"]] if "PyTorch" in times else []
    return (
        f"geomean {statistics.geometric_mean(gains):.2f}x over PyTorch op by op" if gains else "no peers here"
    )
