"""Training GPT-2 small on 8 × 1,024 tokens."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from .training import Program, train


def model_and_tokens(device: torch.device, small: bool) -> tuple[GPT2LMHeadModel, torch.Tensor]:
    config = GPT2Config()
    if small:
        config.update({"n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 32})
        config.update({"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256})
    config.use_cache = False
    with device:
        model = GPT2LMHeadModel(config)
        tokens = torch.randint(config.vocab_size, (8, config.n_positions))
    model.loss_type = "ForCausalLM"  # Its default, of which it would otherwise warn.
    return model, tokens


def build(device: torch.device, small: bool = False) -> Program:
    model, tokens = model_and_tokens(device, small)
    return train(model, lambda: model(input_ids=tokens, labels=tokens).loss, device)
