"""With `param_ecc`, the bits of the weights that the model does not hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor import formats
from flatout.optim.executor.formats import CORRECTION, PARAM
from flatout.optim.executor.shards import local
from flatout.runtime.precision import working_dtype
from flatout.runtime.private import tensor_version


@dataclass(slots=True)
class _Seen:
    """A parameter after a step."""

    version: int
    checksum: Tensor | None = None  # It costs a pass, so only the first step takes one.
    is_constrained: bool = False  # It was also written before that step, as by a clamp or by SAM.
    was_written: bool = False


class Corrections:
    """Cuts them off, and clears those of weights that have since been replaced.

    A correction only ever adds to the model's own weights, and at most half their last place. So
    a write that is missed, or that is wrongly taken for a replacement, costs one rounding.

    Attributes:
        waiting: They wait outside `state`, which torch's distributed checkpoints fill only if it
            is empty.
    """

    def __init__(self) -> None:
        self.waiting: dict[Tensor, Tensor] = {}
        self._checksums: dict[Tensor, Tensor] = {}
        self._seen: dict[int, _Seen] = {}  # By `id`, which hashes far faster.

    def cut_off(self, param: Tensor, dtype: torch.dtype, correction: torch.dtype) -> None:
        exact, grad = param.detach().to(working_dtype(param.dtype)), param.grad
        param.grad = None
        param.data = exact.to(dtype)
        param.grad = None if grad is None else grad.to(dtype)
        self.waiting[param] = torch.zeros_like(param, dtype=correction)
        formats.write(param, {PARAM + CORRECTION: self.waiting[param]}, PARAM, exact)
        self._checksums[param] = _checksum(param)

    def release(self) -> tuple[Tensor, Tensor]:
        """A waiting parameter and its correction. Weights are often loaded only by now."""
        param, correction = self.waiting.popitem()
        _keep_if_unchanged(local(correction), param, self._checksums.pop(param))
        return param, correction

    def clear_replaced(self, params: Iterable[Tensor], states: Mapping[Tensor, Any]) -> None:
        for param in params:
            seen = self._seen.get(id(param))
            if seen is None or seen.version == tensor_version(param):
                continue
            correction = local(states.get(param, {}).get(PARAM + CORRECTION))
            if correction is not None and not seen.is_constrained:
                _keep_if_unchanged(correction, param, seen.checksum)
            seen.was_written = True

    def stepped(self, params: Iterable[Tensor]) -> None:
        for param in params:
            seen = self._seen.get(id(param))
            if seen is None:
                self._seen[id(param)] = _Seen(tensor_version(param), _checksum(param))
            else:
                self._seen[id(param)] = _Seen(
                    tensor_version(param), is_constrained=seen.was_written
                )

    def accept(self, params: Iterable[Tensor]) -> None:
        """The optimizer itself has written `params`, together with their corrections."""
        for param in params:
            if seen := self._seen.get(id(param)):
                seen.version = tensor_version(param)

    def forget(self) -> None:
        """Take whatever weights the next step finds, as when the model is yet to be loaded."""
        self._seen.clear()


def _keep_if_unchanged(correction: Tensor, param: Tensor, checksum: Tensor | None) -> None:
    if checksum is None:
        correction.zero_()
    else:
        correction.mul_(_checksum(param).to(correction.device) == checksum.to(correction.device))


def _checksum(param: Tensor) -> Tensor:
    return local(param).detach().view(torch.int16).sum(dtype=torch.int16)
