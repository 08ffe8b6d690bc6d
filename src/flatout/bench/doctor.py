"""`flatout doctor`: what will run on this machine, and whether its kernels are right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout import ops, optim, padding
from flatout.bench.machine import Monitor, installed_version, resolve_device, versions
from flatout.bench.runner.measuring import one_line
from flatout.embedding import TTEmbeddingBag
from flatout.runtime import native
from flatout.runtime.backend import (
    Backend,
    Family,
    backend,
    current_backend,
    interpreting,
    triton_installed,
    use_kernel,
    why_no_kernels,
)
from flatout.runtime.device import device_facts
from flatout.runtime.progress import progress
from flatout.runtime.tuning import tables_for
from flatout.sparse_coding import fista

# Each feature's kernels, their families, and what runs in their place.
_FEATURES: dict[str, tuple[str, tuple[Family | None, ...], str]] = {
    "optim": ("fused multi-tensor kernels", ("optim",), "PyTorch reference"),
    "optim's matrix products": ("tensor-core kernels", ("matrix",), "PyTorch reference"),
    "sparse_coding": ("tensor-core kernels", ("sparse_coding",), "PyTorch reference"),
    "embedding": ("tensor-train kernels", ("embedding",), "PyTorch reference"),
    "ops": (
        "kernels, or torch's own op where that is as fast",
        (None, "scan", "reduction", "elementwise", "grid_sample"),
        "torch's own ops",
    ),
    "padding": ("padded products where they are faster", (None,), "torch's own products"),
}
_OPTIONAL = {
    "matplotlib": ("plots", "pip install '.[report]'"),
    "jinja2": ("the report page", "pip install '.[report]'"),
    "scikit-learn": ("the estimators and `flatout pad train`", "pip install '.[learn]'"),
    "heavyball": ("the HeavyBall peer in benchmarks", "pip install '.[peers]'"),
    "nvidia-ml-py": ("warnings of throttling in benchmarks", "pip install nvidia-ml-py"),
}


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    advice: str = ""
    broken: bool = False  # Calls will fail or be wrong, rather than just be slower.


@dataclass(frozen=True)
class KernelCheck:
    """Calls of one family of kernels, whose results must be those of the reference path."""

    name: str
    run: Callable[[torch.device], Iterator[Tensor]]
    tolerance: float = 1e-5
    family: Family | None = None

    def error(self, device: torch.device) -> float:
        """The largest relative error of the kernels' results. It is NaN if any of them is."""
        pairs = zip(self._on("triton", device), self._on("reference", device), strict=True)
        return torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()

    def _on(self, path: Backend, device: torch.device) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]), backend(path):
            torch.default_generator.manual_seed(0)
            return [result.detach().cpu().double() for result in self.run(device)]


def diagnose() -> list[Finding]:
    device = resolve_device(None)
    monitor = Monitor.of(device)
    software = ", ".join(f"{name} {version}" for name, version in versions(monitor).items())
    return [
        Finding("Versions", software),
        *_devices(monitor),
        *_build_tools(),
        *_backend(device),
        *_optional_packages(),
    ]


def _devices(monitor: Monitor) -> Iterator[Finding]:
    for index in range(torch.cuda.device_count()):
        card = device_facts(torch.device("cuda", index))
        yield Finding(
            f"cuda:{index}",
            f"{card.name}, capability {card.capability[0]}.{card.capability[1]}, "
            f"{card.multiprocessors} multiprocessors, {card.memory_bytes / 2**30:.0f} GiB",
        )
    if others := monitor.other_processes():
        yield Finding("Other users", f"{others} on this card", "Benchmark on an idle card.")
    if torch.cuda.is_available():
        return
    if torch.version.cuda or torch.version.hip:
        advice = "For kernels, check `nvidia-smi`, the driver's version and CUDA_VISIBLE_DEVICES."
        yield Finding("GPU", "torch finds none", advice)
    else:
        advice = "For kernels, install a CUDA build of torch on a machine with an NVIDIA GPU."
        yield Finding("GPU", "none: this is a CPU build of torch", advice)


def _build_tools() -> Iterator[Finding]:
    if reason := native.why_no_builds():
        text = f"{reason}, so optim and embedding run several times slower on the CPU"
        yield Finding("C compiler", text, "Install gcc or clang, or name one in CC.")
    else:
        yield Finding(
            "C compiler",
            "works: on the CPU, fused loops replace the optim and embedding references",
        )
    if triton_installed() and (advice := native.what_triton_lacks()):
        yield Finding("Triton's launchers", "cannot be built", advice)


def _backend(device: torch.device) -> Iterator[Finding]:
    try:
        use_kernel(torch.empty(0, device=device))
    except ValueError as error:
        yield Finding("Backend", str(error), "Unset FLATOUT_BACKEND.", broken=True)
    else:
        yield from _tuning(device)
        yield from _paths(device)
        yield from _kernels(device)


