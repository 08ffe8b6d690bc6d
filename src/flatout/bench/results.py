"""What a run measured, and the file that stores it. Times are in seconds."""

import dataclasses
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from flatout.runtime.files import BadFileError, JsonFormat, StrPath, validated

# Wall time of back-to-back calls; device time with a warm L2 cache; the same with a cold one.
Clock = Literal["call", "device", "cold"]
Status = Literal["ok", "wrong", "failed", "skipped"]
FAULTS = ("wrong", "failed")

# The classes below are the file's schema. Its bounds refuse NaN, and what would overflow a figure.
_LARGEST = 1e100
Number = Annotated[float, Meta(gt=-_LARGEST, lt=_LARGEST)]
Rate = Annotated[float, Meta(gt=0, lt=_LARGEST)]
Size = Annotated[int, Meta(ge=0, le=2**62)]
Samples = Annotated[list[Annotated[float, Meta(ge=1e-15, le=1e9)]], Meta(min_length=1)]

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
    l2_bytes: Size | None


@dataclass(kw_only=True)
class Ceilings:
    bytes_per_second: Rate
    flops_per_second: Rate
    timer_floor: Number | None  # What the cold clock reads for a kernel that does nothing.


@dataclass(kw_only=True)
class Outcome:
    """How one candidate did. Only those that are `ok` have samples: one a round, for each clock."""

    name: str
    ours: bool
    status: Status
    reason: str
    error: Number | None
    bytes: Number | None
    flops: Number | None
    first_call: Number | None
    held_memory: Size | None
    peak_memory: Size | None
    samples: dict[Clock, Samples]

    @staticmethod
    def blank(
        name: str, *, ours: bool, bytes: float | None = None, flops: float | None = None
    ) -> "Outcome":
        """Before the first call. The fields have no defaults, or a file could leave them out."""
        return Outcome(
            name=name,
            ours=ours,
            status="ok",
            reason="",
            error=None,
            bytes=bytes,
            flops=flops,
            first_call=None,
            held_memory=None,
            peak_memory=None,
            samples={},
        )


@dataclass(kw_only=True)
class CaseResult:
    name: str
    fingerprint: str  # Of the inputs' shapes, strides and dtypes, and of the declared work.
    flops: Number | None
    parameters: dict[str, int | float | str]
    unit: str | None
    units: Number | None
    warnings: list[str]
    outcomes: list[Outcome]

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


@dataclass(kw_only=True, repr=False)
class Results:
    """A whole run, as `compare` and `run` return it and `flatout bench --json` stores it.

    It holds raw samples, in seconds. The fields are those of its file, which `docs/formats.md`
    describes in full.

    Attributes:
        source: The suite or file with its flags, or `"script"`.
        seed: The seed of the inputs.
        environment: The device, its name, the versions of the software, the commit and the date.
        ceilings: The memory and matmul rates that plain PyTorch reached at the start of the run.
        complete: False if the run was cut short.
        cases: For each case, its `name`, `warnings` and `outcomes`. An outcome is one candidate's
            `name`, `status`, `reason`, relative `error`, and `samples` by clock.
        pending: The names of the cases that a run which was cut short still lacks.
        digests: A hash of each file that the run was made from, by path.
    """

    source: str
    seed: int
    environment: Environment
    ceilings: Ceilings
    complete: bool = False
    cases: list[CaseResult] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)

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
            _upgrade_version_1(document)
        results = validated(path, document, Results)
        if damage := _find_damage(results, document.keys()):
            raise BadFileError(path, f"is damaged: {damage}")
        return results


def has_faults(results: Results) -> bool:
    return any(outcome.status in FAULTS for case in results.cases for outcome in case.outcomes)


def _upgrade_version_1(document: dict[str, Any]) -> None:
    document |= {"pending": [], "digests": {}}
    with suppress(KeyError, TypeError):  # The schema will name the damage.
        for case in document["cases"]:
            for outcome in case["outcomes"]:
                outcome["flops"] = case["flops"]


def _find_damage(results: Results, stored_fields: Container[str]) -> str | None:
    """What the schema cannot express."""
    for each in dataclasses.fields(Results):
        if each.name not in stored_fields:  # Its default is for a new run, and must not fill a gap.
            return f"it has no `{each.name}`"
    if len({case.name for case in results.cases}) < len(results.cases):
        return "two cases have the same name"
    for case in results.cases:
        for name, value in case.parameters.items():
            if not isinstance(value, str) and not abs(value) < _LARGEST:
                return f"{case.name!r} has a parameter {name!r} that cannot be {value!r:.40}"
        if any((each.status == "ok") != ("call" in each.samples) for each in case.outcomes):
            return f"{case.name!r} has samples that do not fit their status"
    return None
