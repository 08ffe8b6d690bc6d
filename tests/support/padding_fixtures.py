import itertools
import math
from contextlib import contextmanager
from unittest import mock

import torch

from flatout import padding
from flatout.padding import decide
from flatout.padding.gemm import CHOICES, DTYPES
from flatout.padding.model import Card, Leaf, Model, card_of
from flatout.padding.plan import Plan
from flatout.padding.training import logs, shapes

PADDED = CHOICES[1:]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
CARD = Card("Test card", "sm90x132")


@contextmanager
def always(choice, device, folder, *, sure=True):
    """Decide from a model of `device` that has one answer."""
    ranking = (choice, *(other for other in ("layout", "none", "all") if other != choice))
    seen = {dtype: {"m": (1, 1e9)} for dtype in DTYPES}
    Model((card_of(device),), ("test",), seen, Leaf(ranking, sure, 1)).save(folder / "model.json")
    padding.use_model(folder / "model.json")
    try:
        yield
    finally:
        padding.use_model(None)


def padded_products():
    """A mock that counts the products that are padded."""
    return mock.patch.object(Plan, "multiply", autospec=True, side_effect=Plan.multiply)


def timings():
    """A mock that counts how often the choices are timed."""
    return mock.patch.object(decide, "time_choices", side_effect=decide.time_choices)


def without_cpu_vectors():
    """Inductor would spend half a minute finding out which ones the C++ compiler has."""
    return mock.patch("torch._inductor.cpu_vec_isa.valid_vec_isa_list", return_value=[])


def made_up_samples(count, card=CARD):
    """Padding halves the time of products over 1e9 FLOPs, and triples that of the others."""
    for gemm in itertools.islice(shapes.generated(0, shapes.Limits(1e12, math.inf)), count):
        padded = 5e-4 if gemm.flops > 1e9 else 3e-3
        seconds = {"none": 1e-3, "all": 1.25 * padded, "layout": padded, "staggered": padded}
        yield logs.Sample(gemm, seconds, card, "torch 2.11.0")


def write_log(path, samples):
    path.write_text(logs.HEADER + "".join(map(logs.format_sample, samples)))
    return path
