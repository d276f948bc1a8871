"""Libraries for other machines. Zig's first Windows link takes minutes, so tools/targets.py has that."""

import platform
import re
import struct
from pathlib import Path

import pytest

from onnxfuse import OnnxfuseError
from onnxfuse.customops import toolchain
from onnxfuse.customops.build import build
from onnxfuse.customops.cache import loadable
from onnxfuse.customops.toolchain import TARGETS, for_target
from tests.support.models import kernel_of

GRAPH = "(float[N] x) => (float[N] y) { e = Exp(x)  y = Neg(e) }"


def test_wrong_name_lists_the_right_ones():
    with pytest.raises(OnnxfuseError, match=f"no target 'arm'; the targets are {', '.join(TARGETS)}$"):
        for_target("arm")


@pytest.mark.parametrize(
    ("system", "machine", "python", "target"),
    [
        ("Linux", "x86_64", "linux-x86_64", "linux-x86_64"),
        ("Linux", "aarch64", "linux-aarch64", "linux-aarch64"),
        ("Darwin", "arm64", "macosx-11.0-universal2", "macos-arm64"),
        ("Windows", "AMD64", "win-amd64", "windows-x86_64"),
        ("Windows", "ARM64", "win-amd64", "windows-x86_64"),
    ],
)
def test_each_host_is_one_of_the_targets(system, machine, python, target, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(toolchain.sysconfig, "get_platform", lambda: python)
    assert for_target(None) == for_target(target)
    assert [name for name in TARGETS if for_target(name).runs_here] == [target]


def test_named_target_ignores_cc(monkeypatch):
    monkeypatch.setenv("CC", "gcc -m64")
    assert for_target(None).command == ("gcc", "-m64")
    assert "x86_64-linux-gnu.2.17" in for_target("linux-x86_64").command


@pytest.mark.parametrize(("target", "machine"), [("linux-x86_64", 62), ("linux-aarch64", 183)])
def test_linux_library_needs_only_an_old_glibc(target, machine):
    library = build([kernel_of(GRAPH)], "domain", for_target(target))
    assert struct.unpack_from("<4s14xH", library) == (b"\x7fELF", machine)
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library))) <= 17


def test_macos_library_is_for_arm_and_signed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library = build([kernel_of(GRAPH)], "domain", for_target("macos-arm64"))
    assert struct.unpack_from("<II4xI", library) == (0xFEEDFACF, 0x0100000C, 6)
    assert b"\xfa\xde\x0c\xc0" in library  # without a signature, macOS on Arm loads nothing
    assert not list(tmp_path.iterdir())


def test_cache_accepts_a_file_that_windows_will_not_replace(tmp_path, monkeypatch):
    def lose_the_race(draft, path):
        path.write_bytes(b"library")
        raise PermissionError

    monkeypatch.setenv("ONNXFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr(Path, "replace", lose_the_race)
    assert loadable(b"library", ".dll").read_bytes() == b"library"
    with pytest.raises(PermissionError):
        loadable(b"another", ".dll")
