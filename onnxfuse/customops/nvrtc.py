"""CUDA source to cubins and PTX, through CuPy's NVRTC. No GPU and no CUDA toolkit is needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxfuse.customops.cache import cached
from onnxfuse.customops.toolchain import RUNTIME, headers
from onnxfuse.errors import OnnxfuseError

# A cubin also runs on later GPUs of its generation, so these serve every GPU from Turing to Blackwell.
COMMON = (75, 80, 90, 100, 120)
# The numerics rest on the second line.
OPTIONS = (
    *("--std=c++17", "--device-as-default-execution-space"),
    *("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"),
)


@dataclass(frozen=True)
class Target:
    architecture: int
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}"


def targets(architectures: Sequence[int] = ()) -> list[Target]:
    """In the order that a GPU tries them: the newest cubin first, and PTX for what none of them serves."""
    known = _nvrtc().getSupportedArchs()
    if unknown := [architecture for architecture in architectures if architecture not in known]:
        raise OnnxfuseError(f"NVRTC has no architecture {unknown[0]}; it has {', '.join(map(str, known))}")
    chosen = sorted(set(architectures) or set(COMMON) & set(known), reverse=True)
    return [*map(Target, chosen), Target(chosen[-1], is_ptx=True)]


def image(source: str, target: Target) -> bytes:
    recipe = [str(_nvrtc().getVersion()), str(target), *OPTIONS, headers(), source]
    return cached(recipe, lambda: compile_source(source, target)[0])


def compile_source(source: str, target: Target, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """The cubin or the PTX, and the compiler's log."""
    nvrtc = _nvrtc()
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, *options, f"-I{RUNTIME}", f"--gpu-architecture={target}"])
        return (nvrtc.getPTX if target.is_ptx else nvrtc.getCUBIN)(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        lines = [line for line in nvrtc.getProgramLog(program).splitlines() if "error" in line]
        raise OnnxfuseError(f"NVRTC failed: {lines[0] if lines else error}") from None
    finally:
        nvrtc.destroyProgram(program)


def _nvrtc() -> Any:
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError):
        raise OnnxfuseError(
            "building for CUDA needs CuPy and NVRTC: pip install cupy-cuda13x nvidia-cuda-nvrtc"
        ) from None
    return nvrtc
