import pytest

from benchmarks.zoo.answers import is_right
from benchmarks.zoo.on_mindspore import FAULTS, HEALTHY, run


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("scenario", FAULTS | HEALTHY)
def test_a_fault_is_one_incident_in_the_right_place_and_a_healthy_run_has_none(recording, scenario):
    answer, incidents = run(scenario, 1, {"output_dir": recording.directory})
    assert is_right(answer, incidents), (answer, incidents)
    stored = recording.finish()
    assert stored.incidents == incidents
    if scenario in ("a_scalers_skipped_steps", "loss_scale_collapse"):
        assert stored.stats("scalars", names="skipped").value.sum() >= 3
