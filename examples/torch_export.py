"""A PyTorch module, exported, fused and run. Needs torch and onnxscript."""

import numpy as np
import torch

import onnxfuse


class Block(torch.nn.Module):
    """An RMS norm and a gated feed-forward layer, as in Llama."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(width))
        self.up = torch.nn.Linear(width, 4 * width, bias=False)
        self.down = torch.nn.Linear(2 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        gate, value = self.up(normed).chunk(2, -1)
        return x + self.down(torch.nn.functional.silu(gate) * value)


block = Block(64).eval()
torch.onnx.export(block, (torch.randn(2, 16, 64),), "block.onnx", dynamic_shapes=[{0: "batch", 1: "tokens"}])

result = onnxfuse.optimize("block.onnx")
session = onnxfuse.session(result.model)

x = torch.randn(3, 50, 64)
(y,) = session.run(None, {"x": x.numpy()})
np.testing.assert_allclose(y, block(x).detach().numpy(), atol=1e-5)
print(f"{result.model} agrees with PyTorch")