def _tuning(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        return
    card = device_facts(device)
    advice = "Run `flatout tune`, to fit the launch settings to this card."
    if not tables_for(card):
        yield Finding("Launch settings", "safe ones: this card has no table", advice)
        return
    path, table = tables_for(card)[0]
    yield Finding(
        "Launch settings", f"for {table.card}: {path}", advice * (table.card != card.name)
    )


def _paths(device: torch.device) -> Iterator[Finding]:
    for feature, (on_kernels, families, on_reference) in _FEATURES.items():
        if current_backend() != "auto":
            path = on_kernels if current_backend() == "triton" else on_reference
            yield Finding(feature, f"{path}: the backend is set to {current_backend()!r}")
        elif reason := _why_no_kernels(device, families[0]):
            yield Finding(feature, f"{on_reference}: {reason}")
        else:
            yield Finding(feature, f"{on_kernels}: tensors on the GPU get them")
            for family in families[1:]:
                if reason := _why_no_kernels(device, family):
                    yield Finding(f"{feature}: {family}", f"{on_reference}: {reason}")


def _kernels(device: torch.device) -> Iterator[Finding]:
    if not triton_installed():
        advice = "For kernels, run `pip install triton`. It exists for Linux only."
        yield Finding("Kernels", "not checked: Triton is not installed", advice)
    elif device.type == "cuda" or interpreting():
        with progress("Checking kernels", len(KERNEL_CHECKS)) as advance:
            for check in KERNEL_CHECKS:
                yield _check_kernels(check, device)
                advance(1)
    else:
        advice = "To check the kernels on the CPU, run `TRITON_INTERPRET=1 flatout doctor`."
        yield Finding("Kernels", "not checked: there is no GPU", advice)


def _why_no_kernels(device: torch.device, family: Family | None) -> str | None:
    if device.type != "cuda":
        return "there is no GPU"
    return why_no_kernels(device.index or 0, family)


def _check_kernels(check: KernelCheck, device: torch.device) -> Finding:
    subject = f"Kernels: {check.name}"
    is_asked_for = interpreting() or current_backend() == "triton"
    if not is_asked_for and (reason := _why_no_kernels(device, check.family)):
        return Finding(subject, f"not checked: {reason}")
    try:
        error = check.error(device)
    except Exception as failure:
        return Finding(subject, one_line(failure), _kernel_advice(), broken=True)
    if not error <= check.tolerance:
        text = f"WRONG: off by {error:.1e}, where {check.tolerance:g} is allowed"
        advice = "Set FLATOUT_BACKEND=reference, and report this with the versions above."
        return Finding(subject, text, advice, broken=True)
    return Finding(subject, f"right to {error:.0e}, {'interpreted' if interpreting() else device}")


def _kernel_advice() -> str:
    if interpreting() and str(installed_version("triton")).startswith("3.6."):
        return "Triton 3.6's interpreter needs an older NumPy: pip install 'numpy<2.4'."
    return native.what_triton_lacks() or (
        "Check that TRITON_CACHE_DIR is writable, then reinstall torch with the Triton that it "
        "pins. Until then, set FLATOUT_BACKEND=reference."
    )


def _optional_packages() -> Iterator[Finding]:
    for package, (purpose, command) in _OPTIONAL.items():
        version = installed_version(package)
        advice = "" if version else f"For {purpose}, run `{command}`."
        yield Finding(package, version or "not installed", advice)


# A new compiler breaks the rare paths first, so sizes are odd, and tensors are strided, transposed
# and unaligned.


def _random(device: torch.device, *shape: int) -> Tensor:
    """Drawn on the host, where the seed is."""
    return torch.randn(shape, device="cpu").to(device)


def _strided(device: torch.device) -> Tensor:
    return _random(device, 64, 192)[:, ::2]


def _gapped(device: torch.device) -> Tensor:
    """Unaligned, with no two dimensions that merge."""
    return _random(device, 9, 8, 19)[:, 1:, 2:]


def _scans(device: torch.device) -> Iterator[Tensor]:
    yield ops.cumsum(_strided(device), 0)
    yield ops.cumsum(_random(device, 30_001), 0)  # Several programs share the row.
    yield from ops.cummax(_gapped(device), 0)


def _reductions(device: torch.device) -> Iterator[Tensor]:
    yield ops.sum(_strided(device), 0)
    yield ops.mean(_gapped(device), (1, 2))
    yield from ops.max(_strided(device).t(), 0)


def _elementwise(device: torch.device) -> Iterator[Tensor]:
    yield ops.sin(_strided(device))
    yield ops.add(_random(device, 96, 64).half(), _strided(device).t())


def _index(device: torch.device) -> Iterator[Tensor]:
    picks = torch.tensor([8, -1, 0, 3], device=device)
    yield ops.index(_strided(device), picks)
    yield ops.index(_gapped(device), picks)


def _grid_sample(device: torch.device) -> Iterator[Tensor]:
    for channels, layout in ((3, torch.contiguous_format), (8, torch.channels_last)):
        image = _random(device, 1, channels, 9, 13).contiguous(memory_format=layout)
        grid = _random(device, 1, 6, 8, 2) / 2
        samples = ops.grid_sample(image.requires_grad_(), grid.requires_grad_())
        yield samples
        yield from torch.autograd.grad(samples, (image, grid), _random(device, *samples.shape))


def _both_passes(op: Callable[..., Tensor], x: Tensor, *others: Any) -> Iterator[Tensor]:
    result = op(x.requires_grad_(), *others)
    yield result
    yield from torch.autograd.grad(result, x, _random(x.device, *result.shape))


def _softmaxes(device: torch.device) -> Iterator[Tensor]:
    return _both_passes(ops.softmax, _strided(device), 0)


def _norms(device: torch.device) -> Iterator[Tensor]:
    yield from _both_passes(ops.layer_norm, _gapped(device), [17])
    yield ops.group_norm(_gapped(device), 7)


def _interpolate(device: torch.device) -> Iterator[Tensor]:
    return _both_passes(ops.interpolate, _gapped(device)[None], (11, 20), None, "bilinear")


def _selection(device: torch.device) -> Iterator[Tensor]:
    yield from ops.topk(_strided(device), 5)


def _scatter(device: torch.device) -> Iterator[Tensor]:
    ids = torch.arange(64, device=device) % 5
    yield ops.index_add(_random(device, 7, 96), 0, ids, _strided(device))


def _moves(make: Any, params: list[Tensor], **settings: Any) -> Iterator[Tensor]:
    """How far two steps of an optimizer move its parameters."""
    starts = [param.clone() for param in params]
    optimizer = make([param.requires_grad_() for param in params], lr=0.1, **settings)
    for _ in range(2):
        for param in params:
            param.grad = _random(param.device, *param.shape)
        optimizer.step()
    return (param - start for param, start in zip(params, starts, strict=True))


def _fused_optimizers(device: torch.device) -> Iterator[Tensor]:
    params = [_random(device, 4100)[1:], _random(device, 7, 33).t(), _random(device, 64, 32)]
    return _moves(optim.AdamW, params, max_grad_norm=1.0)


def _matrix_optimizers(device: torch.device) -> Iterator[Tensor]:
    yield from _moves(optim.Muon, [_random(device, 67, 41).t(), _random(device, 41, 67)])
    yield from _moves(optim.PSGDKron, [_random(device, 35, 19)])


def _sparse_coding(device: torch.device) -> Iterator[Tensor]:
    for features, atoms in ((30, 70), (130, 260)):  # On chip, and in tiles.
        x, dictionary = _random(device, features, 5).t(), _random(device, atoms, features).t()
        yield fista(x, dictionary, lam=5.0, iterations=3).codes


def _embeddings(device: torch.device) -> Iterator[Tensor]:
    table = TTEmbeddingBag(1001, 24, rank=5, device="cpu").to(device)
    ids = torch.randint(1001, (66,), device="cpu").to(device)[::2]
    pooled = table(ids, torch.tensor([0, 5, 5, 20], device=device))
    yield pooled
    yield from torch.autograd.grad(pooled, list(table.parameters()), _random(device, 24, 4).t())


def _padded_products(device: torch.device) -> Iterator[Tensor]:
    left, right = _random(device, 131, 67).half(), _random(device, 259, 67).half().t()
    for choice in ("all", "staggered"):
        yield padding.mm(left, right, choice=choice)


# Tolerances are wider where operands are rounded to 16 bits.
KERNEL_CHECKS = (
    KernelCheck("scans", _scans),
    KernelCheck("reductions", _reductions),
    KernelCheck("elementwise ops", _elementwise),
    KernelCheck("index", _index, tolerance=0),
    KernelCheck("grid_sample", _grid_sample),
    KernelCheck("softmaxes", _softmaxes),
    KernelCheck("norms", _norms),
    KernelCheck("interpolate", _interpolate),
    KernelCheck("selection", _selection, tolerance=0),
    KernelCheck("scatter", _scatter),
    KernelCheck("fused optimizers", _fused_optimizers),
    KernelCheck("matrix optimizers", _matrix_optimizers, 2e-2, "matrix"),
    KernelCheck("sparse coding", _sparse_coding, 5e-3, "sparse_coding"),
    KernelCheck("embeddings", _embeddings, 1e-4, "embedding"),
    KernelCheck("padded products", _padded_products, 2e-3),
)
