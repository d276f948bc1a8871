"""Progress and reports on a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

_ROWS = 12


def console(stderr: bool = False) -> Console:
    """Nothing printed on it is taken for markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Text from a model, with what would control the terminal spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    errors = console(stderr=True)
    columns = TextColumn("{task.description:<9}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total + 1)


def show_changes(report: Mapping[str, Any]) -> None:
    before, after = Counter(report["ops_before"]), Counter(report["ops_after"])
    changed = sorted(
        (op for op in before | after if before[op] != after[op]), key=lambda op: after[op] - before[op]
    )
    shown = changed if len(changed) <= _ROWS else changed[: _ROWS - 1] + changed[-1:]
    others = [op for op in before | after if op not in shown]

    table = Table(
        "op", Column("before", justify="right"), Column("after", justify="right"), box=box.SIMPLE_HEAD
    )
    for op in shown:
        table.add_row(printable(op), str(before[op]), str(after[op]))
    if others:
        table.add_row("others", *(str(sum(counts[op] for op in others)) for counts in (before, after)))
    table.add_row("all nodes", str(before.total()), str(after.total()), style="bold")
    console().print(table)

    groups, kernels = report["groups"], report["kernels"]
    if not groups:
        console().print(f"Nothing here is faster fused for {report['device'].upper()}.")
        return
    nodes = sum(len(group["nodes"]) for group in groups)
    checks = Counter(kernel["check"] for kernel in kernels.values())
    outcome = ", ".join(f"{count} {what}" for what, count in checks.items())
    console().print(
        f"Fused {_some(nodes, 'node')} into {_some(len(groups), 'group')} "
        f"for {report['device'].upper()}, with {_some(len(kernels), 'kernel')}. Check: {outcome}."
    )
    whole = report["model_check"]
    detail = f" ({printable(whole['detail'])})" if whole["detail"] else ""
    console().print(f"Against the original model: {whole['outcome']}{detail}.")
    if cuda := report.get("cuda"):
        where = "checked on this GPU" if cuda["checked"] else "not run here"
        console().print(
            f"The library has CPU kernels, and CUDA kernels ({where}) for {', '.join(cuda['targets'])}."
        )


def show_files(report: Mapping[str, Any]) -> None:
    console().print("Ship these files together:")
    for path in report["files"]:
        console().print(f"  {printable(path)}")


def show_times(seconds: Mapping[str, float]) -> None:
    original, fused = seconds["original"], seconds["fused"]
    console().print(
        f"Under onnxruntime, with the same output: original {original * 1e3:.3f} ms, "
        f"fused {fused * 1e3:.3f} ms, {original / fused:.1f}x."
    )


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
