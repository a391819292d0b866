import re
import shutil
from math import inf, nan
from xml.etree import ElementTree

import numpy as np
import pytest
from records.written_runs import incident, put, rank_directory, table, write_launch
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor.records.description import Gap
from monitor.records.incidents import Effect, write_incidents

MARKUP = '</svg><script>alert(1)</script><img src="x">&amp;'


def page_of(root, path):
    result = CliRunner().invoke(app, ["report", str(root), "--html", str(path)], catch_exceptions=False)
    assert result.exit_code in (0, 1), result.stderr
    return path.read_text()


def charts(html):
    """Each chart's label, with the points of its lines and the positions of its marks."""
    found = []
    for svg in map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", html)):
        paths = [(path.get("class"), path.get("d")) for path in svg.iter("path")]
        assert not re.search("nan|inf", str([d for _, d in paths]))
        points = " ".join(d.strip("MZ") for style, d in paths if style.startswith("line")).split()
        marks = [float(d[1:].split()[0]) for style, d in paths if style.startswith("mark")]
        found.append((svg.get("aria-label").removesuffix(", by step"), np.array(points, float).reshape(-1, 2), marks))
    return found


def test_a_long_run_makes_a_small_page_that_keeps_its_one_spike(tmp_path):
    steps = np.arange(20_000)
    spike = np.where(steps == 12_345, 50, 1) * np.random.default_rng(0).uniform(1, 2, len(steps))
    rows = [table("scalars", steps, [name] * len(steps), value=spike) for name in ("loss", "grad_norm")]
    for head, logits in enumerate([1, spike]):
        keys = {"head": head, "micro_step": 0}
        rows.append(table("attention_head", steps, ["attn"] * len(steps), keys=keys, entropy=1, max_logit=logits))
    evidence = {"kind": "attention_head", "row": "attn", "head": 1}
    found = incident(12_345, name="attn", evidence=evidence, op="max_logit")
    write_launch(rank_directory(tmp_path), rows, incidents=[found], steps_per_file=20_000)
    html = page_of(tmp_path, tmp_path / "page.html")
    labels = ["Loss", "Gradient norm", "attention_head max_logit of attn:head1", "Loss", "Gradient norm"]
    assert [label for label, _, _ in charts(html)] == labels and len(html) < 60_000
    for _, points, marks in charts(html):
        assert [points[points[:, 1].argmin(), 0]] == marks


@pytest.mark.parametrize(
    "losses", [[1], [0, 0], [nan, inf], [1, nan, 2], [0, 1e-300, 1e308], [-1.7e308, 1.7e308], [0, 5e-324], [1, 1.00001]]
)
def test_any_numbers_can_be_charted(tmp_path, losses):
    write_launch(rank_directory(tmp_path), [table("scalars", s, ["loss"], value=v) for s, v in enumerate(losses)])
    ((_, points, _),) = charts(page_of(tmp_path, tmp_path / "page.html"))
    assert len(points) == np.isfinite(losses).sum() and (points >= 0).all() and (points[:, 1] <= 170).all()


def test_evidence_is_found_under_its_squashed_name(tmp_path):
    found = incident(1, evidence={"kind": "actv", "row": "decoder.layers.0.output"})
    write_launch(rank_directory(tmp_path), [table("actv", 1, ["layers.0.output"], norm=1)], incidents=[found])
    assert charts(page_of(tmp_path, tmp_path / "page.html"))[0][0] == "actv norm of decoder.layers.0.output"


def test_msprobes_run_gets_a_gradient_norm(samples, tmp_path):
    html = page_of(samples / "monitor-26.2", tmp_path / "page.html")
    label, points, _ = charts(html)[0]
    assert (label, points[:, 1].argmin()) == ("Gradient norm", 4) and "Not checked" in html


def test_bad_input(tmp_path):
    directory = write_launch(rank_directory(tmp_path), [], incidents=[incident(1)])
    put(directory, "scalars_0-9.csv", "name,step,value\nloss,0,oops\n")
    assert "It holds NaN." in page_of(tmp_path, tmp_path / "page.html")
    result = CliRunner().invoke(app, ["report", str(tmp_path), "--html", str(tmp_path / "no" / "page.html")])
    assert result.exit_code == 2 and "Cannot write" in result.stderr


@pytest.mark.slow
def test_in_a_browser_text_stays_text_and_nothing_is_loaded(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs `chromium` on PATH")
    notes = {"batch": {MARKUP: MARKUP}, "checkpoint": {"name": MARKUP, "step": 0}, "host": MARKUP, "advice": MARKUP}
    effects = [Effect(MARKUP, 1, "loss", MARKUP, MARKUP)]
    found = incident(1, name=MARKUP, evidence={"kind": "actv", "row": MARKUP}, effects=effects, **notes)
    rows = [table("actv", 1, [MARKUP], norm=1)]
    directory = write_launch(rank_directory(tmp_path), rows, run_id=MARKUP, gaps=[Gap(MARKUP, MARKUP, 0)])
    write_incidents(directory, 0, [found], {MARKUP: MARKUP})
    page_of(tmp_path, tmp_path / "page.html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page, requests, colours = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(), [], set()
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("script, img").count() == 0 and page.locator("svg").count() == 1 and len(requests) == 1
        assert MARKUP in page.title() and page.get_by_role("alert").inner_text().count(MARKUP) == 11
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            for part in ("color", "backgroundColor"):
                colours.add(page.evaluate(f"getComputedStyle(document.body).{part}"))
        assert len(colours) == 4
