"""Compares a fused model with its original under onnxruntime.

Some models are chaotic: a change in the last bit of one value changes their outputs wholly. So each group is
judged on the values that really reach it, and outputs that differ count only if they also do with the groups
inlined.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxfuse.checking.bounds import InvalidInputs
from onnxfuse.checking.check import WrongResult, compare
from onnxfuse.checking.expected import expected
from onnxfuse.checking.whole import WRONG, Job, Outcome
from onnxfuse.checking.witnesses import Witness, exposed
from onnxfuse.format import groups
from onnxfuse.format.body import Array, Body
from onnxfuse.format.protos import scopes
from onnxfuse.sessions import CPU, runtime

type Feeds = dict[str, Array]

# For made-up inputs: the first size of each, and all its other free sizes. The first two that run are used.
SIZES = ((1, 3), (2, 5), (1, 7), (1, 32), (1, 64), (1, 224), (1, 512), (1, 1))
# Results that agree to within this share of their size, or of their neighbours', need no closer look.
CLOSE = 1e-5
# The same for a whole model's outputs. Past the second figure, no rounding of halves explains a difference.
ALIKE, UNLIKE = 1e-3, 5e-2


def main() -> None:
    letter = Path(sys.argv[1])
    job = pickle.loads(letter.read_bytes())

    def say(*outcome: str) -> None:
        letter.write_bytes(pickle.dumps(Outcome(*outcome)))

    runtime().set_default_logger_severity(4)
    say("not compared", "onnxruntime ended on the original")
    try:
        say(*_outcome(job, partial(say, "not compared")))
    except WrongResult as error:
        say(WRONG, str(error))


def _session(model: Path | bytes, library: Path | None = None, optimised: bool = False) -> Any:
    options = runtime().SessionOptions()
    if not optimised:
        options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1 if isinstance(model, bytes) else 0
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        options.register_custom_ops_library(str(library))
    return runtime().InferenceSession(model, options, providers=[CPU])


def _outcome(job: Job, if_it_ends: Callable[[str], None]) -> tuple[str, str]:
    try:
        trials, is_random = _trials(job)
    except Exception as error:  # onnxruntime's errors share no other base
        return "not compared", f"onnxruntime cannot run the original: {brief(error)}"
    if_it_ends("onnxruntime ended on the fused model")
    copy, witnesses = exposed(job.fused, job.skeleton)
    names = [value.name for value in job.skeleton.graph.output]
    judge, judged, compared, differing = _Judge(job.skeleton), set(), False, []
    try:
        session = _session(copy, job.library)
    except Exception as error:
        _must_load(job)
        return "not compared", brief(error)
    shown = [output.name for output in session.get_outputs()]
    for feeds, wanted in trials:
        try:
            values = dict(zip(shown, session.run(shown, feeds), strict=True))
        except Exception as error:
            if 'node "' in str(error) and not is_random:  # a kernel refused what the original took
                raise WrongResult(f"the fused model fails where the original runs: {brief(error)}") from None
            return "not compared", brief(error)
        judged |= {witness.node.name for witness in witnesses if judge(witness, values)}
        if not is_random and not _are_close([values[name] for name in names], wanted, ALIKE):
            differing.append((feeds, wanted))
        compared |= not is_random and any(map(_has_numbers, wanted))
        del values
    del session

    detail = f"{len(judged)} of {len(groups.calls(job.skeleton))} groups judged on real values"
    is_other = differing and not _agrees(_session(job.fused), differing, UNLIKE)
    if is_other and _agrees(_session(job.original, optimised=True), differing, ALIKE):
        raise WrongResult("the fused model's outputs are not the original's")
    if differing:
        detail += "; the model magnifies differences in rounding"
    if is_random:
        detail += "; its outputs are random"
    return "passed" if judged or (compared and not differing) else "not compared", detail


def _must_load(job: Job) -> None:
    try:
        _session(job.fused, job.library)
    except Exception as error:
        raise WrongResult(f"the fused model does not load: {brief(error)}") from None


def _agrees(session: Any, trials: Sequence[tuple[Feeds, list[Any]]], share: float) -> bool:
    return all(_are_close(session.run(None, feeds), wanted, share) for feeds, wanted in trials)


def _trials(job: Job) -> tuple[list[tuple[Feeds, list[Any]]], bool]:
    """Inputs with the original's outputs, and whether those differ from run to run."""
    session, trials = _session(job.original), []
    error = Exception("no inputs could be made")
    for feeds in made_up_feeds(job, session):
        try:
            trials.append((feeds, session.run(None, feeds)))
        except Exception as failure:
            error = failure
        if len(trials) == 2:
            break
    if not trials:
        raise error
    nodes = (node for scope in scopes(job.skeleton) for node in scope.node)
    may_be_random = any(
        n.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")) for n in nodes
    )
    return trials, may_be_random and not _are_close(session.run(None, trials[0][0]), trials[0][1], 0)


