"""Joins stages into nests: lines up their axes, sorts them into passes, and orders the loops."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxfuse.devices import Device
from onnxfuse.errors import Unsupported
from onnxfuse.format.body import MAX_RANK
from onnxfuse.kernels.dtypes import width
from onnxfuse.kernels.example import Example
from onnxfuse.kernels.ir import Buffer, Value, loads
from onnxfuse.kernels.nests import MAX_CHANNELS, SHORT_REDUCED_ROW, SHORT_ROW, Nest, Pass
from onnxfuse.kernels.pieces import Piece, viewed
from onnxfuse.kernels.sizes import ONE, strides_of
from onnxfuse.kernels.stages import Stage
from onnxfuse.kernels.tensors import Walk

# Many streams of stores defeat a CPU's write buffers.
MAX_STORES = 16
MAX_OPERANDS = 80  # kernel.h's OF_MAX_OPERANDS
MAX_TRAPS = 64  # a block returns a bit for each
MAX_STRIDES = 450  # what fits the 4 KB of a CUDA kernel's parameters
# Axes of equal size can be lined up in many ways. The first few are tried.
MAX_ALIGNMENTS = 24


def nests(stages: Sequence[Stage], example: Example, device: Device) -> list[Nest]:
    """Each stage joins the first nest that it can, from the last that it depends on.

    A nest that computes its value anyway comes before the others.
    """
    drafts: list[_Draft] = []
    writers = Counter(stage.target.attr for stage in stages)
    written: dict[Buffer, int] = {}
    for stage in _after_their_totals(stages):
        first = max((written[buffer] for buffer in stage.reads if buffer in written), default=0)
        places = sorted(range(first, len(drafts)), key=lambda k: not drafts[k].computes(stage.value))
        place = next((k for k in places if drafts[k].take(stage)), len(drafts))
        if place == len(drafts):
            drafts.append(_Draft(example, device, writers, list(stage.shape)))
            drafts[-1].add(stage, range(len(stage.shape)), once=False)
        written[stage.target.attr] = max(place, written.get(stage.target.attr, 0))
    finished = [draft.finish() for draft in drafts]
    for nest in finished:
        if len(nest.operands) > _most_operands(nest.rank) or len(nest.traps) > MAX_TRAPS:
            raise Unsupported("its kernel would be too large")
    return finished


def _after_their_totals(stages: Sequence[Stage]) -> list[Stage]:
    """A value that is both stored and reduced waits for the reduction, which has less choice of a nest."""
    ordered = list(stages)
    for stage in (stage for stage in stages if not stage.fold):
        place = ordered.index(stage)
        for k, later in enumerate(ordered[place + 1 :], place + 1):
            if stage.target.attr in later.reads:
                break
            if later.fold and stage.value in later.values:
                ordered.insert(k, ordered.pop(place))
                break
    return ordered


def _most_operands(rank: int) -> int:
    return min(MAX_OPERANDS, MAX_STRIDES // (rank + 1))


@dataclass
class _Member:
    stage: Stage
    axes: Sequence[int]  # the nest's axis for each of the stage's
    once: bool
    after: int  # how many passes must come first


@dataclass
class _Draft:
    example: Example
    device: Device
    writers: Counter[Buffer]
    shape: list[Value]
    members: list[_Member] = field(default_factory=list)
    reduced: frozenset[int] | None = None

    def take(self, stage: Stage) -> bool:
        operands = len(stage.loads) + sum(len(member.stage.loads) + 1 for member in self.members) + 1
        # The stage may add axes to the nest, so room is left for two.
        if len(self.members) == MAX_STORES or operands > _most_operands(len(self.shape) + 2):
            return False
        if not self.example.count(stage.shape) or not self.example.count(self.shape):
            return False
        sources = [member for member in self.members if member.stage.target.attr in stage.reads]
        for once in [False, True] if self.reduced and sources and not stage.fold else [False]:
            fitting = (
                axes for axes in self._alignments(stage, once) if self._fits(stage, axes, sources, once)
            )
            scored = [(self._shared(stage, axes), axes) for axes in fitting]
            shared, axes = max(scored, key=lambda pair: pair[0], default=(0, []))
            long = [axis for axis, size in zip(axes, stage.shape, strict=False) if self.example[size] != 1]
            if scored and (shared or long == sorted(long)):
                self.add(stage, axes, once)
                return True
        return False

    def computes(self, value: Value) -> bool:
        return value.op != "load" and any(value in member.stage.values for member in self.members)

    def add(self, stage: Stage, axes: Sequence[int], once: bool) -> None:
        self.shape += [ONE] * (max(axes, default=-1) + 1 - len(self.shape))
        after = max((m.after + 1 for m in self.members if m.stage.target.attr in stage.reads), default=0)
        self.members.append(_Member(stage, axes, once, after))
        if stage.fold:
            self.reduced = self._reduced(stage, axes)

    def _reduced(self, stage: Stage, axes: Sequence[int]) -> frozenset[int]:
        return frozenset(axes[k] for k in stage.reduced if self.example[stage.shape[k]] != 1)

    def _alignments(self, stage: Stage, once: bool) -> Iterator[list[int]]:
        """Ways to give each of a stage's axes one of the nest's with the same expected size."""
        skipped = (self.reduced or ()) if once else ()
        mine = [1 if axis in skipped else size for axis, size in enumerate(self.example.of(self.shape))]
        theirs = self.example.of(stage.shape)
        figures = sorted(set(theirs) - {1})
        if sorted(size for size in mine if size != 1) != sorted(size for size in theirs if size != 1):
            return
        # An axis that is expected to have size 1 goes where it would fit if it had not.
        units = [k for k, size in enumerate(theirs) if size == 1]
        free = [axis for axis, size in enumerate(mine) if size == 1]
        chosen: dict[int, int] = {}
        for rule in (
            lambda k, axis: stage.shape[k] is not ONE and self.shape[axis] is stage.shape[k],
            lambda k, axis: len(theirs) - k == len(mine) - axis,
            lambda k, axis: True,
        ):
            for k, axis in itertools.product(units, free):
                if k not in chosen and axis not in chosen.values() and rule(k, axis):
                    chosen[k] = axis
        chosen.update(zip([k for k in units if k not in chosen], range(len(mine), MAX_RANK), strict=False))
        long = [k for figure in figures for k, size in enumerate(theirs) if size == figure]
        orders = (
            itertools.islice(
                itertools.permutations(k for k, size in enumerate(mine) if size == figure), MAX_ALIGNMENTS
            )
            for figure in figures
        )
        for parts in itertools.islice(itertools.product(*orders), MAX_ALIGNMENTS):
            chosen.update(zip(long, itertools.chain(*parts), strict=True))
            yield [chosen[k] for k in range(len(theirs))]

    def _walk(self, access: Value, stage: Stage, axes: Sequence[int]) -> dict[int, int]:
        """The strides that an access is expected to move by, by the nest's axis."""
        moves = zip(
            axes, self.example.of(strides_of(access, len(axes))), self.example.of(stage.shape), strict=True
        )
        return {axis: stride for axis, stride, size in moves if stride and size != 1}

    def _fits(self, stage: Stage, axes: Sequence[int], sources: Sequence[_Member], once: bool) -> bool:
        """Whether it reduces what the nest does, and reads each earlier result where that was written."""
        if stage.fold and self.reduced not in (None, self._reduced(stage, axes)):
            return False
        for source in sources:
            target = source.stage.target
            reads = [value for value in stage.values if value.attr == target.attr]
            # A CUDA thread holds the totals of its row, but not what other threads have stored.
            if self.writers[target.attr] > 1 or (self.device is Device.CUDA and not source.stage.fold):
                return False
            if any(x.op != "load" or self.example[x.args[0]] for x in reads) or (
                once and not (source.once or source.stage.fold)
            ):
                return False
            if any(
                self._walk(x, stage, axes) != self._walk(target, source.stage, source.axes) for x in reads
            ):
                return False
        return True

    def _shared(self, stage: Stage, axes: Sequence[int]) -> int:
        def touched(member: _Member) -> set[object]:
            accesses = [*member.stage.loads, member.stage.target]
            return {
                (x.attr, frozenset(self._walk(x, member.stage, member.axes).items()))
                for x in accesses
                if x.attr
            }

        return len(touched(_Member(stage, axes, False, 0)) & set().union(*map(touched, self.members)))

    def _order(self) -> list[int]:
        """The axes, outermost first, as most of the memory lies."""
        sizes = self.example.of(self.shape)
        long = [axis for axis, size in enumerate(sizes) if size != 1]
        # A store counts for more than a load. A CUDA kernel can transpose only what it loads.
        of_load = 0 if self.device is Device.CUDA and self.reduced is None else 2
        # What a later pass reads back is mostly private, and lies as the loops run.
        read_back = {m.stage.target.attr for m in self.members} & set().union(
            *(m.stage.reads for m in self.members)
        )
        votes: Counter[tuple[int, ...]] = Counter()
        for member in self.members:
            for access, weight in [
                (member.stage.target, 3),
                *((x, of_load) for x in member.stage.loads if x.attr),
            ]:
                walk = self._walk(access, member.stage, member.axes)
                if len(walk) == len(long) and access.attr not in read_back:
                    by_stride = sorted((-abs(stride), axis) for axis, stride in walk.items())
                    votes[tuple(axis for _, axis in by_stride)] += weight * width(access.dtype)
        ordered = max(votes, key=votes.__getitem__, default=tuple(long))
        if self.device is Device.CPU and (run := self._fetched_run()) is not None:
            ordered = (*(axis for axis in ordered if axis != run), run)
        elif self.device is Device.CPU and self.reduced:
            # Short rows leave lanes idle, so such an order needs twice the votes.
            ordered = max(
                votes, key=lambda axes: votes[axes] * (1 + (self._row(axes)[1] >= SHORT_ROW)), default=ordered
            )
            ordered = self._turned(ordered)
        return [ordered[long.index(axis)] if axis in long else axis for axis in range(len(sizes))]

    def _fetched_run(self) -> int | None:
        """A long axis along which a fetch is consecutive. Along any other, it goes lane by lane."""
        for member in self.members:
            positions = [value.args[2] for value in member.stage.values if value.op == "fetch"]
            for index in (x for x in loads(positions) if not x.attr):
                for axis, stride in self._walk(index, member.stage, member.axes).items():
                    if stride == 1 and self.example[self.shape[axis]] >= SHORT_ROW:
                        return axis
        return None

    def _row(self, axes: tuple[int, ...]) -> tuple[int, int]:
        """Where a row starts among these axes, and its elements.

        It is the last axes, while they are all reduced or all kept: the runtime will mostly merge those.
        """
        kinds = [axis in (self.reduced or ()) for axis in axes]
        start = len(axes) - len(list(itertools.takewhile(lambda kind: kind == kinds[-1], kinds[::-1])))
        return start, self.example.count(self.shape[axis] for axis in axes[start:])

    def _turned(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Rows that are too short go outermost, so that vectors run across them, as in tiling.c."""
        start, length = self._row(axes)
        is_short = length < SHORT_REDUCED_ROW if axes[-1] in (self.reduced or ()) else length <= MAX_CHANNELS
        rows = self.example.count(self.shape[axis] for axis in axes[:start])
        return axes[start:] + axes[:start] if is_short and rows >= SHORT_REDUCED_ROW else axes

    def finish(self) -> Nest:
        order = self._order()
        passes: dict[tuple[int, bool], list[Stage]] = {}
        for member in sorted(self.members, key=lambda member: (member.after, member.once)):
            stage = _lined_up(member.stage, [order.index(axis) for axis in member.axes], len(order))
            passes.setdefault((member.after, member.once), []).append(stage)
        stages = [stage for same in passes.values() for stage in same]
        read = loads(stage.value for stage in stages)
        operands = read + [stage.target for stage in stages]
        sizes = self.example.of(self.shape[axis] for axis in order)
        return Nest(
            tuple(Pass(tuple(same), once) for (_, once), same in passes.items()),
            sizes,
            {x: self.example[x.args[0]] for x in operands},
            {x: self.example.of(strides_of(x, len(order))) for x in operands},
            frozenset(map(order.index, self.reduced or ())),
            {x: stage for x in read for stage in stages if x.attr == stage.target.attr},
        )


def _lined_up(stage: Stage, axes: Sequence[int], rank: int) -> Stage:
    shape = tuple(stage.shape[axes.index(k)] if k in axes else ONE for k in range(rank))
    target, value = (
        viewed(Piece(x), list(map(Walk, axes)), shape).element for x in (stage.target, stage.value)
    )
    return replace(
        stage, shape=shape, target=target, value=value, reduced=tuple(axes[k] for k in stage.reduced)
    )
