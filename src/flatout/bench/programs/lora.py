"""Fine-tuning a bfloat16 Llama 3.2 1B with LoRA of rank 16, on 4 × 512 tokens."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from .training import Program, train


def build(device: torch.device, small: bool = False) -> Program:
    vocabulary, layers, width, length = (256, 2, 64, 16) if small else (128_256, 16, 2048, 512)
    config = LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    with device:
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(base, adapters)
        tokens = torch.randint(vocabulary, (4, length))
    return train(model, lambda: model(input_ids=tokens, labels=tokens).loss, device)
