"""Training GPT-2 small on 8 × 1,024 tokens, under the Hugging Face `Trainer`."""

import tempfile
import threading
import weakref
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainingArguments

from .gpt2 import model_and_tokens
from .training import Program


class _SteppedTrainer(Trainer):
    """Keeps its own loop, on a thread, and pauses there before each forward pass."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)
        self.may_go_on: SimpleQueue[bool] = SimpleQueue()
        self.outcomes: SimpleQueue[Any] = SimpleQueue()
        self._loss: Tensor | None = None

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        self.outcomes.put(self._loss)
        if not self.may_go_on.get():
            raise SystemExit
        self._loss = super().training_step(*arguments, **keywords)
        return self._loss

    def run(self) -> None:
        try:
            self.train()
        except Exception as error:
            self.outcomes.put(error)
        except SystemExit:
            return

    def outcome(self) -> Tensor:
        if isinstance(outcome := self.outcomes.get(), Exception):
            raise outcome
        return outcome


def build(device: torch.device, small: bool = False) -> Program:
    model, tokens = model_and_tokens(device, small)
    folder = tempfile.TemporaryDirectory()
    arguments = TrainingArguments(
        folder.name,
        per_device_train_batch_size=len(tokens),
        max_steps=1_000_000,
        learning_rate=1e-4,
        bf16=device.type == "cuda",
        use_cpu=device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens.cpu()] * 1000
    trainer = _SteppedTrainer(model=model, args=arguments, train_dataset=rows)
    thread = threading.Thread(target=trainer.run, daemon=True)
    thread.start()
    trainer.outcome()

    def step() -> Tensor:
        trainer.may_go_on.put(True)
        return trainer.outcome()

    def stop() -> None:
        trainer.may_go_on.put(False)
        thread.join()
        folder.cleanup()

    weakref.finalize(step, stop)
    return model, step
