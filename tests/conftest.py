from pathlib import Path

import pytest

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "msprobe" / "samples"


@pytest.fixture(scope="session")
def samples():
    """Real msprobe output, read in place."""
    if not SAMPLES.is_dir():
        pytest.skip("msprobe's sample outputs are not in ../shared/msprobe/samples")
    return SAMPLES
