"""What the kernel compiler expects of a kernel, for the rewriters to weigh."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """For the body's typical sizes: the loop nests that run, their passes, and the bytes that they move.

    `scattered` counts the elements that are fetched one by one.
    """

    nests: int
    passes: int
    bytes: float
    scattered: int
