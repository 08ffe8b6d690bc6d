"""Training BERT base to fill in masked tokens, on 32 × 512 of them."""

import torch
from transformers import BertConfig, BertForMaskedLM

from .training import Program, train

_MASK_TOKEN = 103


def build(device: torch.device, small: bool = False) -> Program:
    config = BertConfig()
    if small:
        config.update({"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2})
        config.update({"intermediate_size": 128, "vocab_size": 250, "max_position_embeddings": 16})
    with device:
        model = BertForMaskedLM(config)
        tokens = torch.randint(config.vocab_size, (32, config.max_position_embeddings))
        hidden = torch.rand(tokens.shape) < 0.15
    inputs, labels = tokens.masked_fill(hidden, _MASK_TOKEN), tokens.masked_fill(~hidden, -100)
    return train(model, lambda: model(input_ids=inputs, labels=labels).loss, device)
