"""The float32 functions' largest errors over all 2**32 inputs: python -m tools.accuracy [--step N] [OP]...

With --step N, every Nth bit pattern is tried. Each instruction set that this CPU has gets a column.
"""

import argparse
import math

import numpy as np
from scipy import special

from tests.support.models import kernel_of, parse
from tests.support.running import library_of

CHUNK = 1 << 16


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


# Each in float64.
FUNCTIONS = {
    **{op: getattr(np, op.lower()) for op in ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan")},
    **{op: getattr(np, op.lower()) for op in ("Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh")},
    **{op: getattr(np, op.lower()) for op in ("Asinh", "Acosh", "Atanh")},
    "Erf": special.erf,
    "Erf(Div)": lambda x: special.erf((x.astype(np.float32) / np.float32(math.sqrt(2))).astype(np.float64)),
    "Sigmoid": special.expit,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Swish": lambda x: x * special.expit(x),
    "HardSwish": lambda x: x * np.clip((x + 3) / 6, 0, 1),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Tanh(Softplus)": lambda x: np.tanh(softplus(x)),
    **{f"Pow({y})": lambda x, y=y: np.power(x, np.float32(y).item()) for y in (-2, 3, 4, 7, 2.2, -30.5)},
    "Gelu": lambda x: x * (0.5 * special.erfc(-x / math.sqrt(2))),
    "Gelu(tanh)": lambda x: x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}


def model_of(name):
    op, _, argument = name.removesuffix(")").partition("(")
    special_cases = {
        "Pow": f"p = Constant<value = float {{{argument}}}>()  y = Pow(x, p)",
        "Gelu": f'y = Gelu<approximate = "{argument or "none"}">(x)',
        "Erf(Div)": "root = Constant<value = float {1.4142135}>()  t = Div(x, root)  y = Erf(t)",
    }
    plain = f"t = {argument}(x)  y = {op}(t)" if argument else f"y = {op}(x)"
    nodes = special_cases.get(name) or special_cases.get(op, plain)
    return parse(f"(float[N] x) => (float[N] y) {{ {nodes} }}", opset=29)


def largest_error(name, x, y, exact):
    """In ULP, with its input. A wrong NaN, infinity or sign of zero is an infinite error."""
    rounded = exact.astype(np.float32)
    # Where a result is the nearest float32, its error is at most a half.
    differs = np.flatnonzero(y.view(np.uint32) != rounded.view(np.uint32))
    x, y, exact, rounded = (array[differs] for array in (x, y, exact, rounded))
    # GELU's formula cancels for a negative x, so its error is counted in ULP of x.
    scale = np.maximum(abs(rounded), abs(x)) if name.startswith("Gelu") else abs(rounded)
    ulp = np.spacing(np.minimum(scale, np.float32(3e38))).astype(np.float64)
    error = abs(np.clip(y, -(2.0**128), 2.0**128, dtype=np.float64) - exact) / ulp
    error[np.isnan(error) | (y == rounded)] = np.inf
    error[np.isnan(y) & np.isnan(rounded)] = 0
    return (float(error.max()), float(x[error.argmax()])) if len(error) else (0.0, 0.0)


def patterns(start, end, step):
    x = np.arange(start, end, step, np.uint32).view(np.float32)
    return x if start else np.concatenate([x, np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan])])


def worst(name, step):
    """For each instruction set, the largest error and its input."""
    kernel = kernel_of(model_of(name))
    library = library_of([kernel])
    found = [(0.5, 0.0)] * (library.best_isa + 1)
    for start in range(0, 2**32, CHUNK * step):
        x = patterns(start, min(start + CHUNK * step, 2**32), step)
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[name](x.astype(np.float64))
            for isa, so_far in enumerate(found):
                (y,) = library.run(kernel, [x], isa, grain=2**60)
                found[isa] = max(so_far, largest_error(name, x, y, exact))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(FUNCTIONS), metavar="OP")
    parser.add_argument("--step", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.ops:
        cells = (f"{error:.2f} at {x:.7g}" for error, x in worst(name, arguments.step))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
