"""The package as a stranger gets it: outside the checkout, beside only what it declares.

The dependencies are links to this environment's, which spares installing them again.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.board import tensorboard
from support.pages import ROOT

pytestmark = pytest.mark.slow
PACKAGES = ("monitor", "dumps_to_tb", "tb_plugin")

JOB = """
import torch
from monitor import TrainerMon

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
TrainerMon({"output_dir": "logs/job"}).monitor(model, optimizer)
for step in range(4):
    model(torch.ones(2, 4) * (1 if step < 3 else torch.nan)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
"""


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def link(requirements, site, linked):
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            found = distribution(requirement.name)
            if found.name not in linked:
                linked.add(found.name)
                for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                    if not (site / top).exists():
                        (site / top).symlink_to(found.locate_file(top))
                link(found.requires, site, linked)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that a commit would hold, as they are now."""
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm all"):
        run("git", *command.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_records_and_shows_a_run(source, repository, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip, home, target = (sys.executable, "-m", "pip"), tmp_path / "env", f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    venv.create(home, symlinks=True)
    python, site = home / "bin" / "python", Path(sysconfig.get_path("purelib", vars={"base": home}))
    run(*pip, "--python", python, "install", "--no-deps", "--no-compile", target, cwd=tmp_path)
    for name in run("git", "ls-files", *PACKAGES, cwd=repository).splitlines():
        assert (site / name).is_file(), f"{name} is not packaged"

    (metadata,) = site.glob("trainermon-*.dist-info")
    link(Distribution.at(metadata).requires, site, linked := set())
    viewers = set(site.iterdir())
    link(["torch"], site, linked)
    (tmp_path / "job.py").write_text(JOB)
    run(python, "job.py", cwd=tmp_path)

    for added in set(site.iterdir()) - viewers:
        if added.is_symlink():
            added.unlink()
    run(python, "-c", "import torch", cwd=tmp_path, status=1)
    report = run(home / "bin/trainermon", "report", "logs", "--json", cwd=tmp_path, status=1)
    (incident,) = json.loads(report)["incidents"]
    assert (incident["step"], incident["phase"]) == (3, "data")
    run(home / "bin/csv2tb", "logs/job", "-o", "events", cwd=tmp_path)
    assert any((tmp_path / "events").rglob("events.out.tfevents.*"))
    with tensorboard(tmp_path / "logs", tmp_path, python=python) as board:
        for name in ("index.js", "page.css", "plotly.min.js"):
            assert board.fetch(f"data/plugin/trainermon/static/{name}")[0] == 200
        assert board.get("heatmap", run=board.run_id("job"), rank=0, kind="actv")["value"][0][3] == "NaN"
        assert board.listing()["enabled"]
