"""The update rules of the SOAP family."""

from dataclasses import dataclass

from flatout.optim.matrix.soap_stages import KLShampooStage, RotationBack, ShampooRotation
from flatout.optim.rules import Rule, Step, Value, maximum, where
from flatout.optim.rules.moments import is_first_step


def in_eigenbasis(
    inner: Rule, back: RotationBack, step: Step, *inputs: Value, counts_first_step: bool = False
) -> Value:
    """Run `inner` on the rotated update. The first step only finds the bases."""
    rotated = step._whole(back.rotation, *inputs)
    count, is_first = step.count, is_first_step(step)
    if not counts_first_step:
        step.count = maximum(count - 1, 1)
    with step.frozen(is_first):
        direction = inner(rotated, step)
    step.count = count
    direction = where(is_first, rotated - rotated, direction)  # Zeros, unless there is a NaN.
    return _skipped_where(is_first, step._whole(back, direction), step)


def _skipped_where(is_first: Value, direction: Value, step: Step) -> Value:
    """Skip the first step, whose direction is zero. It stores no moment, so a NaN must pass."""
    step.skip(where(is_first, direction, 1) == 0)
    return direction


@dataclass(frozen=True)
class SoapRule:
    """`inner` in the eigenbases of Shampoo's factors.

    Attributes:
        means: The first moments of `inner`, which a refresh rotates.
        kl: Average the factors as KL-Shampoo does.
        heavy: A refresh carries the second moment over too, and the KL update drops eigenvalues
            under `eps`.
    """

    inner: Rule
    means: tuple[str, ...] = ("exp_avg",)
    kl: bool = False
    heavy: bool = False

    def __call__(self, update: Value, step: Step) -> Value:
        rotation = ShampooRotation(kl=self.kl, heavy=self.heavy)
        back = RotationBack(rotation, self.means, ("exp_avg_sq",) if self.heavy else ())
        return in_eigenbasis(self.inner, back, step, update)


@dataclass(frozen=True)
class KLShampooRule:
    heavy: bool = False

    def __call__(self, update: Value, step: Step) -> Value:
        is_first = is_first_step(step)
        with step.frozen(is_first):
            momentum = step.average("exp_avg", update, step.hyper("betas")[0])
        direction = step._whole(KLShampooStage(heavy=self.heavy), momentum, update)
        return _skipped_where(is_first, direction, step)
