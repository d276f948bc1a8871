"""A fused model against its original, as plain data. docs/json.md describes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxfuse.benching.alone import made_up_operands, real_operands, time_alone
from onnxfuse.benching.profile import Sampled, by_op, heavy_share, profile
from onnxfuse.benching.setting import Setting
from onnxfuse.checking.comparison import Feeds, brief, made_up_feeds
from onnxfuse.checking.whole import Job
from onnxfuse.devices import Device
from onnxfuse.errors import OnnxfuseError
from onnxfuse.format import groups
from onnxfuse.timing import Duel, duel

type Shapes = Mapping[str, Sequence[int]]

# The least that the whole model is timed for: a slow one still gets enough pairs for quartiles.
SECONDS, PAIRS = 2.0, 11
# A free first axis is taken for a batch of one. The other free axes get the first of these that runs.
SIZES = (128, 224, 512, 32, 1)
# A group is slower if its speed-up is below this in three pairs of four.
SLOWER = 0.97


def measure(job: Job, setting: Setting, progress: Callable[[str, int, int], None]) -> dict[str, Any]:
    progress("Timing", 0, 1)
    try:
        feeds, whole = _whole(job, setting)
        before = profile(setting, job.original, None, feeds)
        after = profile(setting, job.fused, job.library, feeds)
    except OnnxfuseError:
        raise
    except Exception as error:  # onnxruntime's errors share no other base
        raise OnnxfuseError(f"onnxruntime cannot run it: {brief(error)}") from None
    # On a GPU the profiler times the launches, and not the work.
    is_profiled = setting.device is Device.CPU
    share = heavy_share(before) if is_profiled else None
    return {
        "provider": setting.provider,
        "threads": setting.threads,
        "inputs": {name: list(array.shape) for name, array in feeds.items()},
        "model": _figures(whole),
        "heavy_share": share,
        "limit": 1 / share if share else None,
        "profile_before": by_op(before) if is_profiled else {},
        "profile_after": by_op(after) if is_profiled else {},
        "groups": _groups(job, setting, feeds, after, progress),
    }


def slower(measured: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The groups to undo. Those that share a kernel go together, if one is slower and so is their sum."""
    sharing = defaultdict(list)
    for group in measured["groups"]:
        sharing[group["kernel"]].append(group)

    def loses(users: Sequence[Any]) -> bool:
        timed = [(group["calls"], group["alone"]) for group in users if group["alone"]]
        saved = sum(calls * alone["after_ms"] * (alone["speedup"] - 1) for calls, alone in timed)
        return saved < 0 and any(alone["spread"][1] < SLOWER for _, alone in timed)

    return [group for users in sharing.values() if loses(users) for group in users]


def _figures(result: Duel) -> dict[str, Any]:
    return {
        "before_ms": result.before * 1e3,
        "after_ms": result.after * 1e3,
        "speedup": result.speedup,
        "spread": [result.low, result.high],
        "pairs": result.pairs,
    }


def _whole(job: Job, setting: Setting) -> tuple[Feeds, Duel]:
    original = setting.session(job.original, setting.options())
    feeds = _runnable(job, original)
    fused = setting.session(job.fused, setting.options(job.library))
    return feeds, duel(partial(original.run, None, feeds), partial(fused.run, None, feeds), SECONDS, PAIRS)


def _shapes(declared: Mapping[str, Sequence[Any]], given: Shapes, size: int) -> Shapes:
    """A free size that is not given follows one of the same name that is."""
    named = {
        axis: length
        for name in given.keys() & declared.keys()
        for axis, length in zip(declared[name], given[name], strict=False)
        if axis not in (None, "?", -1)
    }

    def figure(k: int, axis: Any) -> int:
        return axis if isinstance(axis, int) and axis >= 0 else named.get(axis, size if k else 1)

    guessed = {name: [figure(k, axis) for k, axis in enumerate(axes)] for name, axes in declared.items()}
    return guessed | dict(given)


def _runnable(job: Job, session: Any) -> Feeds:
    """The user's inputs, and made-up ones for the rest."""
    declared, failures = {given.name: given.shape for given in session.get_inputs()}, []
    for size in SIZES:
        try:
            feeds = next(made_up_feeds(replace(job, shapes=_shapes(declared, job.shapes, size)), session))
            session.run(None, feeds)
            return feeds
        except Exception as error:
            failures.append(brief(error))
    raise OnnxfuseError(
        f"it does not run on these inputs ({failures[0]}); give others with --shape or --input"
    )


def _groups(
    job: Job,
    setting: Setting,
    feeds: Feeds,
    ran: Sequence[Sampled],
    progress: Callable[[str, int, int], None],
) -> list[dict[str, Any]]:
    """Groups with one kernel and equal shapes are timed once."""
    bodies = {body.name: body for body in groups.stored(job.skeleton)[1]}
    calls = {node.name: node for node in groups.calls(job.skeleton)}
    sampled = {node.name: node for node in ran if node.name in calls}
    kinds = {(node.op, node.shapes): calls[name] for name, node in sampled.items()}
    outermost = {node.name for node in job.skeleton.graph.node}
    names = {name for node in kinds.values() if node.name in outermost for name in node.input}
    values, timed, failures, why_made_up = {}, {}, {}, ""
    # onnxruntime's Python API lacks some types, and made-up operands may not fit. Such a group is not timed.
    try:
        values = real_operands(job, setting, feeds, names)
    except Exception as error:
        why_made_up = f" (its operands were made up, as the real ones could not be read: {brief(error)})"
    for done, ((kernel, shapes), node) in enumerate(kinds.items()):
        progress("Timing", done, len(kinds))
        body, is_real = bodies[node.op_type], values.keys() >= set(node.input) and node.name in outermost
        try:
            arrays = [values[name] for name in node.input] if is_real else made_up_operands(body, shapes)
            timed[kernel, shapes] = _figures(time_alone(job, setting, node, body, arrays))
        except Exception as error:
            note = "" if is_real else why_made_up or " (its operands were made up)"
            failures[kernel, shapes] = (brief(error) or type(error).__name__) + note

    def described(name: str) -> dict[str, Any]:
        node = calls[name]
        run = sampled.get(name, Sampled(name, node.op_type, 0, 0, ()))
        return {
            "name": name,
            "kernel": node.op_type,
            "nodes": groups.node_names(node),
            "ops": [step.op_type for step in bodies[node.op_type].steps],
            "calls": run.calls,
            "ms": run.ms if setting.device is Device.CPU else None,
            "alone": timed.get((run.op, run.shapes)),
            "failure": failures.get((run.op, run.shapes)),
        }

    return list(map(described, calls))
