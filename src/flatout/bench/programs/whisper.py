"""Training Whisper small on 8 clips of 30 seconds, with 448 labels each."""

import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

from .training import Program, train


def build(device: torch.device, small: bool = False) -> Program:
    layers, width, heads = (2, 32, 2) if small else (12, 768, 12)
    config = WhisperConfig(d_model=width, use_cache=False)
    for side in ("encoder", "decoder"):
        sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
        config.update({f"{side}_{name}": size for name, size in sizes.items()})
    if small:
        config.update({"max_source_positions": 24, "max_target_positions": 4})
    with device:
        model = WhisperForConditionalGeneration(config)
        features = torch.randn(8, config.num_mel_bins, 2 * config.max_source_positions)
        labels = torch.randint(config.vocab_size, (8, config.max_target_positions))
    return train(model, lambda: model(input_features=features, labels=labels).loss, device)
