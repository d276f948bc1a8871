"""Exports a causal language model with free batch and length: python -m tools.export REPOSITORY OUT"""

import sys

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, repository):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def main(repository, output):
    ids = torch.ones((2, 16), dtype=torch.int64)
    free = {0: "batch", 1: "length"}
    torch.onnx.export(
        Logits(repository).eval(),
        (ids, torch.ones_like(ids)),
        output,
        dynamic_shapes=(free, free),
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
