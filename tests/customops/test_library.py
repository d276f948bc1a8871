import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxfuse import OnnxfuseError, can_fuse
from onnxfuse.customops import cache
from onnxfuse.customops.toolchain import RUNTIME, Toolchain, host
from tests.support.c_host import HEADER
from tests.support.models import kernel_of, normal, parse, rewritten
from tests.support.running import kernel_session, library_of

GRAPH = "(float[N] x) => (float[N] y) { e = Exp(x)  y = Neg(e) }"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.skipif(not HEADER.is_file(), reason="needs ONNXRUNTIME_HEADER, the path of onnxruntime_c_api.h")
def test_declarations_match_onnxruntimes_header():
    ours = (RUNTIME / "ort.h").read_text()
    fields = re.findall(r"\*([A-Z]\w+)", ours[ours.index("struct ort_op {") :])
    lines = [
        f'#include "{HEADER}"\n#include "ort.h"',
        "#define SLOT(slot, result, name, parameters) _Static_assert(offsetof(OrtApi, name) == 8 * slot, #name);",
        "ORT_FUNCTIONS(SLOT)",
        *(
            f'_Static_assert(offsetof(OrtCustomOp, {name}) == offsetof(ort_op, {name}), "");'
            for name in fields
        ),
        '_Static_assert(OrtMemTypeCPUInput == +ORT_MEMORY_OF_HOST && OrtMemTypeDefault == +ORT_MEMORY_OF_PROVIDER, "");',
        '_Static_assert(sizeof(OrtCustomOp) == sizeof(ort_op), "");',
        '_Static_assert(ORT_FAIL == +ORT_ERROR_FAIL && ORT_INVALID_ARGUMENT == +ORT_ERROR_INVALID_ARGUMENT, "");',
    ]
    assert len(fields) == 25
    assert host().compile("\n".join(lines))


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_library_stands_alone():
    def read(option):
        return subprocess.check_output(
            ["readelf", "-W", option, library_of([kernel_of(GRAPH)]).path], text=True
        )

    needed = re.findall(r"NEEDED.*\[(\w+)", read("-d"))
    exported = re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", read("--dyn-syms"))
    assert set(needed) <= {"libc", "libm", "libpthread", "libdl", "ld"}
    assert {name for name in exported if not name.startswith("onnxfuse_")} == {"RegisterCustomOps"}


def test_old_onnxruntime_is_told_the_version_needed():
    messages = []
    create_status = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(
        lambda _, m: messages.append(m) or 1
    )
    table = ctypes.pointer(create_status)
    version = ctypes.create_string_buffer(b"1.23.0")
    get_api = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)(
        lambda v: ctypes.addressof(table.contents) * (v < 24)
    )
    get_version = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(version))
    base = (ctypes.c_void_p * 2)(*(ctypes.cast(f, ctypes.c_void_p) for f in (get_api, get_version)))
    assert ctypes.CDLL(library_of([kernel_of(GRAPH)]).path).RegisterCustomOps(None, base)
    assert messages == [b"onnxfuse's libraries need onnxruntime 1.24 or newer; this is 1.23.0"]


def test_one_session_serves_many_threads():
    session = kernel_session(rewritten(parse(GRAPH))[0])
    inputs = [normal(size) for size in range(1, 300_000, 9973)]
    with ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
            np.testing.assert_allclose(y, -np.exp(x), rtol=1e-6)


def test_cache_makes_a_product_once(empty_cache):
    assert [cache.cached(["a"], lambda product=product: product) for product in (b"1", b"2")] == [b"1", b"1"]


def test_damaged_entry_is_made_again(empty_cache):
    cache.cached(["a"], lambda: b"product")
    (entry,) = (empty_cache / "built").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached(["a"], lambda: b"again") == b"again"


def test_concurrent_writers_see_whole_entries(empty_cache):
    def fetch(number):
        return cache.cached([str(number // 8)], lambda: bytes([number // 8]) * 1_000_000)

    with ThreadPoolExecutor(8) as pool:
        assert all(got == bytes([k // 8]) * 1_000_000 for k, got in enumerate(pool.map(fetch, range(160))))
    assert len(list((empty_cache / "built").iterdir())) == 20


def test_compiler_error_is_one_line():
    with pytest.raises(OnnxfuseError, match=r"^the C compiler failed: [^\n]*error[^\n]*$"):
        host().compile("not C")


def test_missing_compiler_is_named(monkeypatch):
    with pytest.raises(OnnxfuseError, match="cannot run the C compiler 'no-such-cc'"):
        Toolchain(("no-such-cc",), "x86_64", ".so").compile("")
    assert can_fuse("cpu")
    monkeypatch.setenv("CC", "no-such-cc")
    assert not can_fuse("cpu")
