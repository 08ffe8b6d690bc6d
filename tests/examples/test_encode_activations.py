import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "encode_activations.py"
MODEL = "distilbert/distilgpt2"


def test_it_encodes_unseen_tokens_sparsely(capsys):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "model.safetensors", etag_timeout=3)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    flags = f"--model {MODEL} --layer 3 --tokens 512 --atoms 96"
    runpy.run_path(str(EXAMPLE))["main"](flags.split())
    output = capsys.readouterr().out
    assert "Encoding 64 unseen tokens" in output
    for method, count in (("lasso", 4), ("OMP", 5)):
        rows = re.findall(rf"  {method}, .* ([\d.]+) +([\d.]+)% +[\d,]+\n", output)
        active, errors = ([float(value) for value in column] for column in zip(*rows, strict=True))
        assert len(rows) == count
        assert active == sorted(set(active))
        assert errors == sorted(set(errors), reverse=True)
        assert errors[-1] < 75
    assert active == [4, 8, 16, 32, 64]
