"""What a model can be fused for."""

import enum


class Device(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
