"""Fine-tune distilgpt2 with the Hugging Face Trainer, Flatout's AdamW and padded products.

Run it again with the same --output, and it goes on from the last checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from flatout import optim, padding


def blocks_of(text, tokenizer, length):
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens)} tokens; it needs at least {length}")
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]


def last_checkpoint(folder):
    # The Trainer writes this file last, so a checkpoint without it was cut short.
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    return max(whole, key=lambda path: int(path.name.split("-")[1]), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--fp32", action="store_true", help="bf16 is slow on most CPUs")
    options = parser.parse_args()

    transformers.set_seed(0)
    text = options.text.read_text(encoding="utf-8") if options.text else "".join(topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = padding.convert(transformers.AutoModelForCausalLM.from_pretrained(options.model))

    trainer = transformers.Trainer(
        model=model,
        train_dataset=blocks_of(text, tokenizer, options.length),
        optimizer_cls_and_kwargs=(optim.AdamW, {"lr": 1e-4, "max_grad_norm": 1.0}),
        args=transformers.TrainingArguments(
            output_dir=str(options.output),
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            gradient_accumulation_steps=2,
            max_grad_norm=0,
            weight_decay=0.01,
            lr_scheduler_type="cosine",
            bf16=not options.fp32,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_steps=options.save_every,
            save_total_limit=2,
            disable_tqdm=True,
            report_to="none",
        ),
    )
    # The optimizer clips. Told not to, the Trainer would still take the norm and multiply by one.
    trainer.accelerator.clip_grad_norm_ = lambda *_: None
    checkpoint = last_checkpoint(options.output)
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)


if __name__ == "__main__":
    main()
