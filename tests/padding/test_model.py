import json
import math
from unittest import mock

import pytest
import torch

from flatout.padding.model import Card, Leaf, Model, Split, card_of
from flatout.runtime.device import DeviceFacts
from flatout.runtime.files import BadFileError
from support.padding_fixtures import CARD

pytestmark = pytest.mark.quick

LEAF = Leaf(("none", "all"), sure=True, samples=1)
MODEL = Model((CARD,), ("test",), {"tf32": {"m": (1, 9)}}, Split("flops", 1e9, LEAF, LEAF))


def test_a_card_stands_for_those_with_its_chip():
    h100, h200, h20 = Card("H100", "sm90x132"), Card("H200", "sm90x132"), Card("H20", "sm90x78")
    assert h100.stands_for(h200)
    assert not h100.stands_for(h20)
    assert Card("any", "sm90").stands_for(h20)
    assert not Card("any", "sm80").stands_for(h100)


def test_timings_from_hopper_do_not_stand_for_an_amd_card_of_the_same_capability():
    facts = DeviceFacts("MI250", (9, 0), 104, 65_536, 8 << 20, 64 << 30, is_nvidia=False)
    with mock.patch("flatout.padding.model.device_facts", return_value=facts):
        assert not Card("H100", "sm90").stands_for(card_of(torch.device("cuda", 0)))


def deepen(document):
    for _ in range(64):
        document["tree"] = {**document["tree"], "above": document["tree"]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=2), "has version 2"),
        (lambda d: d.update(format="other"), "is not a flatout-padding-model"),
        (lambda d: d.pop("tree"), "missing required field `tree`"),
        (lambda d: d.update(cards=[]), "names no card"),
        (lambda d: d["cards"][0].update(chip=90), "Expected `str`.*chip"),
        (lambda d: d.update(software="torch"), "Expected `array`.*software"),
        (lambda d: d.update(seen={"tf32": {"m": [1]}}), "length 2.*seen"),
        (lambda d: d.update(seen={"tf32": {"m": [1, math.inf]}}), "on m is not a finite"),
        (lambda d: d.update(seen={"tf32": {"colour": [1, 2]}}), "'colour' is no feature"),
        (lambda d: d["tree"].update(feature="colour"), "'colour' is no feature"),
        (lambda d: d["tree"].update(threshold=math.nan), "on flops is not a finite"),
        (lambda d: d["tree"].update(threshold=10**400), "out of range.*threshold"),
        (lambda d: d["tree"].update(threshold=True), "Expected `float`.*threshold"),
        (lambda d: d["tree"].update(above=[]), "Expected `object`.*above"),
        (lambda d: d["tree"].pop("at_most"), "missing required field `at_most`"),
        (lambda d: d["tree"]["above"].update(ranking=["staggered"]), "ranking lacks 'none'"),
        (lambda d: d["tree"]["above"]["ranking"].append("some"), "'some'.*ranking"),
        (lambda d: d["tree"]["above"]["ranking"].append("\ud800"), "is damaged"),
        (lambda d: d["tree"]["above"].update(sure="no"), "Expected `bool`.*sure"),
        (lambda d: d["tree"]["above"].update(samples=1.5), "Expected `int`.*samples"),
        (deepen, "more than 64 deep"),
    ],
)
def test_a_damaged_model_is_refused_by_name(tmp_path, damage, message):
    path = tmp_path / "model.json"
    MODEL.save(path)
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(BadFileError, match=rf"model\.json: .*{message}"):
        Model.load(path)
