"""The least time that an x86 machine's cores could take over a subgraph."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_int64
from functools import cache
from pathlib import Path

from onnxfuse.customops import toolchain
from onnxfuse.customops.cache import loadable
from onnxfuse.kernels.ir import work
from tests.support.running import runnable_isas
from tools.sessions import THREADS

SECONDS = 0.05


@cache
def _loops():
    host = toolchain.host()
    flags = list(host.isas.values())[runnable_isas()[-1]]
    product = host.link([host.compile(Path(__file__).with_suffix(".c").read_text(), flags)])
    loops = ctypes.CDLL(loadable(product, host.suffix))
    loops.move.restype = loops.compute.restype = c_double
    return loops


def _on_every_thread(function, *arguments):
    with ThreadPoolExecutor(THREADS) as pool:
        return max(pool.map(lambda _: function(*arguments, c_double(SECONDS)), range(THREADS)))


def of_memory(read, written):
    """Each thread reads and writes its share, through the caches or past them, whichever is faster."""
    shares = c_int64(read // THREADS), c_int64(written // THREADS)
    return min(_on_every_thread(_loops().move, *shares, streams) for streams in (0, 1))


def of_arithmetic(kernels):
    """The operations are those of our own formulas, at the sizes that the kernels were planned for."""
    operations = sum(
        work(each.places(nest.uniform(each))[1]) * math.prod(nest.sizes)
        for kernel in kernels
        for nest in kernel.plans[-1].nests
        for each in nest.passes
        if not each.once
    )
    return operations * _on_every_thread(_loops().compute) / THREADS
