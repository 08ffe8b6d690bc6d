import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import flatout
from flatout.runtime import device as devices
from flatout.runtime import tuning
from flatout.runtime.backend import use_kernel
from flatout.runtime.tuning import Table
from flatout.sparse_coding.solvers.iteration import STEP, Tiles
from flatout.sparse_coding.solvers.resident import PIPELINE_STAGES
from support.ahead_of_time import CARDS
from support.launches import every_setting

pytestmark = pytest.mark.quick

GPU = torch.device("cuda", 0)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "tuning" / "table-1.json"


@pytest.fixture
def pose_as(monkeypatch, tmp_path):
    """Makes the GPU a given card, and returns the place of that card's table."""
    monkeypatch.setenv("FLATOUT_TUNING", str(tmp_path))

    def pose(card):
        monkeypatch.setattr(devices, "_cuda_facts", lambda index: card)
        tuning.pin(None)
        return tuning.users_path(card)

    yield pose
    tuning.pin(None)


def test_a_card_gets_a_siblings_table_or_else_the_safe_rule(pose_as):
    pose_as(replace(CARDS[90], name="NVIDIA H100 PCIe", multiprocessors=114))
    assert (STEP.on(GPU), PIPELINE_STAGES.on(GPU)) == (Tiles(128, 64, 64, 8, 4), 4)
    for card in (CARDS[80], CARDS[120], replace(CARDS["gfx942"], capability=(9, 0))):
        pose_as(card)
        assert (STEP.on(GPU), PIPELINE_STAGES.on(GPU)) == (Tiles(64, 64, 32, 4, 3), 0)


def test_the_users_table_goes_first_and_may_be_partial(pose_as):
    settings = {PIPELINE_STAGES.name: 2, "from.a_later_release": 5}
    replace(Table.blank(CARDS[90]), settings=settings).save(pose_as(CARDS[90]))
    assert (STEP.on(GPU), PIPELINE_STAGES.on(GPU)) == (Tiles(128, 64, 64, 8, 4), 2)


def test_a_family_can_be_left_to_the_reference(pose_as):
    replace(Table.blank(CARDS[86]), reference=("scan",)).save(pose_as(CARDS[86]))
    tensor = mock.Mock(is_cuda=True, dtype=torch.float32, get_device=lambda: 0)
    assert [use_kernel(tensor, x) for x in ("scan", "reduction", None)] == [False, True, True]
    with flatout.backend("triton"):
        assert use_kernel(tensor, "scan")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"settings": {PIPELINE_STAGES.name: 9}}, r"has 9 for .*; it must be in \[0, 2, 3, 4\]"),
        ({"settings": {PIPELINE_STAGES.name: "2"}}, "is damaged"),
        ({"card": "T4"}, "is a table for T4, and this is H100"),
        ({"version": 2}, "has version 2"),
    ],
)
def test_a_bad_table_is_named(pose_as, edit, message):
    path = pose_as(CARDS[90])
    Table.blank(CARDS[90]).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}: .*{message}"):
        PIPELINE_STAGES.on(GPU)


def test_a_cards_name_cannot_leave_the_folder(pose_as, tmp_path):
    assert pose_as(replace(CARDS[90], name="../NVIDIA H100/MIG 1g.10gb")) == (
        tmp_path / "nvidia-h100-mig-1g-10gb.json"
    )


@pytest.mark.parametrize(
    "path", [FIXTURE, *sorted(tuning.SHIPPED.glob("*.json"))], ids=lambda x: x.name
)
def test_stored_and_shipped_tables_open_whole(path, pose_as, device):
    settings, table = {x.name: x for x in every_setting(device)}, Table.load(path)
    own = pose_as(replace(CARDS[90], name=table.card, capability=table.capability))
    if path == FIXTURE:
        own.write_bytes(path.read_bytes())
    else:
        assert (own.name, table.settings.keys()) == (path.name, settings.keys())
    assert {
        name: tuning.stored(settings[name].on(GPU)) for name in table.settings
    } == table.settings


def test_tune_sweeps_every_setting_and_every_safe_rule_gives_a_choice(device):
    swept = every_setting(device)
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("flatout.")]
    declared = {x for each in modules for x in vars(each).values() if isinstance(x, tuning.Setting)}
    assert declared == set(swept)
    assert len({setting.name for setting in swept}) == len(swept)
    assert all(x.safe_on(card) in x.choices for x in swept for card in CARDS.values())
