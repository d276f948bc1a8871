"""External weights: where they are, and copying them without holding them in memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxfuse.errors import OnnxfuseError
from onnxfuse.format.body import Array

# A tensor of up to this many bytes belongs in the model's own file, where shape inference can read it.
SMALL = 1024
# The most of a tensor that is in memory at once.
_CHUNK = 1 << 24
# onnxruntime maps weights into memory if they start on a page, and Windows' pages for that are 64 KiB.
# Padding a tensor of less than _MAPPED bytes that far would waste the file, so it starts on a cache line.
_PAGE, _LINE, _MAPPED = 1 << 16, 64, 1 << 20


@dataclass
class Weights:
    """The files that a model's tensors may name: those under `folder`, even if they link into `store`.

    A hub's cache links each of a model's files into one store, which is where the model itself really is.
    """

    folder: Path
    store: Path
    files: dict[str, Path] = field(default_factory=dict)

    def locate(self, tensor: onnx.TensorProto) -> tuple[Path, int, int]:
        """A tensor's file, offset and length."""
        try:
            info = ExternalDataInfo(tensor)
        except ValueError as error:
            raise OnnxfuseError(f"the tensor {tensor.name!r} has a bad place in its file: {error}") from None
        if info.location not in self.files:
            self.files[info.location] = self._resolve(info.location)
        path, offset = self.files[info.location], info.offset or 0
        available = path.stat().st_size - offset
        if available < (info.length or 0):
            raise OnnxfuseError(f"its weights file {info.location!r} is cut short")
        return path, offset, available if info.length is None else info.length

    def chunks(self, tensor: onnx.TensorProto) -> Iterator[bytes]:
        path, offset, length = self.locate(tensor)
        with path.open("rb") as file:
            file.seek(offset)
            for done in range(0, length, _CHUNK):
                yield file.read(min(_CHUNK, length - done))

    def array(self, tensor: ir.TensorProtocol) -> Array:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        path, offset, _ = self.locate(ir.serde.serialize_tensor(tensor))
        elements = np.fromfile(path, tensor.dtype.numpy(), tensor.size, offset=offset)
        return elements.reshape(tensor.shape.numpy())

    def embed_if_small(self, tensor: onnx.TensorProto) -> None:
        if uses_external_data(tensor) and self.locate(tensor)[2] <= SMALL:
            tensor.raw_data = b"".join(self.chunks(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def move(self, tensor: onnx.TensorProto, file: BinaryIO, location: str) -> None:
        """Append a tensor's bytes to a weights file, and point the tensor at them."""
        external = uses_external_data(tensor)
        length = self.locate(tensor)[2] if external else len(tensor.raw_data)
        file.write(bytes(-file.tell() % (_PAGE if length >= _MAPPED else _LINE)))
        place = {"location": location, "offset": file.tell(), "length": length}
        file.writelines(self.chunks(tensor) if external else [tensor.raw_data])
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))

    def _resolve(self, location: str) -> Path:
        path = (self.folder / location.replace("\0", "?")).resolve()
        if not (path.is_relative_to(self.folder.resolve()) or path.parent == self.store):
            raise OnnxfuseError(f"its weights file {location!r} is outside the model's folder")
        if not path.is_file():
            raise OnnxfuseError(f"its weights file {location!r} is missing from {str(self.folder)!r}")
        return path
