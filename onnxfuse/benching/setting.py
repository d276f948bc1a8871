"""Sessions that can be timed against each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfuse.devices import Device
from onnxfuse.errors import OnnxfuseError
from onnxfuse.sessions import CPU, CUDA, runtime


@dataclass(frozen=True)
class Setting:
    """Where models are timed. With 0 `threads`, onnxruntime chooses how many."""

    device: Device = Device.CPU
    threads: int = 0

    def __post_init__(self) -> None:
        if self.threads < 0:
            raise ValueError(f"threads must be 0 or more, not {self.threads}")
        if self.provider not in runtime().get_available_providers():
            raise OnnxfuseError("timing on CUDA needs onnxruntime-gpu; or use --device cpu")

    @property
    def provider(self) -> str:
        return CUDA if self.device is Device.CUDA else CPU

    def options(self, library: Path | None = None) -> Any:
        options = runtime().SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4  # fatal only: other failures are raised, and some are expected
        # Otherwise one session's idle threads take the cores from the other's next run.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if library:
            options.register_custom_ops_library(str(library))
        return options

    def session(self, model: Path | bytes, options: Any) -> Any:
        providers = list(dict.fromkeys([self.provider, CPU]))
        session = runtime().InferenceSession(model, options, providers=providers, enable_fallback=False)
        if self.provider not in session.get_providers():
            raise OnnxfuseError(f"onnxruntime could not start its {self.provider}; or use --device cpu")
        return session
