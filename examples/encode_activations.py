"""Learn a sparse dictionary for GPT-2's activations, and encode text that it has not seen.

It prints the reconstruction error against the number of active atoms, for the lasso and for OMP.
The text is a file that you name, or by default the help topics that ship with Python.
The model comes from the Hugging Face hub, or from a folder.

    python examples/encode_activations.py --model openai-community/gpt2 --layer 6
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from flatout.sparse_coding import DictionaryLearner, FistaResult, OmpResult, fista, omp

CONTEXT = 128


@torch.no_grad()
def read_activations(
    name: str, text: str, layer: int, count: int, device: torch.device
) -> tuple[Tensor, list[str]]:
    """The residual stream after `layer` blocks, for up to `count` tokens, and those tokens."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name).to(device).eval()
    if not 0 <= layer <= model.config.num_hidden_layers:
        raise SystemExit(f"--layer is {layer}; {name} has {model.config.num_hidden_layers} layers")
    ids = tokenizer(" ".join(text.split()), truncation=True, max_length=count).input_ids
    if len(ids) < 2 * CONTEXT:
        raise SystemExit(f"there are {len(ids)} tokens; at least {2 * CONTEXT} are needed")
    windows = torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT], device=device).view(-1, CONTEXT)
    states = [
        model(batch, output_hidden_states=True).hidden_states[layer] for batch in windows.split(16)
    ]
    # GPT-2 parks a huge vector at each window's first position, whatever the token.
    tokens = tokenizer.batch_decode(windows[:, 1:].reshape(-1, 1))
    return torch.cat(states)[:, 1:].flatten(0, 1).float(), tokens


def report(
    name: str, encode: Callable[[], FistaResult | OmpResult], x: Tensor, dictionary: Tensor
) -> None:
    if x.is_cuda:
        encode()  # The first call compiles kernels.
    start = time.perf_counter()
    codes = encode().codes  # Sparse codes have waited for the device.
    speed = len(x) / (time.perf_counter() - start)
    error = (x - codes @ dictionary.T).square().sum() / x.square().sum()
    print(f"  {name:18} {len(codes.values()) / len(x):12.1f} {error:7.1%} {speed:14,.0f}")


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=65_536 if on_gpu else 4096)
    parser.add_argument("--atoms", type=int, default=8192 if on_gpu else 512)
    parser.add_argument("--lam", type=float, default=0.05)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(arguments)

    text = options.text.read_text(errors="replace") if options.text else " ".join(topics.values())
    device = torch.device("cuda" if on_gpu else "cpu")
    x, tokens = read_activations(options.model, text, options.layer, options.tokens, device)
    split = len(x) * 7 // 8
    x = torch.nn.functional.normalize(x - x[:split].mean(0), dim=1)
    training, unseen, tokens = x[:split], x[split:], tokens[split:]

    start = time.perf_counter()
    learner = DictionaryLearner(options.atoms, options.lam, positive=True)
    dictionary = learner.fit(training, options.epochs, tol=1e-3).dictionary
    print(
        f"Learned {options.atoms} atoms from {split} tokens in {time.perf_counter() - start:.1f} s."
    )

    print(f"Encoding {len(unseen)} unseen tokens:")
    print(f"  {'method':18} {'active atoms':>12} {'error':>7} {'rows a second':>14}")
    lasso = functools.partial(fista, unseen, dictionary, tol=1e-3, positive=True, sparse=True)
    for lam in (4 * options.lam, 2 * options.lam, options.lam, options.lam / 2):
        report(f"lasso, lam {lam:g}", functools.partial(lasso, lam), unseen, dictionary)
    for count in (count for count in (4, 8, 16, 32, 64) if count <= options.atoms):
        pursuit = functools.partial(omp, unseen, dictionary, count, sparse=True)
        report(f"OMP, {count} atoms", pursuit, unseen, dictionary)
    print("The error is the share of the squared norm that is left. The lasso shrinks its codes.")

    codes = lasso(options.lam).codes.to_dense()
    print("The strongest atoms, and where they fire:")
    for atom in codes.square().sum(0).topk(min(8, options.atoms)).indices.tolist():
        rows = codes[:, atom].topk(3).indices.tolist()
        places = ("".join(tokens[max(row - 3, 0) : row]) + f"[{tokens[row]}]" for row in rows)
        print(f"  {atom:5}  " + "   ".join(map(repr, places)))


if __name__ == "__main__":
    main()
