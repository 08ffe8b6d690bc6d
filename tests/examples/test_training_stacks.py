"""A run that is killed and resumed inside a trainer follows the curve of one that is not."""

import itertools
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "It is a truth that a kernel in want of a benchmark must be wrong. " * 8


class Killed(BaseException):
    """No trainer handles this, so it leaves only the checkpoints that a signal would."""


@pytest.fixture
def curves(tmp_path, monkeypatch, capsys):
    """The losses of a whole run, and of one that resumes after a kill."""

    def run(command, output):
        monkeypatch.setattr(sys, "argv", [*command, "--output", str(tmp_path / output)])
        runpy.run_path(command[0], run_name="__main__")
        return [
            float(x) for x in re.findall(r"(?:'loss': '?|: loss )([\d.]+)", capsys.readouterr().out)
        ]

    def both(example, flags, kill_after):
        (tmp_path / "text").write_text(TEXT)
        command = [str(EXAMPLES / example), "--text", str(tmp_path / "text"), *flags.split()]
        steps = itertools.count(1)

        def kill(*_):
            if next(steps) == kill_after:
                raise Killed

        with register_optimizer_step_post_hook(kill), pytest.raises(Killed):
            run(command, "killed")
        capsys.readouterr()
        return run(command, "whole"), run(command, "killed")

    return both


def test_the_hugging_face_trainer(curves, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    letters = {letter: index for index, letter in enumerate(sorted(set(TEXT.replace(" ", "Ġ"))))}
    folder = tmp_path / "model"
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": 67, "n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)  # The fused clip must replace it.
    flags = f"--model {folder} --steps 6 --save-every 3 --length 16 --batch-size 4"
    whole, resumed = curves("finetune_with_trainer.py", flags, kill_after=5)
    assert len(whole) == 6
    assert resumed == pytest.approx(whole[3:], abs=2e-3)

    # The printed losses are too coarse to show lost moments; the weights are not.
    first, second = (
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / run / "checkpoint-6").state_dict()
        for run in ("whole", "killed")
    )
    torch.testing.assert_close(second, first, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.gpu)]
)
def test_lightning(curves, precision):
    pytest.importorskip("lightning")
    flags = f"--epochs 4 --batch-size 132 --precision {precision}"
    whole, resumed = curves("train_with_lightning.py", flags, kill_after=5)
    assert whole[-1] < whole[0] - 0.5
    assert resumed == pytest.approx(whole[2:], rel=2e-3)
