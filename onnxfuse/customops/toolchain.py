"""The C compiler and linker for each target: ziglang's clang, or the one that `CC` names."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shlex
import subprocess
import sysconfig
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
_MACHINES = {"arm64": "aarch64"}
_SUFFIXES = {"Linux": ".so", "Darwin": ".dylib", "Windows": ".dll"}
# By a library's suffix: Zig's name for the system, which is no newer than onnxruntime needs, and link flags.
# Without -rtlib=none, Zig's first link spends seconds on a runtime that only Windows' stack probes call.
_SYSTEMS = {
    ".so": ("linux-gnu.2.17", ("-O2", "-rtlib=none", "-Wl,-z,defs")),
    ".dylib": ("macos.13.0", ("-O2", "-rtlib=none")),
    ".dll": ("windows-gnu", ("-O2",)),
}
TARGETS = {
    "linux-x86_64": ("x86_64", ".so"),
    "linux-aarch64": ("aarch64", ".so"),
    "macos-arm64": ("aarch64", ".dylib"),
    "windows-x86_64": ("x86_64", ".dll"),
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

    @property
    def runs_here(self) -> bool:
        """Whether this process can load the libraries."""
        return (self.machine, self.suffix) == _here()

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
            _execute([*self.command, *files, *arguments, "-o", "product"], work)
            return Path(work, "product").read_bytes()


def _zig(machine: str, system: str) -> tuple[str, ...]:
    program = importlib.metadata.distribution("ziglang").locate_file("ziglang/zig")
    return str(program), "cc", "-target", f"{machine}-{system}", "-g0"


def for_target(name: str | None) -> Toolchain:
    """The toolchain for one of TARGETS, or for this machine if `name` is None.

    A named target ignores `CC`, whose libraries would need this machine's C runtime.
    """
    if name is None:
        return host()
    if name not in TARGETS:
        raise OnnxfuseError(f"there is no target {name!r}; the targets are {', '.join(TARGETS)}")
    return _with_zig(*TARGETS[name])


def host() -> Toolchain:
    """The toolchain that builds for this machine."""
    machine, suffix = _here()
    if machine not in _ISAS or not suffix:
        raise OnnxfuseError(f"onnxfuse cannot build for {platform.system()} on {machine}")
    # By POSIX's rules, the backslashes of a Windows path would be escapes.
    named = os.environ.get("CC", "").replace(os.sep, "/")
    if command := tuple(shlex.split(named)):
        return Toolchain(command, machine, suffix)
    return _with_zig(machine, suffix)


def _here() -> tuple[str, str]:
    """The machine and the suffix of the libraries that this process can load."""
    # Windows on Arm reports its own machine even to the x86-64 Python that it emulates.
    machine = "x86_64" if sysconfig.get_platform() == "win-amd64" else platform.machine().lower()
    return _MACHINES.get(machine, machine), _SUFFIXES.get(platform.system(), "")


def _with_zig(machine: str, suffix: str) -> Toolchain:
    system, link_flags = _SYSTEMS[suffix]
    return Toolchain(_zig(machine, system), machine, suffix, link_flags=link_flags)


@cache
def _version(command: tuple[str, ...]) -> str:
    # For some targets, Zig leaves an object file in the current folder even when it only tells its version.
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as work:
        said = _execute([*command, "--version"], work)
    # Later lines say where the compiler is installed, which changes nothing that it makes.
    return said.partition("\n")[0]


@cache
def headers() -> str:
    """All the .h and .cuh files, since any source may include them."""
    return "".join(path.read_text(encoding="utf-8") for path in sorted(RUNTIME.glob("*h")))


def _execute(command: Sequence[str], work: str) -> str:
    # Zig keeps its C runtime in the global cache. We keep the objects, so its local one can go.
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(folder("zig")), "ZIG_LOCAL_CACHE_DIR": work}
    try:
        done = subprocess.run(
            command, cwd=work, env=environment, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise OnnxfuseError(f"cannot run the C compiler {command[0]!r}: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise OnnxfuseError(f"the C compiler failed: {cause}")
    return done.stdout
