"""The element types that kernels support, and how each is held in memory and in registers."""

from onnx_ir import DataType

BOOL = DataType.BOOL
F16, BF16, F32, F64 = DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE
I8, I16, I32, I64 = DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64
U8, U16, U32, U64 = DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64

HALVES = (F16, BF16)
SIGNED = {1: I8, 2: I16, 4: I32, 8: I64}
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}

# The types that an IR value can have. Halves are not among them: they compute in float32.
SHORT_NAMES = {
    BOOL: "mask",
    F32: "f32",
    F64: "f64",
    **{dtype: f"i{8 * size}" for size, dtype in SIGNED.items()},
    **{dtype: f"u{8 * size}" for size, dtype in UNSIGNED.items()},
}
SUPPORTED = frozenset({*SHORT_NAMES, *HALVES})


def width(dtype: DataType) -> int:
    """Bytes per element."""
    return int(dtype.itemsize)


def in_registers(dtype: DataType) -> DataType:
    """The IR type that an ONNX type is computed in."""
    return F32 if dtype in HALVES else dtype


def in_memory(dtype: DataType) -> DataType:
    """The IR type that a load of an ONNX type gives: halves and booleans are loaded as their bits."""
    return UNSIGNED[width(dtype)] if dtype in (BOOL, *HALVES) else dtype
