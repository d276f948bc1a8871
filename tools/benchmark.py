"""Times tools/workloads, fused against original: python -m tools.benchmark [KIND_OR_NAME]..."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxfuse
from tools import sessions
from tools.subgraphs import SIZES, workloads


def measure(workload, folder):
    """The speed-up at each size, after checking that both models give the same answer."""
    result = onnxfuse.optimize(workload.model, Path(folder, f"{workload.name}.onnx"), device="cpu")
    plain, fused = sessions.pair(workload.model.SerializeToString(), result.model)
    ratios, cells = {}, []
    for size in SIZES:
        feeds = workload.feeds(size)
        for actual, wanted in zip(fused.run(None, feeds), plain.run(None, feeds), strict=True):
            tolerance = 1e-2 if wanted.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)
        before, after = sessions.seconds(plain, fused, feeds)
        ratios[size] = before / after
        cells.append(f"{before * 1e6:,.1f} / {after * 1e6:,.1f} = **{ratios[size]:.2f}**")
    nodes = sum(result.report["ops_after"].values())
    print(f"| {workload.name} | {nodes} | {' | '.join(cells)} |", flush=True)
    return ratios


def main(wanted):
    chosen = [w for w in workloads() if not wanted or {w.name, w.kind} & set(wanted)]
    print("Microseconds: onnxruntime / fused = speed-up\n")
    print(f"| subgraph | nodes | {' | '.join(SIZES)} |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        results = [(workload.kind, measure(workload, folder)) for workload in chosen]
    print()
    for kind in sorted({kind for kind, _ in results}):
        ratios = [by_size for other, by_size in results if other == kind]
        mean = statistics.geometric_mean(by_size[size] for by_size in ratios for size in SIZES[1:])
        worst = min(min(by_size.values()) for by_size in ratios)
        print(f"{kind}: geomean {mean:.2f}x over medium and large; worst size {worst:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
