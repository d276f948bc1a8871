"""Draws the README's chart from the table in docs/performance.md: python -m tools.chart

It needs matplotlib.
"""

from pathlib import Path

import matplotlib.pyplot as plt

from tools.zoo import MAIN

DOCS = Path(__file__).parents[1] / "docs"


def figures():
    """Each of the main models with its speed-up and its limit, the least speed-up first."""
    rows = [line.strip("| ").split(" | ") for line in (DOCS / "performance.md").read_text().splitlines()]
    head = next(row for row in rows if {"speed-up", "limit"} <= {*row})
    named = {
        row[0]: dict(zip(head, row, strict=True)) for row in rows if row[0] in MAIN and len(row) == len(head)
    }
    return sorted((float(row["speed-up"]), float(row["limit"]), name) for name, row in named.items())


def main():
    gains, limits, names = zip(*figures(), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    axes.barh(
        names,
        [limit - 1 for limit in limits],
        left=1,
        color="#d5dbe3",
        label="if all fusible work took no time",
    )
    bars = axes.barh(names, [gain - 1 for gain in gains], left=1, color="#2563c9", label="with onnxfuse")
    axes.bar_label(bars, [f"{gain:.2f}x" for gain in gains], padding=3)
    axes.set_xlabel("speed-up over onnxruntime, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "models.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
