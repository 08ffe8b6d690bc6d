"""Made-up results, for testing what reads them."""

from dataclasses import replace

from flatout.bench.results import CaseResult, Ceilings, Environment, Outcome, Results


def outcome(name, seconds, *, ours=False, jitter=0.001):
    samples = [seconds * (1 + jitter * (index % 5 - 2)) for index in range(20)]
    clocks = {"call": samples, "device": [time / 2 for time in samples]}
    blank = Outcome.blank(name, ours=ours, bytes=1e8, flops=1e9)
    return replace(blank, error=1e-7, first_call=1.0, samples=clocks)


def untimed(name, status, reason=""):
    return replace(Outcome.blank(name, ours=True), status=status, reason=reason)


def case(name, ours, peer=1e-3, *, jitter=0.001, **fields):
    usual = CaseResult(
        name=name,
        fingerprint="0",
        flops=1e9,
        parameters={},
        unit=None,
        units=None,
        warnings=[],
        outcomes=[outcome("mine", ours, ours=True, jitter=jitter), outcome("peer", peer)],
    )
    return replace(usual, **fields)


def results(*cases, card="Card A"):
    return Results(
        source="script",
        seed=0,
        environment=Environment(
            device="cuda",
            card=card,
            path="triton",
            versions={"torch": "2.11.0"},
            commit=None,
            date="2026-01-01T00:00:00+00:00",
            float32_matmul_precision="none",
            l2_bytes=50_000_000,
        ),
        ceilings=Ceilings(bytes_per_second=1e12, flops_per_second=1e14, timer_floor=3e-6),
        complete=True,
        cases=list(cases),
    )
