"""Timing several ways of doing one thing, fairly, on a noisy machine."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

# An idle thread pool spins for a while, and would take cores from the next contender.
PAUSE = 0.15


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, turn: float = 0.1
) -> dict[str, float]:
    """Seconds for a call of each: the median of medians over interleaved turns of `turn` seconds."""
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(PAUSE)
            call()
            marks = [time.perf_counter()]
            while marks[-1] - marks[0] < turn or len(marks) < 4:
                call()
                marks.append(time.perf_counter())
            medians[name].append(statistics.median(b - a for a, b in itertools.pairwise(marks)))
    return {name: statistics.median(times) for name, times in medians.items()}
