import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_language_model.py"
SMALL = ["--steps=60", "--batch=8", "--context=16", "--width=32", "--layers=1"]


@pytest.mark.parametrize(
    ("ours", "peer"),
    [("muon", "torch-muon"), ("soap", "heavyball-soap"), ("psgd-kron", "heavyball-psgd-kron")],
)
def test_final_losses_are_within_one_percent_of_the_peers(ours, peer):
    pytest.importorskip(peer.partition("-")[0])
    main = runpy.run_path(str(EXAMPLE))["main"]
    runs = main([*SMALL, f"--optimizer={ours}", f"--optimizer={peer}"])
    gains = {name: run.losses[0] - run.final_loss for name, run in runs.items()}
    assert gains[peer] > 0.1
    assert gains[ours] == pytest.approx(gains[peer], rel=0.05)
    assert runs[ours].final_loss == pytest.approx(runs[peer].final_loss, rel=0.01)
