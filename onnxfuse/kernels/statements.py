"""IR values as C statements. The text is the same for every back end: its header spells the primitives."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Iterable, Sequence

from onnxfuse.format.body import Attribute, Body
from onnxfuse.kernels.dtypes import BOOL, F32, SHORT_NAMES
from onnxfuse.kernels.ir import Value, callee, walk, with_routines

_OPERATORS = {"and": "&", "or": "|", "xor": "^", "shr": ">>", "div": "/"}
# On integers these must wrap around, which C's own operators do not promise.
_FLOAT_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
_HARMLESS = (string.ascii_letters + string.digits + " _.,:;=+-()[]%").encode()
_ESCAPES = [chr(byte) if byte in _HARMLESS else f"\\{byte:03o}" for byte in range(256)]


class Statements:
    """Gives each value a variable, named after its op.

    `traps` are in the order of their bits in a block's result.
    """

    def __init__(self, traps: Sequence[Value] = ()) -> None:
        self._traps = traps
        self._names: dict[Value, str] = {}
        self._counts: Counter[str] = Counter()

    def __getitem__(self, value: Value) -> str:
        if value.op == "const":
            return f"of_const({SHORT_NAMES[value.dtype]}, {_literal(value)})"
        return self._names[value]

    def bind(self, value: Value, name: str) -> None:
        self._names[value] = name

    def declare(self, value: Value, expression: str | None = None) -> list[str]:
        """The statement that defines a value, if it needs one. A load's `expression` is the caller's."""
        if value.op == "const" or value in self._names:
            return []
        stem = value.attr.stem if value.op == "call" else value.op
        self._counts[stem] += 1
        self.bind(value, f"{stem}_{self._counts[stem]}")
        return [f"const {SHORT_NAMES[value.dtype]} {self[value]} = {expression or self._spell(value)};"]

    def compute(self, roots: Iterable[Value]) -> list[str]:
        return [line for value in walk(roots, self._names.__contains__) for line in self.declare(value)]

    def _spell(self, value: Value) -> str:
        op, args = value.op, [self[arg] for arg in value.args]
        if called := callee(value):
            routine, operands = called
            call = f"{routine.name(operands)}({', '.join(self[operand] for operand in operands)})"
            return call if op == "call" else f"of_rare({args[0]}, {args[1]}, {call})"
        operators = _OPERATORS | _FLOAT_OPERATORS if value.dtype.is_floating_point() else _OPERATORS
        if op in operators:
            return f" {operators[op]} ".join(args)
        if op == "restride":
            rank, axis = value.attr
            args = [str(axis), str(rank), str(len(args) - 2 * rank), f"(const i64[]){{{', '.join(args)}}}"]
        elif op in ("convert", "bitcast", "fetch"):
            args.insert(0, SHORT_NAMES[value.dtype])
        elif op == "trap":
            args.insert(0, str(self._traps.index(value)))
        elif op == "libm":
            op, args = f"libm{len(args)}", [value.attr, *args]
        elif op == "neg" and value.dtype.is_floating_point():
            return f"-{args[0]}"
        elif op == "not" and value.dtype != BOOL:
            return f"~{args[0]}"
        return f"of_{op}({', '.join(args)})"


def _literal(value: Value) -> str:
    number = value.number
    if value.dtype == BOOL:
        return "OF_TRUE" if number else "0"
    if value.dtype.is_integer():
        # As C reads it, the smallest int64 is the negation of a number that is too large.
        return str(number) if abs(int(number)) < 2**31 else f"{int(number) % 2**64:#x}ull"
    if math.isfinite(number):
        return f"{number!s}f" if value.dtype == F32 else str(number)
    return ("-" if math.copysign(1, number) < 0 else "") + ("OF_NAN" if math.isnan(number) else "OF_INFINITY")


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def function(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *indented(lines), "}", ""]


def routines(values: Sequence[Value]) -> list[str]:
    """A function for each routine that the values call, callees first."""
    functions: dict[str, list[str]] = {}
    for routine, args in filter(None, map(callee, with_routines(values))):
        if (name := routine.name(args)) not in functions:
            result, statements = routine.traced(args), Statements()
            for value in walk([result]):
                if value.op == "param":
                    statements.bind(value, f"p{value.attr}")
            parameters = ", ".join(f"{SHORT_NAMES[arg.dtype]} p{k}" for k, arg in enumerate(args))
            lines = [*statements.compute([result]), f"return {statements[result]};"]
            functions[name] = function(f"OF_INLINE {SHORT_NAMES[result.dtype]} {name}({parameters})", lines)
    return [line for lines in functions.values() for line in lines]


def quoted(text: str) -> str:
    """A C string literal, safe inside a comment too. No other text from a model reaches the source."""
    return c_string(text.encode())


def c_string(content: bytes) -> str:
    return f'"{"".join(map(_ESCAPES.__getitem__, content))}"'


def formula(body: Body) -> list[str]:
    """The comment that heads a kernel's source."""
    names = [f"x{number}" for number in range(len(body.inputs))]
    lines = [f"{body.name}({', '.join(f'{kind} x{k}' for k, kind in enumerate(body.inputs))})"]
    names += map(str, body.constants)
    for step in body.steps:
        results = [k for k in step.results if k is not None]
        names += [f"y{body.outputs.index(k)}" if k in body.outputs else f"v{k}" for k in results]
        arguments = ["" if number is None else names[number] for number in step.operands]
        arguments += [f"{quoted(key)[1:-1]}={_attribute(value)}" for key, value in step.attributes]
        # Lowering has found the op's name in the op table.
        lines.append(f"  {', '.join(names[k] for k in results)} = {step.op_type}({', '.join(arguments)})")
    return [f"// {line}" for line in lines]


def _attribute(value: Attribute) -> str:
    return (
        quoted(value) if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else str(value)
    )
