import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from flatout.padding.gemm import Gemm
from flatout.padding.model import Card
from flatout.padding.training import logs, table
from flatout.padding.training.logs import load_samples, read_log, read_shapes
from flatout.runtime.files import BadFileError
from support.padding_fixtures import made_up_samples, write_log

SAMPLES = list(made_up_samples(4))
SHAPES = "m,k,n,dtype,transposed_b\n8192,768,50257,bfloat16,1\n5,7,9,tf32,0\n"
PYTORCH_LOG = (
    '{"shared_memory": 232448, "device_capa": [9, 0], "name": "pad_mm"}\n'
    + logs.autoheuristic_header(torch.device("cpu")).splitlines(keepends=True)[1]
    + "".join(
        f"801,900,1001,1,801,1001,1,3,0,3,4,4,torch.float32,torch.float32,False,True,True,{timing}\n"
        for timing in ("orig,0.5", "pad,0.25", "orig,9.0", "pad,0.125", "orig,0.75", "pad,0.375")
    )
)


def european(text):
    return re.sub(r"(?<=;)(\d+)\.(\d+)(?=[;\n])", r"\1,\2", text.replace(",", ";"))


RESAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "semicolons and decimal commas": lambda text: f"sep=;\n{european(text)}".encode(),
    "upper case": lambda text: text.upper().encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n").encode(),
    "title": lambda text: f"Mesures d'été, m and k\n\n{text}# The end.\n".encode("cp1252"),
    "spaces": lambda text: text.replace(",", " , ").encode(),
    "quotes": lambda text: re.sub(
        r"[^,\n]+", lambda cell: json.dumps(cell[0]).replace('\\"', '""'), text
    ).encode(),
    "joined": lambda text: (text + text).encode(),
}


@pytest.mark.parametrize("change", RESAVED)
@pytest.mark.parametrize("kind", ["log", "pytorch", "shapes"])
@pytest.mark.quick
def test_files_as_people_save_them(tmp_path, change, kind):
    def read():
        if kind == "shapes":
            return read_shapes(path)
        return [(s.gemm, s.seconds, s.card.chip) for s in load_samples([path])]

    path = write_log(tmp_path / "file.csv", SAMPLES)
    path.write_text({"log": path.read_text(), "pytorch": PYTORCH_LOG, "shapes": SHAPES}[kind])
    clean = read()
    path.write_bytes(RESAVED[change](path.read_text()))
    assert read() == clean


@pytest.mark.quick
def test_a_log_reads_back(tmp_path):
    samples = read_log(write_log(tmp_path / "log.csv", SAMPLES))
    for read, written in zip(samples, SAMPLES, strict=True):
        assert replace(read, seconds={}) == replace(written, seconds={})
        assert read.seconds == pytest.approx(written.seconds)


def test_pytorchs_log_gives_medians_in_seconds(tmp_path):
    (tmp_path / "log").write_text(PYTORCH_LOG)
    (sample,) = read_log(tmp_path / "log")
    flags = {"compiled": True, "prepadded_b": True, "fused_trim": True}
    assert sample.gemm == Gemm(801, 900, 1001, "tf32", transposed_a=True, **flags)
    assert sample.seconds == {"none": 0.75e-3, "all": 0.25e-3}
    assert sample.card.chip == "sm90"


def test_our_autoheuristic_header_is_pytorchs():
    from torch._inductor.fx_passes.pad_mm import get_context

    context = get_context(
        torch.empty(5, 7).half(), torch.empty(9, 7).half().T, True, False, 3, 1, 7
    )
    metadata, columns = logs.autoheuristic_header(torch.device("cpu")).splitlines()
    assert columns == context.get_feature_names_csv() + ",choice,feedback"
    assert (
        tuple(json.loads(metadata).values())[3:] == context.get_numerical_and_categorical_features()
    )
    gemm = Gemm(5, 7, 9, "float16", transposed_b=True, prepadded_a=True)
    row = logs.format_for_autoheuristic(replace(SAMPLES[0], gemm=gemm)).splitlines()[0]
    assert row == context.get_feature_values_csv() + ",orig,1"


def test_a_last_line_cut_anywhere_loses_only_itself(tmp_path):
    path = write_log(tmp_path / "log.csv", SAMPLES)
    text = path.read_text()
    for cut in range(2, len(text.splitlines()[-1]) + 1):
        path.write_text(text[:-cut])
        with pytest.warns(UserWarning, match="line 5 was cut short"):
            assert len(read_log(path)) == 3
    path.write_text(text[:-1])
    assert len(read_log(path)) == 4
    path.write_text(PYTORCH_LOG[:-2])
    with pytest.warns(UserWarning, match="line 8 was cut short"):
        assert read_log(path)[0].seconds["all"] == pytest.approx(0.1875e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",1,3.75,", ",nan,3.75,", r"line \d: none_ms is 'nan'"),
        (",1,3.75,", ",-1,3.75,", r"line \d: none_ms is '-1'"),
        (",1,3.75,", ",,3.75,", r"line \d: none_ms is empty"),
        (",1,3.75,", ",1,3,75,", r"line \d: it has more cells"),
        (",1,3.75,", ',"1,234",3.75,', r"line \d: .*decimal mark"),
        ("pad-log-1", "pad-log-2", "line 2: it has version 2.*upgrade"),
        (",pad-log-1", "", "line 2: its format"),
        ("layout_ms", "other", "line 1: the header lacks layout_ms"),
        ("m,k,n", "m,k,n,n", "line 1: the column 'n' appears twice"),
        ("m,k,n", "a,b,c", "no header with the columns m, k, n"),
    ],
)
@pytest.mark.quick
def test_a_bad_log_is_refused_with_its_line(tmp_path, old, new, message):
    path = write_log(tmp_path / "log.csv", SAMPLES)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BadFileError, match=rf"log\.csv: .*{message}"):
        read_log(path)


