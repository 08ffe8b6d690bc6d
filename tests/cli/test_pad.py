from dataclasses import replace

import pytest

from flatout.cli import main
from flatout.padding.decide import SHIPPED_MODEL
from flatout.padding.gemm import Gemm
from flatout.padding.model import Card, Model
from flatout.padding.training.logs import is_held_out, read_log
from support.padding_fixtures import made_up_samples, write_log

COLLECT = "collect --device cpu --max-flops 1e5"


@pytest.fixture
def pad(tmp_path, monkeypatch, capsys):
    """Runs `flatout pad` in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["pad", *command.split()])
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        return printed

    return run


@pytest.mark.parametrize("log_format", ["flatout", "autoheuristic"])
def test_collect_train_evaluate_and_use(pad, tmp_path, log_format):
    assert "Timed 20 products" in pad(f"{COLLECT} -o log --num-samples 20 --format {log_format}")
    assert "20 were already" in pad(f"{COLLECT} -o log --num-samples 25 --format {log_format}")
    assert "Trained on CPU" in pad("train log -o model.json")
    assert Model.load("model.json").rules() in pad("rules model.json")

    printed = pad("evaluate model.json log --plot regret.png")
    for words in ("correct", "wrong", "unsure", "never pad", "always pad", "Inductor's 1.1× rule"):
        assert words in printed
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")
    judging = "--autoheuristic-mode USE_HEURISTIC --model model.json --num-samples 3"
    assert "perfect choice" in pad(f"{COLLECT} {judging}")


@pytest.mark.quick
def test_shapes_are_chosen_by_the_flags(pad, tmp_path):
    pad(f"{COLLECT} -o drawn --num-samples 3 --model-like --dtype tf32 --held-out")
    gemms = [sample.gemm for sample in read_log("drawn")]
    assert [(p.dtype, is_held_out(p)) for p in gemms] == [("tf32", True)] * 3

    (tmp_path / "shapes.csv").write_text("M,K,N,dtype\n8,8,8,fp16\n5,7,9,torch.float32\n")
    assert "leaving out 1 aligned" in pad("collect --device cpu --shapes shapes.csv -o listed")
    assert [sample.gemm for sample in read_log("listed")] == [Gemm(5, 7, 9, "float32")]


def test_a_cut_log_gets_a_one_line_warning(pad, tmp_path):
    log = write_log(tmp_path / "log", made_up_samples(30))
    log.write_text(log.read_text()[:-40])
    assert "flatout: warning: log: line 31 was cut short" in pad("train log -o model.json")


@pytest.mark.parametrize(
    ("command", "output"),
    [("train log -o", "model.json"), ("evaluate shipped log --mix-cards --plot", "regret.png")],
)
def test_only_a_commands_own_output_is_replaced(pad, tmp_path, command, output):
    write_log(tmp_path / "log", made_up_samples(30))
    other = write_log(tmp_path / output, made_up_samples(20))
    before = other.read_text()
    other.chmod(0o640)
    assert pad(f"{command} {output}", status=2).endswith("--force\n")
    assert other.read_text() == before
    pad(f"{command} {output} --force")
    pad(f"{command} {output}")
    assert other.stat().st_mode & 0o777 == 0o640


def test_another_cards_model_is_kept(pad, tmp_path):
    write_log(tmp_path / "log", made_up_samples(30))
    replace(Model.load(SHIPPED_MODEL), cards=(Card("Other", "sm_80"),)).save("model.json")
    assert "is a model for Other" in pad("train log -o model.json", status=2)


def test_evaluating_nothing_does_not_pass(pad, tmp_path):
    write_log(tmp_path / "log", [s for s in made_up_samples(30) if not is_held_out(s.gemm)])
    assert "no samples" in pad("evaluate shipped log --mix-cards --held-out", status=2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("collect", "needs -o"),
        ("collect -o new --device tpu", "device is 'tpu'"),
        ("collect -o new --max-flops nan", "FLOP cap"),
        ("collect -o new --shapes log --model-like", "cannot be combined"),
        ("collect -o log --device cpu --format autoheuristic", "of another kind"),
        ("collect -o . --device cpu", "not a regular file"),
        ("collect --device cpu --autoheuristic-mode USE_HEURISTIC", "--mix-cards"),
        ("train missing -o new", "missing: cannot be read"),
        ("train log -o log", "one of the inputs"),
        ("train log -o log/model.json", "cannot be written"),
        ("evaluate log log", "log: is damaged"),
        ("evaluate shipped log --plot new.txt", ".png"),
    ],
)
def test_bad_usage_gives_one_line_and_writes_nothing(pad, tmp_path, command, message):
    log = write_log(tmp_path / "log", made_up_samples(30))
    before = log.read_text()
    (line,) = pad(command, status=2).splitlines()
    assert message in line
    assert (list(tmp_path.iterdir()), log.read_text()) == ([log], before)
