"""Timing several ways of doing one thing, fairly, on a noisy machine."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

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


class Duel(NamedTuple):
    """The median seconds of two calls, and the quartiles of the first's time over the second's."""

    before: float
    after: float
    low: float
    speedup: float
    high: float
    pairs: int


def duel(before: Callable[[], object], after: Callable[[], object], seconds: float, pairs: int) -> Duel:
    """Alternates two calls for at least so many seconds and pairs. Neither may leave threads spinning.

    Each ratio is of two calls in a row, so a drift in the machine's speed cancels.
    """
    calls = before, after
    for call in calls * 2:
        call()
    times: tuple[list[float], list[float]] = [], []
    end = time.perf_counter() + seconds
    while len(times[0]) < pairs or time.perf_counter() < end:
        for side in 0, 1:
            start = time.perf_counter()
            calls[side]()
            times[side].append(time.perf_counter() - start)
    low, speedup, high = statistics.quantiles([a / b for a, b in zip(*times, strict=True)])
    return Duel(statistics.median(times[0]), statistics.median(times[1]), low, speedup, high, len(times[0]))
