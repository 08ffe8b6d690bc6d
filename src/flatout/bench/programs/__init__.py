"""Ordinary programs, as their libraries' documentation has them. None of them uses Flatout.

Each module has `build(device, small=False)`, which returns the model and a function that takes one
step and returns its loss. Models are made from configs and data is random, so nothing is fetched.
"""

# Each module, with the packages that it needs.
PROGRAMS = {
    "gpt2": ("transformers",),
    "gpt2_trainer": ("transformers", "accelerate"),
    "bert": ("transformers",),
    "whisper": ("transformers",),
    "lora": ("transformers", "peft"),
    "autoencoder": (),
    "segformer": ("transformers",),
    "resnet": ("timm",),
    "vit": ("timm",),
    "generate": ("transformers",),
    "mlp": (),
}
