"""The C compiler and linker: ziglang's clang, or the one that `CC` names."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from onnxfuse.customops.cache import cached, folder
from onnxfuse.errors import OnnxfuseError

RUNTIME = Path(__file__).with_name("runtime")

# The numerics rest on the second line: no product and sum are fused unasked, and integers wrap around.
FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv"),
)

# In the order that the runtime's onnxfuse_isa() counts them, with the flags that each is compiled with.
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")
_ISAS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {"baseline": (), "avx2": _AVX2, "avx512": _AVX512},
    "aarch64": {"baseline": ()},
}
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
# Without these, Zig's first link spends seconds on building runtimes of its own that a library never calls.
_LEAN = ("-O2", "-rtlib=none", "-Wl,-z,defs")
# Zig's name for each system, and the suffix of its libraries. glibc 2.17 is as old as onnxruntime goes.
_SYSTEMS = {
    "Linux": ("linux-gnu.2.17", ".so"),
    "Darwin": ("macos", ".dylib"),
    "Windows": ("windows-gnu", ".dll"),
}


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    machine: str
    suffix: str
    flags: tuple[str, ...] = FLAGS
    link_flags: tuple[str, ...] = ()

    @property
    def isas(self) -> Mapping[str, tuple[str, ...]]:
        return _ISAS[self.machine]

    def compile(self, source: str, flags: Sequence[str] = ()) -> bytes:
        """An object file. The source may include the runtime's headers."""
        arguments = [*self.flags, *flags, f"-I{RUNTIME}", "-c"]
        recipe = [*self._identity, *self.flags, *flags, headers(), source]
        return cached(recipe, lambda: self._run(arguments, {"source.c": source.encode()}))

    def link(self, objects: Sequence[bytes], flags: Sequence[str] = ("-shared", "-s")) -> bytes:
        files = {f"{number}.o": content for number, content in enumerate(objects)}
        flags = [*flags, *self.link_flags]
        recipe = [*self._identity, *flags, *(content.hex() for content in objects)]
        return cached(recipe, lambda: self._run([*flags, "-lm"], files))

    @property
    def _identity(self) -> tuple[str, ...]:
        return *self.command[1:], _version(self.command)

    def _run(self, arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="onnxfuse-") as work:
            for name, content in files.items():
                Path(work, name).write_bytes(content)
            # Zig keeps its C runtime in the global cache. We keep the objects, so its local one can go.
            caches = {"ZIG_GLOBAL_CACHE_DIR": str(folder("zig")), "ZIG_LOCAL_CACHE_DIR": work}
            _execute([*self.command, *files, *arguments, "-o", "product"], work, caches)
            return Path(work, "product").read_bytes()


def zig(machine: str, system: str) -> tuple[str, ...]:
    program = importlib.metadata.distribution("ziglang").locate_file("ziglang/zig")
    return str(program), "cc", "-target", f"{machine}-{system}", "-g0"


def host() -> Toolchain:
    """The toolchain that builds for this machine."""
    machine = platform.machine().lower()
    machine = _MACHINES.get(machine, machine)
    if machine not in _ISAS or platform.system() not in _SYSTEMS:
        raise OnnxfuseError(f"onnxfuse cannot build for {platform.system()} on {machine}")
    system, suffix = _SYSTEMS[platform.system()]
    if command := tuple(shlex.split(os.environ.get("CC", ""))):
        return Toolchain(command, machine, suffix)
    return Toolchain(zig(machine, system), machine, suffix, link_flags=_LEAN if suffix == ".so" else ())


@cache
def _version(command: tuple[str, ...]) -> str:
    # Later lines say where the compiler is installed, which changes nothing that it makes.
    return _execute([*command, "--version"], None, {"ZIG_GLOBAL_CACHE_DIR": str(folder("zig"))}).split("\n")[
        0
    ]


@cache
def headers() -> str:
    """All the .h and .cuh files, since any source may include them."""
    return "".join(path.read_text(encoding="utf-8") for path in sorted(RUNTIME.glob("*h")))


def _execute(command: Sequence[str], cwd: str | None, environment: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise OnnxfuseError(f"cannot run the C compiler {command[0]!r}: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise OnnxfuseError(f"the C compiler failed: {cause}")
    return done.stdout
