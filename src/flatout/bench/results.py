"""What a run measured, and the file that stores it. Times are in seconds."""

import dataclasses
import functools
import types
import typing
from dataclasses import dataclass, field
from typing import Any, Literal

from flatout.runtime.files import BadFileError, JsonFormat, StrPath

# Wall time of back-to-back calls; device time with a warm L2 cache; the same with a cold one.
Clock = Literal["call", "device", "cold"]
Status = Literal["ok", "wrong", "failed", "skipped"]
FAULTS = ("wrong", "failed")

_FORMAT = JsonFormat("flatout-results", version=2, size_limit=256 << 20)


@dataclass(kw_only=True)
class Environment:
    device: str
    card: str
    path: str  # "triton", "interpreter" or "reference".
    versions: dict[str, str]
    commit: str | None
    date: str
    float32_matmul_precision: str
    l2_bytes: int | None


@dataclass(kw_only=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float
    timer_floor: float | None  # What the cold clock reads for a kernel that does nothing.


@dataclass(kw_only=True)
class Outcome:
    """How one candidate did. Only those that are `ok` have samples: one a round, for each clock."""

    name: str
    ours: bool
    status: Status = "ok"
    reason: str = ""
    error: float | None = None
    bytes: float | None = None
    first_call: float | None = None
    held_memory: int | None = None
    peak_memory: int | None = None
    samples: dict[Clock, list[float]] = field(default_factory=dict)


@dataclass(kw_only=True)
class CaseResult:
    name: str
    fingerprint: str  # Of the inputs' shapes, strides and dtypes, and of the declared work.
    flops: float | None = None
    parameters: dict[str, float | str] = field(default_factory=dict)
    unit: str | None = None
    units: float | None = None
    warnings: list[str] = field(default_factory=list)
    outcomes: list[Outcome]

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


@dataclass(kw_only=True, repr=False)
class Results:
    """A whole run. `docs/formats.md` describes the fields, which are also those of its file."""

    source: str
    seed: int
    environment: Environment
    ceilings: Ceilings
    complete: bool = False
    cases: list[CaseResult] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)  # The cases that a cut run still lacks.
    digests: dict[str, str] = field(default_factory=dict)  # Of the files that it was made from.

    def __repr__(self) -> str:
        return f"<Results of {len(self.cases)} cases on {self.environment.card}>"

    @property
    def ok(self) -> bool:
        """Whether a candidate of ours was checked, and no candidate was wrong or failed."""
        checked = any(
            outcome.ours and outcome.status == "ok"
            for case in self.cases
            for outcome in case.outcomes
        )
        return checked and not has_faults(self)

    def save(self, path: StrPath) -> None:
        """Write a file for `flatout compare` and `flatout report`, atomically."""
        _FORMAT.write(path, dataclasses.asdict(self))

    @staticmethod
    def load(path: StrPath) -> "Results":
        """Read a file of up to 256 MiB. A bad one raises a `ValueError` that names the cause."""
        document = _FORMAT.read(path)
        if document["version"] == 1:
            document |= {"pending": [], "digests": {}}
        try:
            results: Results = _parse(Results, document, "results")
            _check_meaning(results)
        except ValueError as error:
            raise BadFileError(path, f"is damaged: {error}") from error
        return results


def has_faults(results: Results) -> bool:
    return any(outcome.status in FAULTS for case in results.cases for outcome in case.outcomes)


def _check_meaning(results: Results) -> None:
    if min(results.ceilings.bytes_per_second, results.ceilings.flops_per_second) <= 0:
        raise ValueError("a ceiling is not positive")
    if len({case.name for case in results.cases}) < len(results.cases):
        raise ValueError("two cases have the same name")
    for case in results.cases:
        for outcome in case.outcomes:
            series = outcome.samples.values()
            if not all(times and min(times) >= 1e-15 and max(times) <= 1e9 for times in series):
                raise ValueError(f"{case.name!r} has samples that cannot be times")
            if (outcome.status == "ok") != ("call" in outcome.samples):
                raise ValueError(f"{case.name!r} has samples that do not fit their status")


def _parse(kind: Any, value: Any, where: str) -> Any:
    """`value`, from JSON, as an instance of the annotation `kind`."""
    origin, arguments = _anatomy(kind)
    if kind is float:
        if type(value) in (int, float) and abs(value) < 1e100:  # Which NaN is not.
            return value
    elif origin is None and not dataclasses.is_dataclass(kind):
        if type(value) is kind:
            return value
    elif origin is None and isinstance(value, dict):
        fields = _fields(kind)
        if missing := fields.keys() - value.keys():
            raise ValueError(f"{where} has no {min(missing)!r}")
        return kind(
            **{name: _parse(part, value[name], f"{where}.{name}") for name, part in fields.items()}
        )
    elif origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, f"{where}[{at}]") for at, item in enumerate(value)]
    elif origin is dict and isinstance(value, dict):
        return {
            _parse(arguments[0], key, where): _parse(arguments[1], item, f"{where}[{key!r}]")
            for key, item in value.items()
        }
    elif origin is Literal and value in arguments:
        return value
    elif origin in (types.UnionType, typing.Union):
        exact = [option for option in arguments if option is type(value)]
        return _parse((exact or arguments)[0], value, where)
    raise ValueError(f"{where} cannot be {value!r:.40}")


@functools.cache
def _anatomy(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)
