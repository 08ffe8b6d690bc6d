import gzip
import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_click_model.py"
SMALL = ["--most-rows=3000", "--width=8", "--budget=0.1", "--batch-size=128", "--report-every=20"]


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(EXAMPLE))["main"]


def last_auc(capsys):
    return float(re.findall(r"AUC ([\d.]+)", capsys.readouterr().out)[-1])


def test_it_learns_made_up_clicks(main, capsys):
    main([*SMALL, "--steps=60"])
    assert last_auc(capsys) > 0.65


def test_it_learns_from_a_file_with_missing_fields(main, tmp_path, capsys):
    def line(n):
        categories = ["", "0a", ("68fd1e64", "ffffffff")[n % 2], *[f"{n % 7:08x}"] * 22, ""]
        return "\t".join([str(n % 2), "", "-1", *["3"] * 11, *categories])

    text = "\r\n".join(map(line, range(3000)))
    (tmp_path / "day.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    main([str(tmp_path / "day.gz"), *SMALL, f"--save={tmp_path / 'model.pt'}"])
    assert last_auc(capsys) == 1
    assert "tables.stacks.0.cache.weight" in torch.load(tmp_path / "model.pt", weights_only=True)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "No such file"), ("", "no samples"), ("1\t2\t3", "line 1 is not")]
)
def test_a_bad_file_is_explained(main, tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "clicks").write_text(text)
    with pytest.raises(SystemExit):
        main([str(tmp_path / "clicks"), *SMALL])
    assert message in capsys.readouterr().err