def made_up_feeds(job: Job, session: Any) -> Iterator[Feeds]:
    rng, seen = np.random.default_rng(0), set()
    types = {value.name: value.type.tensor_type.elem_type for value in job.skeleton.graph.input}
    for first, others in SIZES:
        feeds = dict(job.inputs)
        for given in (given for given in session.get_inputs() if given.name not in feeds):
            free = (
                (size if isinstance(size, int) and size >= 0 else others if k else first)
                for k, size in enumerate(given.shape)
            )
            shape, dtype = (
                tuple(job.shapes.get(given.name, free)),
                helper.tensor_dtype_to_np_dtype(types[given.name]),
            )
            # 0 and 1 suit masks and any table of ids. A few numbers are likely lengths, scales or speeds.
            values = rng.random(shape) < 0.8 if dtype.kind in "biu" else rng.normal(0, 0.1, shape)
            feeds[given.name] = np.asarray(np.ones(shape) if np.size(values) <= 3 else values).astype(dtype)
        if (shapes := tuple(array.shape for array in feeds.values())) not in seen:
            seen.add(shapes)
            yield feeds


class _Judge:
    """onnxruntime's own result for a body is a quick second opinion.

    Where it differs, the reference decides.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._bodies = {body.name: body for body in groups.stored(model)[1]}
        self._sessions: dict[str, Any] = {}

    def __call__(self, witness: Witness, values: Mapping[str, Array]) -> bool:
        """Whether anything could be compared. Raises WrongResult."""
        if witness.ran and not values[witness.ran].size:
            return False
        node, body = witness.node, self._bodies[witness.node.op_type]
        arrays = [values[name] for name in witness.names]
        inputs, outputs = arrays[: len(node.input)], arrays[len(node.input) :]
        if _are_close(outputs, self._second_opinion(body, inputs), CLOSE):
            return any(map(_has_numbers, outputs))
        try:
            wanted = expected(body, inputs)
        except InvalidInputs:
            return False
        compared = 0
        for number, actual, bounded in zip(body.outputs, outputs, wanted, strict=True):
            try:
                compared += compare(actual, bounded)
            except WrongResult as error:
                step = next(k for k, step in enumerate(body.steps) if number in step.results)
                culprit = groups.node_names(node)[step]
                raise WrongResult(
                    f"the group {node.name!r} is wrong at the node {culprit!r}: {error}"
                ) from None
        return compared > 0

    def _second_opinion(self, body: Body, inputs: Sequence[Array]) -> list[Array]:
        try:
            if body.name not in self._sessions:
                function = next(f for f in self._model.functions if f.name == body.name)
                typed = zip(function.input, body.inputs, strict=True)
                declared = [helper.make_tensor_value_info(name, kind.dtype, None) for name, kind in typed]
                results = [onnx.ValueInfoProto(name=name) for name in function.output]
                graph = helper.make_graph(function.node, "body", declared, results)
                model = helper.make_model(
                    graph, ir_version=self._model.ir_version, opset_imports=function.opset_import
                )
                self._sessions[body.name] = _session(model.SerializeToString())
            return list(
                self._sessions[body.name].run(None, {f"x{k}": array for k, array in enumerate(inputs)})
            )
        except Exception:  # it lacks some ops for some types
            return []


def _are_close(actual: Sequence[Any], wanted: Sequence[Any], share: float) -> bool:
    return len(actual) == len(wanted) and all(map(partial(_is_close, share=share), actual, wanted))


def _is_close(actual: Any, wanted: Any, share: float) -> bool:
    if isinstance(wanted, dict):
        return actual.keys() == wanted.keys() and _are_close([*actual.values()], [*wanted.values()], share)
    if isinstance(wanted, list):
        return _are_close(actual, wanted, share)
    actual, wanted = np.asarray(actual), np.asarray(wanted)
    if wanted.dtype.kind != "f" or actual.shape != wanted.shape or not wanted.size:
        return np.array_equal(actual, wanted)
    some = abs(wanted.ravel()[:: 1 + wanted.size // 1000])
    usual = np.median(some[np.isfinite(some)]) if np.isfinite(some).any() else 0
    return bool(np.allclose(actual, wanted, share, share * usual, equal_nan=True))


def _has_numbers(result: Any) -> bool:
    if not isinstance(result, np.ndarray):
        return bool(result)
    return bool(np.isfinite(result).any() if result.dtype.kind == "f" else result.size)


def brief(error: Exception) -> str:
    return str(error).strip().rpartition("Status Message: ")[2].split("\n")[0][-200:]