@pytest.mark.parametrize(
    "cell", ["4096", "4096.0", "4096,00", "4.096E+03", "4,096", "4.096", "4 096", "4'096"]
)
def test_sizes_as_spreadsheets_show_them(tmp_path, cell):
    (tmp_path / "shapes").write_text(f"N;M;K;DType\n3;{cell};5;FP16\n")
    assert read_shapes(tmp_path / "shapes") == [Gemm(4096, 5, 3, "float16")]


@pytest.mark.parametrize(
    "cell", ["4.000", "4,000", "4.5", "0", "-4", "", "4k", "5.03E+04", "#DIV/0!"]
)
def test_doubtful_sizes_are_refused(tmp_path, cell):
    (tmp_path / "shapes").write_text(f"m;k;n\n1;2;3\n{cell};5;3\n")
    with pytest.raises(BadFileError, match="line 3: m is"):
        read_shapes(tmp_path / "shapes")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("title", ["", "ÉTÉ À", "Âµ€ÀÉ’é±×§§××À’€×É", "# coding: latin-1"])
def test_a_title_does_not_change_how_sizes_are_decoded(tmp_path, encoding, title):
    (tmp_path / "shapes").write_bytes(f"{title}\nm;k;n\n4’096;5\xa0001;9\n".encode(encoding))
    assert read_shapes(tmp_path / "shapes") == [Gemm(4096, 5001, 9, "bfloat16")]


@pytest.mark.parametrize(
    ("title", "encoding"),
    [("Größen für", "cp850"), ("測定、結果", "shift_jis"), ("Замер", "cp1251")],
)
def test_a_title_in_any_code_page_is_skipped(tmp_path, title, encoding):
    (tmp_path / "shapes").write_bytes(f"{title}\nm,k,n\n5,7,9\n".encode(encoding))
    assert read_shapes(tmp_path / "shapes") == [Gemm(5, 7, 9, "bfloat16")]


@pytest.mark.parametrize(
    "content",
    [SHAPES.encode("utf-16")[:-1], SHAPES.encode("utf-16-le"), b"PK\3\4\x14\0\0\0\x9d"],
    ids=["cut", "unmarked", "workbook"],
)
def test_what_cannot_be_decoded_is_refused_with_the_cause(tmp_path, content):
    (tmp_path / "shapes").write_bytes(content)
    with pytest.raises(BadFileError, match=r"is not text, or is UTF-16 .* save it as CSV in UTF-8"):
        read_shapes(tmp_path / "shapes")


def test_an_unknown_column_of_a_shape_list_is_pointed_out(tmp_path):
    (tmp_path / "shapes").write_text("m,k,n,transpose_a\n3,5,7,1\n")
    with pytest.warns(UserWarning, match="ignoring 'transpose_a'"):
        assert read_shapes(tmp_path / "shapes") == [Gemm(3, 5, 7, "bfloat16")]


def test_empty_and_huge_files_are_refused(tmp_path):
    path = write_log(tmp_path / "log", [])
    with pytest.raises(BadFileError, match="has no samples"):
        load_samples([path])
    with path.open("wb") as file:
        with pytest.raises(BadFileError, match="is empty"):
            read_log(path)
        file.truncate(table.SIZE_LIMIT + 1)
    with pytest.raises(BadFileError, match="larger than the limit"):
        read_log(path)


def test_cards_are_mixed_only_on_request(tmp_path):
    first = write_log(tmp_path / "first", SAMPLES)
    second = write_log(tmp_path / "second", made_up_samples(2, Card("=Other", "sm80x108")))
    assert ",'=Other," in second.read_text()
    with pytest.raises(BadFileError, match=r"Other.*Test card.*--mix-cards"):
        load_samples([first, second])
    assert len(load_samples([first, second], mix_cards=True)) == 6
    (tmp_path / "third").write_text(PYTORCH_LOG)
    with pytest.warns(UserWarning, match="only none and all"):
        samples = load_samples([first, tmp_path / "third"], mix_cards=True)
    assert {tuple(sample.seconds) for sample in samples} == {("none", "all")}


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_stray_quote_does_not_swallow_the_lines_after_it(tmp_path, ending):
    path = write_log(tmp_path / "log", made_up_samples(4))
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:2], '"' + lines[2], *lines[3:]]) + ending)
    with pytest.raises(BadFileError, match="line 3: it opens a quote"):
        read_log(path)


def test_a_quoted_cell_may_span_lines(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text('m,k,n,\n5,7,9,"the output\nlayer"\n3,5,7,\n')
    assert [(shape.m, shape.k, shape.n) for shape in read_shapes(path)] == [(5, 7, 9), (3, 5, 7)]


def test_joined_autoheuristic_logs_must_be_from_one_card(tmp_path):
    text = (Path(__file__).parents[2] / "fixtures" / "padding" / "autoheuristic.txt").read_text()
    path = tmp_path / "log"
    path.write_text(text + text.replace("[9, 0]", "[8, 0]"))
    with pytest.raises(BadFileError, match="line 5: another card's log"):
        read_log(path)
