"""Optimises and times whole models: python -m tools.models [--profile] [--openvino] [NAME]...

The limit is the speed-up if all but matrix products, convolutions and the like took no time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from onnxfuse.benching.profile import HEAVY, by_op, heavy_share, profile
from onnxfuse.benching.setting import Setting
from onnxfuse.timing import duel, race
from tools import sessions
from tools.zoo import MAIN, MODELS, SMALL

SECONDS, PAIRS = 2, 7
COLUMNS = (
    *("model", "onnxruntime, ms", "speed-up", "at a small input", "limit", "OpenVINO"),
    *("session's time", "its memory", "`optimize`, s: cold / warm", "its MB / model's", "check"),
)
# Makes a session as any host would, and runs it. Prints the seconds that making it took.
HOST = f"""
import sys, time, numpy, onnxruntime
feeds, model, *libraries = sys.argv[1:]
start, options = time.perf_counter(), onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = {sessions.THREADS}, 3
for library in libraries:
    options.register_custom_ops_library(library)
session = onnxruntime.InferenceSession(model, options)
print(time.perf_counter() - start)
for _ in range(3):
    session.run(None, dict(numpy.load(feeds)))
"""


def watched(*arguments, cache=None):
    """Runs Python. Returns what it printed, its seconds, and the megabytes of its largest process."""
    # A process starts with its parent's peak memory, so a small one in between runs the command.
    probe = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    probe += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    start, environment = time.perf_counter(), {**os.environ, **({"ONNXFUSE_CACHE": cache} if cache else {})}
    said = subprocess.check_output([sys.executable, "-c", probe, sys.executable, *arguments], env=environment)
    text, _, peak = said.strip().rpartition(b"\n")
    return text, time.perf_counter() - start, int(peak) / 1024


def optimise(path, output):
    """The command's cells. Its times are without the checks."""
    command = ["-m", "onnxfuse", "optimize", path, "-o", output, "--device", "cpu", "--json"]
    cache = output.with_name("cache")
    (_, cold, _), (_, warm, _) = (watched(*command, "--no-check", cache=cache) for _ in range(2))
    report, checked, megabytes = watched(*command, cache=cache)
    return [
        f"{cold:.0f} / {warm:.1f}",
        f"{megabytes:.0f} / {path.stat().st_size / 2**20:.0f}",
        f"{json.loads(report)['model_check']['outcome']}, {checked - warm:.0f} s",
    ]


def hosting(path, output, feeds):
    """The fused model's cells for making a session and for peak memory, as shares of the original's."""
    np.savez(saved := output.with_name("feeds.npz"), **feeds)
    ways = [path], [output, output.with_suffix(".so")]
    runs = [[watched("-c", HOST, saved, *way) for way in ways] for _ in range(5)]
    before, after = (
        np.min([(float(said), peak) for said, _, peak in own], 0) for own in zip(*runs, strict=True)
    )
    return [f"{share:.2f}" for share in after / before]


def timed(path, output, feeds, pairs):
    """The original's seconds, and the speed-up.

    Where a session's weights land in memory changes its speed by up to a tenth, so several pairs are made.
    """
    options, duels = sessions.pooled(output.with_suffix(".so")), []
    for _ in range(pairs):
        plain, fused = (
            onnxruntime.InferenceSession(path, sessions.pooled()),
            onnxruntime.InferenceSession(output, options),
        )
        duels.append(duel(partial(plain.run, None, feeds), partial(fused.run, None, feeds), SECONDS, PAIRS))
    return statistics.median(d.before for d in duels), statistics.median(d.speedup for d in duels)


def openvino_gain(path, feeds):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": sessions.THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    try:
        request = openvino.compile_model(path, "CPU", settings).create_infer_request()
        request.infer(feeds)
    except RuntimeError:
        return None
    contenders = {
        "onnxruntime": partial(onnxruntime.InferenceSession(path, sessions.pooled()).run, None, feeds),
        "OpenVINO": partial(request.infer, feeds, share_inputs=True, share_outputs=True),
    }
    # Each ratio is taken within a short round, since a machine's speed drifts.
    rounds = [race(contenders, rounds=1, turn=0.05) for _ in range(PAIRS)]
    return statistics.median(times["onnxruntime"] / times["OpenVINO"] for times in rounds)


def measure(name, arguments):
    fetch, feeds = MODELS[name]
    path = fetch()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "fused.onnx")
        cells = optimise(path, output)
        cells = hosting(path, output, feeds) + cells
        seconds, gain = timed(path, output, feeds, arguments.sessions)
        small = timed(path, output, SMALL[name], arguments.sessions)[1] if name in SMALL else None
        ways = [(path, None), (output, output.with_suffix(".so"))][: 1 + arguments.profile]
        profiles = [profile(Pooled(), *way, feeds) for way in ways]
    heavy, other = heavy_share(profiles[0]), openvino_gain(path, feeds) if arguments.openvino else None
    ratios = [f"{ratio:.2f}" if ratio else "" for ratio in (small, heavy and 1 / heavy, other)]
    print(f"| {' | '.join([name, f'{seconds * 1e3:.3g}', f'**{gain:.2f}**', *ratios, *cells])} |", flush=True)
    for ops in map(by_op, profiles if arguments.profile else ()):
        light = sum(total["calls"] for op, total in ops.items() if not HEAVY.search(op))
        listed = ", ".join(f"{op} {t['ms']:.2f} ms ({t['calls']:.0f})" for op, t in list(ops.items())[:12])
        print(f"    {light:.0f} light nodes; {listed}")
    return gain, other


class Pooled(Setting):
    def options(self, library=None):
        return sessions.pooled(library)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--profile", action="store_true", help="also list the time by op, before and after")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO, which must be installed")
    parser.add_argument("--sessions", type=int, default=3, help="how many pairs of sessions to time")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|")
    gains = {name: measure(name, arguments) for name in arguments.names}
    if gains.keys() >= set(MAIN):
        ours, others = zip(*map(gains.get, MAIN), strict=True)
        print(f"\ngeomean of the first {len(MAIN)}: {statistics.geometric_mean(ours):.2f}x")
        if arguments.openvino:
            print(f"OpenVINO's, where it runs them: {statistics.geometric_mean(filter(None, others)):.2f}x")


if __name__ == "__main__":
    main()
