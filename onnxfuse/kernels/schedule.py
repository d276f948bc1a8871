"""Where each value is computed: in which loop nest, and whether inside or outside its inner loop."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxfuse.devices import Device
from onnxfuse.errors import Unsupported
from onnxfuse.format.body import Body
from onnxfuse.kernels.dtypes import BOOL, width
from onnxfuse.kernels.functions.casts import decode, encode
from onnxfuse.kernels.ir import Buffer, Value, axes, callee, load, substitute, walk
from onnxfuse.kernels.lower import ONE, Check, broadcast, lower, sources
from onnxfuse.kernels.primitives import PRIMITIVES

# Below this much work, computing a value again costs no more than loading it from a scratch buffer.
WORTH_STORING = 10
# Many streams of stores defeat a CPU's write buffers.
MAX_STORES = 16
MAX_OPERANDS = 160  # kernel.h's OF_MAX_OPERANDS
MAX_STRIDES = 460  # what fits the 4 KB of a CUDA kernel's parameters
# With more work than this, other warps hide a load's latency, and a second copy of the code only takes room.
HEAVY = 100


@dataclass(frozen=True)
class Store:
    """Each element of `buffer` is `value` at its indices."""

    buffer: Buffer
    value: Value


@dataclass(frozen=True)
class Nest:
    """One pass over stores that are expected to have one shape. If they do not, it runs once for each.

    `uniform` holds the loads that are expected not to change along the inner loop, and `dense` those
    that are expected to have the nest's own shape.
    """

    stores: tuple[Store, ...]
    uniform: frozenset[Value]
    dense: frozenset[Value]

    @property
    def rank(self) -> int:
        return max(len(store.buffer.shape) for store in self.stores)

    @cached_property
    def values(self) -> list[Value]:
        return computed(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Value]:
        return [value for value in self.values if value.op == "load"]

    @property
    def depth(self) -> int:
        """How many loads of each operand a CUDA thread has in flight."""
        return 1 if self.work > HEAVY else 2

    def places(self, uniform: frozenset[Value]) -> tuple[list[Value], list[Value]]:
        """The values computed before the inner loop, and those computed in it."""
        inside: dict[Value, None] = {}
        for value in self.values:
            if value not in uniform if value.op == "load" else any(arg in inside for arg in value.args):
                inside[value] = None
        return [value for value in self.values if value not in inside], list(inside)

    @cached_property
    def work(self) -> int:
        """The cost of one element, in float32 additions."""
        return work(self.places(self.uniform)[1]) + len(self.loads) + len(self.stores)


@dataclass(frozen=True)
class Kernel:
    body: Body
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    checks: tuple[Check, ...]
    nests: tuple[Nest, ...]


def computed(roots: Iterable[Value]) -> list[Value]:
    """The values under `roots` in an order to compute them in. Loads get their indices from the loops."""
    return walk(roots, lambda value: value.op == "load")


def work(values: Iterable[Value]) -> int:
    total = 0
    for value in values:
        if value.op == "call":
            total += work(walk([value.attr.traced(value.args)]))
        elif value.op in PRIMITIVES:
            total += PRIMITIVES[value.op].work * (2 if width(value.dtype) == 8 else 1)
    return total


def with_routines(values: Iterable[Value]) -> list[Value]:
    """The values, each after those of the routine that it calls."""
    found: dict[Value, None] = {}
    for value in values:
        if called := callee(value):
            found.update(dict.fromkeys(with_routines(walk([called[0].traced(called[1])]))))
        found[value] = None
    return list(found)


def schedule(body: Body, device: Device = Device.CPU) -> Kernel:
    lowered = lower(body)
    stores = [
        Store(Buffer(f"y{number}", tensor.dtype, tensor.shape), encode(tensor.element, tensor.dtype))
        for number, tensor in enumerate(lowered.outputs)
    ]
    planner = _Planner(body, device)
    for together in planner.by_shape(stores, lowered.checks):
        planner.add(together)
    outputs = tuple(store.buffer for store in stores)
    scratch = tuple(planner.scratch.values())
    return Kernel(body, lowered.inputs, outputs, scratch, lowered.checks, tuple(planner.nests))


class _Planner:
    """Builds nests from what the sizes are expected to be. A wrong expectation costs only time."""

    def __init__(self, body: Body, device: Device) -> None:
        # On a GPU, another nest is another launch, and arithmetic hides behind the memory traffic.
        self._worth_storing = WORTH_STORING if device is Device.CPU else math.inf
        self.nests: list[Nest] = []
        self.scratch: dict[Value, Buffer] = {}
        self._body = body

    def by_shape(self, stores: Sequence[Store], checks: Sequence[Check]) -> list[list[Store]]:
        """Sizes that meet in a broadcast, and are not expected to be 1, are expected to be equal."""
        peers: dict[Value, frozenset[Value]] = {}
        for check in checks:
            met = [source for size in check.sizes for source in self._large(size)]
            merged = frozenset(met).union(*(peers.get(source, ()) for source in met))
            peers.update(dict.fromkeys(merged, merged))

        alike = defaultdict(list)
        for store in stores:
            sizes = enumerate(reversed(store.buffer.shape))
            key = frozenset((k, peers.get(s, s)) for k, size in sizes for s in self._large(size))
            alike[key].append(store)
        return [same[k : k + MAX_STORES] for same in alike.values() for k in range(0, len(same), MAX_STORES)]

    def add(self, stores: Sequence[Store]) -> None:
        """Add a nest, after one for each costly value that it would compute many times over."""
        values = computed(store.value for store in stores)
        spans = self._spans(values)
        loops = frozenset().union(*spans.values())
        operands = (arg for value in values if spans[value] == loops for arg in value.args)
        repeated = [value for value in dict.fromkeys(operands) if spans.get(value, loops) != loops]
        stored = {v: self._stored(v) for v in repeated if work(computed([v])) >= self._worth_storing}
        new = substitute((store.value for store in stores), stored)

        stores = [Store(store.buffer, new[store.value]) for store in stores]
        loads = [value for value in computed(store.value for store in stores) if value.op == "load"]
        spans = self._spans(loads)
        uniform = frozenset(x for x in loads if loops and max(loops) not in spans[x])
        nest = Nest(tuple(stores), uniform, frozenset(x for x in loads if spans[x] == loops))
        if len(loads) + len(stores) > min(MAX_OPERANDS, MAX_STRIDES // (nest.rank + 1)):
            raise Unsupported("its group would read too many tensors")
        self.nests.append(nest)

    def _stored(self, value: Value) -> Value:
        if value not in self.scratch:
            self.scratch[value] = Buffer(f"t{len(self.scratch)}", value.dtype, _shape(value))
            self.add([Store(self.scratch[value], encode(value, BOOL) if value.dtype == BOOL else value)])
        buffer = self.scratch[value]
        return decode(load(buffer, axes(len(buffer.shape))), buffer.dtype)

    def _large(self, size: Value) -> list[Value]:
        return [s for s in sources(size) if not self._body.inputs[s.attr[0]].unit[s.attr[1]]]

    def _spans(self, values: Iterable[Value]) -> dict[Value, frozenset[int]]:
        """The axes along which each value is expected to change."""
        spans: dict[Value, frozenset[int]] = {}
        for value in values:
            if value.op == "load":
                indexed = zip(value.args, value.attr.shape, strict=True)
                spans[value] = frozenset(index.attr for index, size in indexed if self._large(size))
            else:
                spans[value] = frozenset().union(*(spans[arg] for arg in value.args))
        return spans


def _shape(value: Value) -> tuple[Value, ...]:
    """The broadcast of the shapes of all that a value loads."""
    sizes: dict[int, Value] = {}
    for source in computed([value]):
        if source.op == "load":
            for index, size in zip(source.args, source.attr.shape, strict=True):
                sizes[index.attr] = broadcast(sizes.get(index.attr, ONE), size)
    return tuple(sizes.get(position, ONE) for position in range(min(sizes, default=0), 0))
