"""A small GPT over bytes, its text, and one training run of it."""

import functools
import math
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from flatout import optim
from flatout.runtime import private
from flatout.runtime.device import synchronize
from flatout.runtime.files import read_bytes
from flatout.runtime.graphs import Replay

# Takes the blocks, whose parameters are the hidden matrices, and a learning rate.
Method = Callable[[nn.Module, float], torch.optim.Optimizer]

TEXT_LIMIT = 256 << 20
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "idle_test", "encodings"}
_OUTER_ADAMW = {"lr": 4e-3, "betas": (0.9, 0.95), "weight_decay": 0.0}
_WARM_UP_SHARE = 0.05
_EVALUATIONS = 10
_HELD_OUT_BATCHES = 8


@dataclass(frozen=True)
class Size:
    width: int
    heads: int
    layers: int
    context: int
    batch: int
    steps: int


@dataclass(frozen=True)
class Run:
    """The held-out loss, in nats a byte, after some `steps` and `seconds` of training."""

    rate: float
    steps: list[int]
    seconds: list[float]
    losses: list[float]
    state_bytes: float  # For each weight of the hidden matrices.

    @property
    def final_loss(self) -> float:
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


def read_text(path: Path | None) -> bytes:
    """A file, or else what every machine has: the code and prose of Python's standard library."""
    if path is not None:
        return read_bytes(path, size_limit=TEXT_LIMIT)
    root = Path(sysconfig.get_path("stdlib"))
    folders = [x for x in root.iterdir() if x.is_dir() and x.name not in _NOT_THE_LIBRARY]
    files = sorted(file for folder in (root, *folders) for file in folder.glob("*.py"))
    return b"".join(map(Path.read_bytes, files))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Its norms have no weights, so that all its parameters are matrices."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attention = Attention(width, heads)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width, size.heads) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, 256, bias=False)
        for weights in self.parameters():
            if weights.ndim == 2:
                nn.init.normal_(weights, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of `windows` from those before it."""
        has_bf16 = windows.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(windows.device.type, torch.bfloat16, has_bf16, cache_enabled=False):
            x = self.tokens(windows[:, :-1].long()) + self.positions.weight
            logits = self.head(self.norm(self.blocks(x))).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())


class Trainer:
    """Trains one model again and again, from the same weights and on the same batches.

    On a GPU the gradients come from a CUDA graph. A model this small would otherwise wait for the
    host, which would hide what the optimizers cost.
    """

    def __init__(self, text: bytes, size: Size, device: torch.device, seed: int) -> None:
        window, held_out = size.context + 1, _HELD_OUT_BATCHES * size.batch
        count = len(text) // window
        if count < 2 * held_out:
            raise ValueError(
                f"the text has {len(text):,} bytes; it must have at least {2 * held_out * window:,}"
            )
        windows = torch.frombuffer(bytearray(text[: count * window]), dtype=torch.uint8)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            windows = windows.view(count, window)[torch.randperm(count)]
            self.model = GPT(size).to(device)
        self.size, self.device = size, device
        self.epochs = size.steps * size.batch / (count - held_out)
        self._held_out = windows[:held_out].to(device)
        self._training = windows[held_out:][: size.steps * size.batch].to(device)
        self._params = list(self.model.parameters())
        self._first_weights = [param.detach().clone() for param in self._params]
        for param in self._params:
            param.grad = torch.zeros_like(param)
        self._rows = torch.arange(size.batch, device=device)
        work = functools.partial(_next_gradients, self.model, self._training, self._rows)
        self._next_gradients = Replay(work, device)

    def run(self, method: Method, rate: float, steps: int | None = None) -> Run:
        """`method` trains the hidden matrices, and always the same AdamW the other parameters."""
        steps = steps or self.size.steps
        private.foreach_copy_([param.detach() for param in self._params], self._first_weights)
        torch.arange(self.size.batch, out=self._rows)
        hidden = set(self.model.blocks.parameters())
        outer = [param for param in self._params if param not in hidden]
        optimizers = (method(self.model.blocks, rate), optim.AdamW(outer, **_OUTER_ADAMW))  # type: ignore[arg-type]
        peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]

        marks = sorted({math.ceil(steps * (x + 1) / _EVALUATIONS) for x in range(_EVALUATIONS)})
        seconds, losses = [0.0], []
        for first, last in zip([0, *marks], marks, strict=False):
            synchronize(self.device)
            start = time.perf_counter()
            for step in range(first, last):
                for group, peak in peaks:
                    group["lr"] = peak * _schedule(step, steps)
                self._next_gradients()
                for optimizer in optimizers:
                    optimizer.step()
            synchronize(self.device)
            seconds.append(seconds[-1] + time.perf_counter() - start)
            with torch.no_grad():
                losses.append(self.model(self._held_out).item())

        state = (x for entry in optimizers[0].state.values() for x in entry.values())
        held = sum(x.nbytes for x in state if isinstance(x, Tensor))
        return Run(rate, marks, seconds[1:], losses, held / sum(map(Tensor.numel, hidden)))


def _next_gradients(model: nn.Module, windows: Tensor, rows: Tensor) -> None:
    params = list(model.parameters())
    grads = torch.autograd.grad(model(windows[rows % len(windows)]), params)
    private.foreach_copy_([param.grad for param in params], grads)
    nn.utils.clip_grad_norm_(params, 1.0)
    rows += len(rows)


def _schedule(step: int, steps: int) -> float:
    """A straight rise to the peak rate, and a straight fall to zero."""
    warm_up = max(_WARM_UP_SHARE * steps, 1)
    return min((step + 1) / warm_up, (steps - step) / max(steps - warm_up, 1), 1)
