"""What each command prints without --json: the same data, as lines for people."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnxfuse.terminal import table

type Data = Mapping[str, Any]

# What a table shows of its rows, and a row of a group's ops, so as to fit a screen. --json has them all.
_ROWS, _OPS = 12, 8


def optimised(report: Data) -> Iterator[str]:
    yield from _changes(report)
    yield ""
    if respelt := sum(entry["reason"].startswith("respelt") for entry in report["left"]):
        yield f"Respelt {_some(respelt, 'node')} for onnxruntime's sake; `onnxfuse explain` says how."
    yield from _checks(report)
    if "bench" in report:
        yield ""
        yield from measured(report["bench"])
    if undone := report.get("undone"):
        yield from ["", f"Undid {_some(len(undone), 'group')} that measured slower than the plain nodes:"]
        rows = [(_gain(group), _ops(group), group["nodes"][0]) for group in undone]
        yield from table(("speed-up", "ops", "first node"), rows)
    if report["files"]:
        yield from ["", "Ship these files together:", *(f"  {path}" for path in report["files"])]


def written(report: Data) -> Iterator[str]:
    yield from ["Wrote:", *(f"  {path}" for path in report["files"])]


def measured(times: Data) -> Iterator[str]:
    threads = _some(times["threads"], "thread") if times["threads"] else "onnxruntime's choice of threads"
    yield f"On {times['provider']}, with {threads}, for {_inputs(times)}:"
    whole = times["model"]
    low, high = whole["spread"]
    verdict = " That is within the noise." if low <= 1 <= high else ""
    yield (
        f"Original {_ms(whole['before_ms'])} ms, fused {_ms(whole['after_ms'])} ms: {whole['speedup']:.2f}x "
        f"({low:.2f} to {high:.2f} in the middle half of {whole['pairs']} pairs of runs).{verdict}"
    )
    if times["limit"]:
        yield (
            f"Matrix products, convolutions and the like take {times['heavy_share']:.0%} of the original's "
            f"time, so fusion could give about {times['limit']:.2f}x at most."
        )
    if times["groups"]:
        yield ""
        yield from _group_times(times["groups"])


def explained(explanation: Data) -> Iterator[str]:
    groups = explanation["groups"]
    yield from _changes(explanation)
    yield ""
    nodes = sum(len(group["steps"]) for group in groups)
    yield (
        f"{_some(len(groups), 'group')} of {_some(nodes, 'node')} for {explanation['device'].upper()}. "
        f"Shapes and bytes are for {_inputs(explanation)}."
    )
    alike = _folded(groups, lambda group: (group["kernel"], _signature(group)))
    for same in sorted(alike, key=lambda same: -len(same) * _saved(same[0])):
        group, steps = same[0], same[0]["steps"]
        each = " each" if len(same) > 1 else ""
        yield ""
        yield f"{_named(same)}: {' '.join(step['op'] for step in steps)}"
        yield f"  {_signature(group)}"
        yield f"  saves {_size(_saved(group))} of {_size(group['bytes_before'])} read and written{each}"
        yield f"  nodes {steps[0]['node']} to {steps[-1]['node']}"
    for title, key in ("Respelt:", "respelt"), ("Left out:", "left"):
        alike = _folded(explanation[key], lambda entry: (entry["op"], entry["reason"]))
        alike.sort(key=lambda same: (same[0]["reason"], -len(same)))
        rows = [(same[0]["op"], len(same), same[0]["reason"], same[0]["node"]) for same in alike]
        if rows:
            yield from ["", title, *table(("op", "nodes", "reason", "first node"), rows, [1])]


def sources(explanation: Data) -> Iterator[str]:
    source = explanation["source"]
    for key, title in {"ir": "IR", "prologue": "C prologue", "c": "C loops", "cuda": "CUDA"}.items():
        yield from [f"// ==== {source['group']}: {title}", "", *source[key].splitlines(), ""]


def _changes(report: Data) -> Iterator[str]:
    before, after = Counter[str](report["ops_before"]), Counter[str](report["ops_after"])
    changed = sorted(
        (op for op in before | after if before[op] != after[op]), key=lambda op: after[op] - before[op]
    )
    shown = changed if len(changed) <= _ROWS else changed[: _ROWS - 1] + changed[-1:]
    rows = [(op, before[op], after[op]) for op in shown]
    if others := [op for op in before | after if op not in shown]:
        rows.append(("others", sum(before[op] for op in others), sum(after[op] for op in others)))
    return table(("op", "before", "after"), [*rows, ("all nodes", before.total(), after.total())], [1, 2])


def _checks(report: Data) -> Iterator[str]:
    groups, kernels, device = report["groups"], report["kernels"], report["device"].upper()
    if not groups:
        yield f"No group is faster than its nodes on {device}; `onnxfuse explain` says why."
        return
    nodes = sum(len(group["nodes"]) for group in groups)
    checks = Counter(kernel["check"] for kernel in kernels.values())
    outcome = ", ".join(f"{count} {what}" for what, count in checks.items())
    yield (
        f"Fused {_some(nodes, 'node')} into {_some(len(groups), 'group')} for {device}, "
        f"with {_some(len(kernels), 'kernel')}. Check: {outcome}."
    )
    whole = report["model_check"]
    detail = f" ({whole['detail']})" if whole["detail"] else ""
    yield f"Against the original model: {whole['outcome']}{detail}."
    if cuda := report.get("cuda"):
        where = "checked on this GPU" if cuda["checked"] else "not run here"
        yield f"The library has CPU kernels, and CUDA kernels ({where}) for {', '.join(cuda['targets'])}."


def _group_times(groups: Sequence[Data]) -> Iterator[str]:
    """The costliest, and all that are slower than their nodes."""
    alike = _folded(groups, lambda group: (group["kernel"], str(group["alone"]), not group["calls"]))
    alike.sort(key=lambda same: (-sum(g["ms"] or 0 for g in same), -_alone(same, "after_ms")))
    rows, hidden = [], 0
    for rank, same in enumerate(alike):
        alone = same[0]["alone"]
        if rank >= _ROWS and not (alone and alone["spread"][1] < 1):
            hidden += len(same)
            continue
        times = sum(group["ms"] or 0 for group in same), _alone(same, "before_ms"), _alone(same, "after_ms")
        rows.append(
            (_named(same), *(_ms(time) if time else "" for time in times), _gain(same[0]), _ops(same[0]))
        )
    heads = "group", "ms in model", "alone: nodes", "kernel", "speed-up", "ops"
    yield from table(heads, rows, [1, 2, 3])
    if hidden:
        yield f"  and {_some(hidden, 'group')} that take less; --json has them all"
    for same in _folded((group for group in groups if group["failure"]), lambda group: group["failure"]):
        yield f"  {_named(same)} could not be timed alone: {same[0]['failure']}"


def _gain(group: Data) -> str:
    if alone := group["alone"]:
        return "{:.2f}x ({:.2f} to {:.2f})".format(alone["speedup"], *alone["spread"])
    return "not timed" if group["calls"] else "not run"


def _ops(group: Data) -> str:
    return " ".join(group["ops"][:_OPS]) + (" ..." if len(group["ops"]) > _OPS else "")


def _alone(groups: Sequence[Data], key: str) -> float:
    return float(sum(group["calls"] * group["alone"][key] for group in groups if group["alone"]))


def _folded(entries: Iterable[Data], key: Callable[[Data], Hashable]) -> list[list[Data]]:
    alike = defaultdict(list)
    for entry in entries:
        alike[key(entry)].append(entry)
    return list(alike.values())


def _named(same: Sequence[Data]) -> str:
    return f"{same[0]['name']} and {len(same) - 1} like it" if len(same) > 1 else str(same[0]["name"])


def _inputs(data: Data) -> str:
    return ", ".join(f"{name}:{_shape(shape)}" for name, shape in data["inputs"].items()) or "no inputs"


def _signature(group: Data) -> str:
    sides = (group["inputs"], group["outputs"])
    return " -> ".join(", ".join(f"{x['type'] or ''}{_shape(x['shape'])}" for x in side) for side in sides)


def _shape(shape: Sequence[int] | None) -> str:
    return "[?]" if shape is None else f"[{','.join(map(str, shape))}]"


def _saved(group: Data) -> int:
    return int(group["bytes_before"] - group["bytes_after"])


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count) if count >= 0 else f"-{decimal(-count)}"


def _ms(time: float) -> str:
    return f"{time:.3f}" if time < 10 else f"{time:.1f}"


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
