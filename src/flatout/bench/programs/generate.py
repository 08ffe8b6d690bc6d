"""Generating 64 tokens with GPT-2 small, for one prompt."""

import torch
from torch import Tensor

from .gpt2 import model_and_tokens
from .training import Program, mixed_precision


def build(device: torch.device, small: bool = False) -> Program:
    model, tokens = model_and_tokens(device, small)
    prompt, length = tokens[:1, :16], 8 if small else 64
    model.eval()

    def step() -> Tensor:
        """Returns the first token's logits. Later ones depend on how near ties were broken."""
        with mixed_precision(device):
            generated = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                min_new_tokens=length,
                max_new_tokens=length,
                pad_token_id=model.config.eos_token_id,
                use_cache=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return generated.logits[0]

    return model, step
