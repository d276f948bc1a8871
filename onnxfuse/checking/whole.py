"""Starts the comparison of a fused model with its original.

It has a process of its own, since onnxruntime may crash or hang on a model, or on inputs that were made up.
"""

from __future__ import annotations

import importlib.util
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import Array

MAX_BYTES = 2**30
MAX_SECONDS = 120
WRONG = "wrong"


class Outcome(NamedTuple):
    outcome: str
    detail: str = ""


@dataclass(frozen=True)
class Job:
    """`skeleton` is the fused model without its weights.

    `inputs` and `shapes` are the user's, for some inputs.
    """

    original: Path
    fused: Path
    library: Path
    skeleton: onnx.ModelProto
    inputs: Mapping[str, Array]
    shapes: Mapping[str, Sequence[int]]


def obstacle(weight_bytes: int) -> str | None:
    """Why the models cannot be compared, if that is plain before trying."""
    if not importlib.util.find_spec("onnxruntime"):
        return "onnxruntime is not installed"
    return f"it has more than {MAX_BYTES >> 30} GiB of weights" if weight_bytes > MAX_BYTES else None


@contextmanager
def started(job: Job) -> Iterator[Callable[[], Outcome]]:
    """Gives a function that waits for the outcome, and raises OnnxfuseError if the fused model is wrong."""
    letter = Path(tempfile.mkdtemp(dir=job.fused.parent), "letter")
    letter.write_bytes(pickle.dumps(job))
    # The other process imports from where this one does.
    program = "import sys; sys.path[:] = sys.argv[2:]; import onnxfuse.checking.comparison as c; c.main()"
    command = [sys.executable, "-c", program, str(letter), *sys.path]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    def wait() -> Outcome:
        try:
            process.wait(MAX_SECONDS)
        except subprocess.TimeoutExpired:
            return Outcome("not compared", f"it took more than {MAX_SECONDS} s")
        # The letter always holds what is to be said if the process ends there.
        last = pickle.loads(letter.read_bytes())
        outcome = last if isinstance(last, Outcome) else Outcome("not compared", "onnxruntime did not start")
        if outcome.outcome == WRONG:
            raise OnnxfuseError(f"{outcome.detail}; please report this, and use --skip to leave nodes out")
        return outcome

    try:
        yield wait
    finally:
        process.kill()
        process.wait()
