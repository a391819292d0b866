import re
from pathlib import Path

import pytest
import torch
from support.models import mlp, sgd
from support.pages import PAGES, ROOT, blocks, is_mindspores

from docs.generate import pages
from monitor import TrainerMon
from monitor.diagnosis import RULE_NAMES


def test_the_generated_tables_are_current():
    for path, content in pages():
        assert path.read_text(encoding="utf-8") == content, "run python docs/generate.py"


def test_each_rule_is_explained():
    explained = re.findall(r"^\| `(\w+)`", (ROOT / "docs" / "rules.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(explained) == sorted(RULE_NAMES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:python|yaml)")], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("monitor_config.json").write_text('{"wg_distribution": true}')
    for text in blocks(page, "yaml"):
        Path("config.yaml").write_text(text)
        TrainerMon("config.yaml")
    for code in [*blocks(ROOT / "README.md", "python"), *blocks(page, "python")]:
        if is_mindspores(code):
            continue
        model, batches = mlp(), [(torch.randn(5, 8), torch.randn(5, 4))] * 3
        names = {"model": model, "optimizer": sgd(model), "batches": batches, "criterion": torch.nn.MSELoss()}
        exec(code, names)
        if "mon" in names:
            names["mon"].close()
    assert list(tmp_path.glob("monitor_output/*/grad_reduced_*.csv"))
