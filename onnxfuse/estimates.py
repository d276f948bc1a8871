"""What the kernel compiler expects of a kernel, for the rewriters to weigh."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """For the body's typical sizes: how many loop nests run, and the bytes that they read and write."""

    nests: int
    bytes: float
