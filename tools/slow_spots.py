"""Looks for graphs that fusing makes slower: python -m tools.slow_spots [COUNT] [--first SEED] [--least N]

Each seed gives a short chain of ops on a tensor of awkward shape. Odd seeds hide its sizes.
"""

import argparse
import math
import random
import statistics

import numpy as np
import onnxruntime
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from onnxfuse.format import groups
from tests.support.models import normal, parse, rewritten
from tools import sessions
from tools.costs import SLOWER, speedup

SIZES = (1, 2, 3, 4, 5, 7, 8, 10, 14, 16, 20, 28, 32, 49, 64, 85, 96, 128, 197, 256, 768, 1000, 4096, 30_000)
UNARY = ("Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Exp", "Erf", "Gelu", "LeakyRelu", "HardSwish")
BINARY = ("Add", "Mul", "Sub", "Div", "Max")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")
CASTS = (TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
TURNS = 3


class Chain:
    """Each method adds a step to the value `v<count>`, whose sizes are `shape`."""

    def __init__(self, seed, least):
        self.rng, elements = random.Random(seed), range(least, 12 * least)
        shapes = iter(lambda: self.rng.choices(SIZES, k=self.rng.randint(2, 4)), None)
        self.shape = next(shape for shape in shapes if math.prod(shape) in elements)
        self.inputs, self.constants, self.nodes = {"v0": self.shape}, {}, []
        steps = [self.unary, self.binary, self.binary, self.reduce, self.centre, self.softmax]
        steps += [self.transpose, self.cut, self.join, self.norm, self.choose, self.pad, self.gather]
        steps += [self.merge, self.repeat, self.round_trip]
        for step in self.rng.choices(steps, k=self.rng.randint(2, 4)):
            if math.prod(self.shape) in elements:
                step()

    def model(self, hides_sizes):
        def declared(shape):
            return ",".join(f"N{size}" if hides_sizes and size > 1 else str(size) for size in shape)

        inputs = ", ".join(f"float[{declared(shape)}] {name}" for name, shape in self.inputs.items())
        return parse(f"({inputs}) => (float[] {self.last}) {{ {'  '.join(self.nodes)} }}", **self.constants)

    @property
    def last(self):
        return f"v{len(self.nodes)}"

    def unary(self):
        self._add(f"{self.rng.choice(UNARY)}({self.last})")

    def binary(self):
        other = self._input([self.rng.choice([size, 1]) for size in self.shape])
        self._add(f"{self.rng.choice(BINARY)}({self.last}, {other})")

    def reduce(self):
        axes = self.rng.sample(range(len(self.shape)), self.rng.choice([1, 1, 2]))
        self._add(f"{self.rng.choice(REDUCTIONS)}({self.last}, {self._numbers(*axes)})")
        self.shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]

    def centre(self):
        whole, shape = self.last, self.shape
        self.reduce()
        self._add(f"Sub({whole}, {self.last})")
        self.shape = shape

    def softmax(self):
        self._add(f"Softmax<axis = {self.rng.choice([-1, self._axis()])}>({self.last})")

    def transpose(self):
        order = self.rng.sample(range(len(self.shape)), len(self.shape))
        self._add(f"Transpose<perm = {order}>({self.last})")
        self.shape = [self.shape[axis] for axis in order]

    def cut(self):
        axis, step = self._axis(), self.rng.choice([1, 1, 2])
        end = max(self.shape[axis] * 3 // 4, 1)
        self._add(f"Slice({self.last}, {', '.join(map(self._numbers, (0, end, axis, step)))})")
        self._resize(axis, len(range(0, end, step)))

    def join(self):
        axis = self._axis()
        self._add(f"Concat<axis = {axis}>({self.last}, {self._input(self.shape)})")
        self._resize(axis, 2 * self.shape[axis])

    def norm(self):
        self._add(f"LayerNormalization({self.last}, {self._input(self.shape[-1:])})")

    def choose(self):
        whole, other = self.last, self._input([self.rng.choice([size, 1]) for size in self.shape])
        self._add(f"Less({whole}, {other})")
        self._add(f"Where({self.last}, {whole}, {other})")

    def pad(self):
        axis = self._axis()
        self._add(f'Pad({self.last}, {self._numbers(1, 1)}, "", {self._numbers(axis)})')
        self._resize(axis, self.shape[axis] + 2)

    def gather(self):
        axis, name = self._axis(), f"order{len(self.nodes)}"
        self.constants[name] = np.array(self.rng.sample(range(self.shape[axis]), self.shape[axis]))
        self._add(f"Gather<axis = {axis}>({self.last}, {name})")

    def merge(self):
        if len(self.shape) > 2:
            self.shape = [*self.shape[:-2], math.prod(self.shape[-2:])]
            self._add(f"Reshape({self.last}, {self._numbers(*[0] * (len(self.shape) - 1), -1)})")

    def repeat(self):
        axis = self._axis()
        self._add(f"Tile({self.last}, {self._numbers(*(1 + (k == axis) for k in range(len(self.shape))))})")
        self._resize(axis, 2 * self.shape[axis])

    def round_trip(self):
        self._add(f"Cast<to = {self.rng.choice(CASTS)}>({self.last})")
        self._add(f"Cast<to = {TensorProto.FLOAT}>({self.last})")

    def _resize(self, axis, size):
        self.shape = [*self.shape[:axis], size, *self.shape[axis + 1 :]]

    def _axis(self):
        return self.rng.randrange(len(self.shape))

    def _add(self, expression):
        self.nodes.append(f"v{len(self.nodes) + 1} = {expression}")

    def _input(self, shape):
        self.inputs[name := f"x{len(self.inputs)}"] = shape
        return name

    def _numbers(self, *numbers):
        self.constants[name := f"k{'_'.join(map(str, numbers)).replace('-', 'm')}"] = np.array(numbers)
        return name


def host_can_run(model, feeds):
    """onnxruntime's own optimiser breaks a few valid graphs."""
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), sessions.pooled()).run(None, feeds)
    except InvalidArgument:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--least", type=int, default=50_000, metavar="N", help="the fewest elements")
    arguments = parser.parse_args()
    gains = []
    for seed in range(arguments.first, arguments.first + arguments.count):
        chain = Chain(seed, arguments.least)
        model, feeds = chain.model(seed % 2), {name: normal(*shape) for name, shape in chain.inputs.items()}
        fused, _ = rewritten(model)
        if not (groups.calls(fused) and host_can_run(model, feeds)):
            continue
        # A slow result must repeat, since one may be noise.
        for _ in range(TURNS):
            gain = speedup(model, fused, feeds)
            if gain >= SLOWER:
                break
        else:
            print(f"{seed}: {gain:.2f}x  {chain.inputs}  {'  '.join(chain.nodes)}", flush=True)
        gains.append(gain)
    slower, mean = sum(gain < SLOWER for gain in gains), statistics.geometric_mean(gains)
    print(f"Of {len(gains)} graphs that fuse, {slower} are slower. The geomean is {mean:.2f}x.")


if __name__ == "__main__":
    main()
