"""Fit the float32 polynomials, and write onnxfuse/kernels/functions/coefficients.py.

Each is a weighted minimax fit, solved as a linear programme. Coefficients are rounded to float32 one at a
time from the lowest, and the higher ones are fitted again to make up for each rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import optimize, special

TARGET = Path(__file__).parents[1] / "onnxfuse/kernels/functions/coefficients.py"
POINTS = 2000


@dataclass
class Fit:
    """`function(x)` is approximated by `base(x) + factor(x) * P(variable(x))`, to least relative error."""

    name: str
    form: str
    degree: int
    low: float
    high: float
    function: Callable
    base: Callable
    factor: Callable
    variable: Callable = np.positive
    scale: Callable | None = None  # what the error is relative to, if not the function


def odd(name, degree, high, function):
    form = f"{name.lower()}(x) = x + x**3 P(x**2)"
    return Fit(name, form, degree, 0, high, function, np.positive, lambda x: x**3, np.square)


FITS = [
    Fit("EXP", "exp(x) = 1 + x + x**2 P(x)", 4, -0.347, 0.347, np.expm1, np.positive, np.square),
    Fit("SHORT_EXP", "exp(x) = 1 + x P(x)", 4, -0.347, 0.347, np.exp, np.ones_like, np.positive),
    Fit("EXP2", "2**x = 1 + x P(x)", 5, -0.5, 0.5, lambda x: np.exp2(x) - 1, np.zeros_like, np.positive),
    Fit("SHORT_EXP2", "2**x = 1 + x P(x)", 4, -0.5, 0.5, np.exp2, np.ones_like, np.positive),
    Fit("LOG", "log(1 + x) = x + x**2 P(x)", 7, -0.293, 0.415, np.log1p, np.positive, np.square),
    Fit("SOFTPLUS", "log(1 + x) = x + x**2 P(x)", 7, 0, 1, np.log1p, np.positive, np.square),
    Fit(
        "ERFC",
        "erfc(x) = 2**(x P(x)), weighted for erf",
        8,
        0,
        4,
        lambda x: np.log2(special.erfc(x)),
        np.zeros_like,
        np.positive,
        # The cap keeps the fit honest in the tail, which erf no longer sees.
        scale=lambda x: np.minimum(special.erf(x) / special.erfc(x) / math.log(2), 1e5),
    ),
    # Gelu needs the last coefficient to be negative, so that the tail goes on falling beyond the range.
    Fit(
        "NORMAL",
        "erfc(x / sqrt 2) = 2**(x P(x)), weighted for Gelu",
        7,
        0,
        5.5,
        lambda x: np.log2(special.erfc(x / math.sqrt(2))),
        np.zeros_like,
        np.positive,
        scale=lambda x: np.minimum(2 / special.erfc(x / math.sqrt(2)) / math.log(2), 1e6),
    ),
    odd("SINH", 2, 1, np.sinh),
    # Rounding in the reduction of a large argument leaves it a little past the quarter turn.
    odd("SIN", 3, math.pi / 2 + 0.02, np.sin),
    odd("TAN", 5, math.pi / 4 + 0.012, np.tan),
    odd("ASIN", 4, 0.5, np.arcsin),
    odd("ATAN", 7, 1, np.arctan),
]


def minimax(columns, target):
    """The c that makes max |columns @ c - target| least. An orthonormal basis keeps the solver accurate."""
    basis, triangle = np.linalg.qr(columns)
    start = basis.T @ target
    rest = target - basis @ start
    unit = np.abs(rest).max()
    ones = np.ones((len(target), 1))
    solution = optimize.linprog(
        [0] * basis.shape[1] + [1],
        A_ub=np.block([[basis, -ones], [-basis, -ones]]),
        b_ub=np.concatenate([rest, -rest]) / unit,
        bounds=(None, None),
    )
    return np.linalg.solve(triangle, start + solution.x[:-1] * unit)


def solve(fit):
    """The coefficients, lowest first, and the relative error that remains."""
    nodes = (1 - np.cos(np.linspace(0, np.pi, POINTS))) / 2
    x = fit.low + (fit.high - fit.low) * nodes
    x = x[np.abs(x) > 1e-4]
    weight = 1 / np.abs((fit.scale or fit.function)(x))
    columns = np.vander(fit.variable(x), fit.degree + 1, increasing=True) * (fit.factor(x) * weight)[:, None]
    rest = (fit.function(x) - fit.base(x)) * weight
    coefficients = []
    for power in range(fit.degree + 1):
        coefficients.append(np.float32(minimax(columns[:, power:], rest)[0]))
        rest = rest - columns[:, power] * float(coefficients[-1])
    return coefficients, np.abs(rest).max()


def main():
    lines = ['"""Polynomial coefficients, constant term first. Written by tools/fit_coefficients.py."""']
    for fit in FITS:
        coefficients, error = solve(fit)
        lines += ["", f"# {fit.form} on [{fit.low:.4g}, {fit.high:.4g}]; relative error {error:.1e}"]
        lines += [f"{fit.name} = (", *(f"    {value!s}," for value in coefficients), ")"]
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
