import importlib.util
import json
import os
from pathlib import Path

import pytest
from support.dump_files import dumping  # noqa: F401

from dumps_to_tb import load_run
from monitor import TrainerMon

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT.parent / "shared" / "msprobe" / "samples"


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Keeps the viewer's caches out of the home directory, also those of the processes that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINERMON_CACHE_DIR", str(path := tmp_path_factory.mktemp("cache")))
        yield path


@pytest.fixture(scope="session")
def samples():
    """Real msprobe output, read in place."""
    if not SAMPLES.is_dir():
        pytest.skip("msprobe's sample outputs are not in ../shared/msprobe/samples")
    return SAMPLES


@pytest.fixture(scope="session")
def mindspore_python():
    """The interpreter of the environment that has MindSpore and no torch."""
    python = Path(os.environ.get("MINDSPORE_PYTHON") or ROOT / ".venv" / "mindspore" / "bin" / "python")
    if not python.exists():
        pytest.skip("There is no environment with MindSpore; `make test` makes one")
    return python


@pytest.fixture(scope="session")
def pretrained():
    """Loads a model from the Hugging Face hub or its cache."""

    def load(model_class, name, **options):
        try:
            return model_class.from_pretrained(name, **options)
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return load


@pytest.fixture
def device_path(monkeypatch):
    """Sends CPU tensors down the path of every other device: plain operators, whose results wait in a page."""
    from monitor.pytorch.measure import meter

    monkeypatch.setattr(meter, "plain_address", lambda tensor: 0)
    monkeypatch.setattr(meter, "_for_cpu_kernels", lambda values: None)


class Recording:
    """A monitor on a temporary directory."""

    def __init__(self, directory):
        self.directory = directory
        self.monitors = []

    def start(self, model, optimizer=None, config=None, rules=(), **options):
        monitor = TrainerMon({"output_dir": self.directory, **(config or {})})
        for rule in rules:
            monitor.add_rule(rule)
        monitor.monitor(model, optimizer, **options)
        self.monitors.append(monitor)
        return monitor

    def gaps(self):
        descriptions = (json.loads(path.read_text()) for path in self.directory.glob("*/run*.json"))
        return [gap for description in descriptions for gap in description["gaps"]]

    def finish(self, gaps=0):
        """Closes and loads the run. The monitor survives its own faults, so a test has to ask whether it had any."""
        for monitor in self.monitors:
            monitor.close()
        assert len(self.gaps()) == gaps, self.gaps()
        return load_run(self.directory)


@pytest.fixture
def recording(tmp_path):
    if importlib.util.find_spec("torch"):
        import torch

        torch.manual_seed(0)
    recording = Recording(tmp_path / "output")
    yield recording
    for monitor in recording.monitors:
        monitor.close()
