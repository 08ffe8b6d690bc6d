import csv
import functools
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

from flatout.bench import Results
from flatout.bench.figures import all_rows
from flatout.bench.report import plots
from flatout.bench.report.tables import columns, to_csv
from flatout.cli import main
from support.command import run_flatout
from support.sample_results import case, results, untimed

MARKUP = '</td><img src=x onerror="document.title=1"> | $\\oops$ *a* [b](c) &amp;'
FORMULA = '=HYPERLINK("x")'

# Run in the page: sorts and filters as a reader would, and leaves what it saw in the body.
READER = """<script>
const table = document.getElementById("cases");
const names = () => [...table.tBodies[0].rows].filter(row => !row.hidden && !row.matches(".peer"))
  .map(row => row.cells[0].textContent);
const button = [...table.querySelectorAll("button")].find(each => each.textContent == "Call");
const width = verdict => table.querySelector(`.${verdict} .bar b`).getBoundingClientRect().width;
addEventListener("load", () => {
  const seen = {title: document.title, win: width("faster"), loss: width("slower")};
  seen.images = [...document.images].map(image => image.naturalWidth > 0);
  button.click(); seen.ascending = names();
  button.click(); seen.descending = names();
  const filter = document.getElementById("filter");
  filter.value = "slower"; filter.dispatchEvent(new Event("input")); seen.filtered = names();
  document.body.textContent = JSON.stringify(seen);
});
</script>"""

RULER = """<script>
const page = document.documentElement;
const view = () => ({
  excess: page.scrollWidth - page.clientWidth,
  titles: [...document.querySelectorAll("#cases th")].filter(each => each.offsetWidth)
    .map(each => each.textContent),
});
addEventListener("load", () => {
  const first = view();
  document.getElementById("details").click();
  document.body.textContent = JSON.stringify([first, view()]);
});
</script>"""
PUBLISHED = Path(__file__).parents[2] / "benchmarks" / "results"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    wrong = untimed("mine", "wrong", reason="returns zeros")
    results(
        case("sweep/win", 2.5e-4, parameters={"$n": 1}),
        case("sweep/loss", 4e-3, parameters={"$n": 2}),
        case(FORMULA, 1, outcomes=[wrong]),
        case(MARKUP, 1e-3),
    ).save(folder / "results.json")
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(folder / "results.json"), "-o", str(folder / "out")])
    return folder / "out"


def read_in_a_browser(report, script, tmp_path):
    """What the script leaves in the body, as JSON, in a window 1,200 pixels wide."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    page = tmp_path / "alone.html"  # Away from its folder, to show that it needs nothing there.
    page.write_text((report / "index.html").read_text() + script)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --window-size=1200,800"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    profile = f"--user-data-dir={tmp_path / 'profile'}"
    command = [browser, *flags.split(), profile, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_the_page_works_in_a_browser(report, tmp_path):
    seen = read_in_a_browser(report, READER, tmp_path)
    assert seen["title"] == "Benchmark report"
    assert seen["images"] == [True] * 3
    assert seen["ascending"] == ["sweep/win", MARKUP, "sweep/loss", FORMULA]
    assert seen["descending"] == ["sweep/loss", MARKUP, "sweep/win", FORMULA]
    assert seen["filtered"] == ["sweep/loss"]
    assert seen["loss"] == pytest.approx(seen["win"], abs=1)
    assert seen["loss"] > 50


def published(*suites):
    runs = [Results.load(PUBLISHED / f"{suite}.json") for suite in suites]
    runs[0].cases = [case for run in runs for case in run.cases]
    return runs[0]


def test_every_figure_can_be_seen_without_scrolling_sideways(tmp_path, capsys):
    run = published("embedding", "fista", "optimizer", "padding")
    run.cases.append(case("long/" + "x" * 300, 1e-3, warnings=["y" * 300]))
    run.save(tmp_path / "run.json")
    assert run_flatout(capsys, "report", tmp_path / "run.json", "-o", tmp_path).status == 0
    first, second = read_in_a_browser(tmp_path, RULER, tmp_path)
    assert (first["excess"], second["excess"]) == (0, 0)
    titles = {column.title for column in columns(all_rows(run))}
    assert titles <= {*first["titles"], *second["titles"]}


@pytest.mark.parametrize("suite", ["headline", "embedding", "fista", "ops", "padding"])
def test_no_label_of_a_plot_is_cut(suite):
    run = published(suite)
    rows = all_rows(run)
    figures = [
        plots.speedup_bars(rows, run.environment.card),
        plots.sweep_curves(plots.find_sweeps(rows)),
        plots.roofline(rows, run),
    ]
    for figure in filter(None, figures):
        figure.draw_without_rendering()
        whole = figure.get_tightbbox().transformed(figure.dpi_scale_trans)
        assert all(figure.bbox.padded(1).contains(*corner) for corner in whole.corners())
        for label in figure.findobj(Text):
            assert "…" not in label.get_text()
        for axes in figure.axes:
            assert all(text.get_window_extent().x1 < axes.bbox.x1 for text in axes.texts)


def test_names_stay_text_in_a_spreadsheet(report):
    with (report / "results.csv").open(newline="") as file:
        records = {
            record["case"]: record for record in csv.DictReader(file) if record["ours"] == "True"
        }
    assert records[f"'{FORMULA}"]["call_speedup"] == ""
    assert records[MARKUP]["verdict"] == "same"
    assert float(records["sweep/win"]["call_speedup"]) == pytest.approx(4)


def test_names_stay_text_in_markdown(report):
    rendered = MarkdownIt().enable("table").render((report / "report.md").read_text())
    assert f"<td>{html.escape(MARKUP)}</td>" in rendered
    for image in re.findall(r'<img src="(.*?)"', rendered):
        assert (report / image).read_bytes().startswith(b"\x89PNG")
    assert rendered.count("<img") == 3


def test_a_run_with_nothing_measured_still_has_a_report(tmp_path, capsys):
    empty = results()
    empty.complete = False
    empty.save(tmp_path / "results.json")
    assert run_flatout(capsys, "report", tmp_path / "results.json", "-o", tmp_path).status == 0
    assert "cut short" in (tmp_path / "index.html").read_text()


def test_a_damaged_file_gets_no_report(tmp_path, capsys):
    results(case("twice", 1), case("twice", 1)).save(tmp_path / "bad.json")
    done = run_flatout(capsys, "report", tmp_path / "bad.json", "-o", tmp_path / "out")
    assert done.status == 2
    assert done.err.endswith("bad.json: is damaged: two cases have the same name\n")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def rewrite(report, tmp_path, capsys):
    """Reports another run into a copy of the report."""
    shutil.copytree(report, tmp_path, dirs_exist_ok=True)
    results(case("another", 1e-3)).save(tmp_path / "run.json")
    with mock.patch.object(plots, "render", return_value=b"drawn"):
        yield functools.partial(
            run_flatout, capsys, "report", tmp_path / "run.json", "-o", tmp_path
        )


def test_a_report_replaces_an_earlier_one(rewrite, tmp_path):
    assert rewrite().status == 0
    assert "another" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("name", ["index.html", "report.md", "results.csv", "speedups.png"])
def test_a_report_replaces_nothing_else_unless_forced(rewrite, tmp_path, name):
    mine = to_csv(results(case("unreported", 1))) if name == "results.csv" else "# Mine"
    (tmp_path / name).write_text(mine)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = rewrite()
    assert done.status == 2
    assert f"{name}: is not part of an earlier report" in done.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert rewrite("--force").status == 0
