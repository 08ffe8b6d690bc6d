"""Optimizers that train at one point and are evaluated at another, with z as the second."""

from typing import Any, Self

from torch import Tensor

from flatout.optim.executor.formats import PARAM
from flatout.optim.optimizer import Optimizer


class TwoModes(Optimizer):
    """Switching to the mode that it is in does nothing, and checkpoints keep the mode."""

    def train(self, mode: bool = True) -> Self:
        """Put the parameters where gradients are to be taken. It starts in this mode."""
        for group in self.param_groups:
            if group["train_mode"] != bool(mode):
                self._refuse_inside_ema("the mode was switched", "the trained weights are hidden")
                self._catch_up(self._params_with_ecc())
                self._make_z_relative()
                for param in group["params"]:
                    if "z" in self.state.get(param, ()):
                        self._switch(param, group, training=bool(mode))
                group["train_mode"] = bool(mode)
        return self

    def eval(self) -> Self:
        """Put the parameters where the model is to be evaluated or exported."""
        return self.train(False)

    def _check_ready(self) -> None:
        super()._check_ready()
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError("step() was called in eval mode; call the optimizer's train() first")

    def _switch(self, param: Tensor, group: dict[str, Any], *, training: bool) -> None:
        raise NotImplementedError

    def _shift(self, param: Tensor, share: float, *, z_stays: bool) -> None:
        """Move `param` by a share of the way to z. If z does not stay, it takes the old place."""
        weights, offset = self._read(param, PARAM), self._read(param, "z")
        self._write(param, PARAM, weights.add(offset, alpha=share))
        back = weights - self._read(param, PARAM)  # As it was rounded.
        self._write(param, "z", back + offset if z_stays else back)


class ScheduleFreeModes(TwoModes):
    def _switch(self, param: Tensor, group: dict[str, Any], *, training: bool) -> None:
        # The last step's β places the parameter, and a scheduler has since set the next step's.
        beta = float(self.state[param].get("interpolation", 0)) or float(group["betas"][0])
        if beta:  # At zero the parameter is z itself, and holds no average.
            self._shift(param, 1 - beta if training else 1 - 1 / beta, z_stays=True)


class SwappingModes(TwoModes):
    def _switch(self, param: Tensor, group: dict[str, Any], *, training: bool) -> None:
        self._shift(param, 1, z_stays=False)
