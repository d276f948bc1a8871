"""Functions of IR values that have one plain definition, their reference, and faster guarded alternatives."""

from __future__ import annotations

from collections.abc import Callable

from onnxfuse.kernels.dtypes import F32
from onnxfuse.kernels.ir import Value

# Tests go through this list, to compare every alternative with its reference.
DEFINITIONS: list[Definition] = []


class Definition:
    def __init__(self, reference: Callable[..., Value]) -> None:
        self.reference = reference
        self.alternatives: list[tuple[Callable[..., bool], Callable[..., Value]]] = []
        DEFINITIONS.append(self)

    def __call__(self, *args: Value) -> Value:
        """The first alternative whose guard holds, or else the reference."""
        usable = (formula for guard, formula in self.alternatives if guard(*args))
        return next(usable, self.reference)(*args)

    def when[Formula: Callable[..., Value]](self, guard: Callable[..., bool]) -> Callable[[Formula], Formula]:
        def register(formula: Formula) -> Formula:
            self.alternatives.append((guard, formula))
            return formula

        return register


def single(x: Value, *_: Value) -> bool:
    """The guard of the float32 alternatives."""
    return x.dtype == F32
