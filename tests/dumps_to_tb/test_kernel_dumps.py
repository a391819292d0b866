"""Kernel dumps in the layouts that MindSpore documents for Ascend. tests/ms has a real one, from the CPU."""

import numpy as np
import pytest

from dumps_to_tb import load_dump
from dumps_to_tb.dump_files import dump_at
from dumps_to_tb.report import diagnose_dump
from monitor.messages import TrainerMonWarning

HEADER = (
    "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,L2Norm Value"
)


def test_statistics_name_the_kernel_that_made_a_nan(tmp_path):
    (directory := tmp_path / "rank_3" / "Net" / "0" / "7").mkdir(parents=True)
    rows = [
        'Log,Default/Log-op0,0,0,21,input,0,24,float32,"(2,3)",4,-1,5,',
        'Log,Default/Log-op0,0,0,22,output,0,24,float32,"(2,3)",nan,nan,nan,',
        'Log,Default/Log-op0,0,0,11,input,0,24,float32,"(2,3)",4,1,5,',
        'Log,Default/Log-op0,0,0,12,output,0,24,float32,"(2,3)",1.4,0,2,',
        "Log,Default/Log-op0,0,0,3",
    ]
    (directory / "statistic.csv").write_text("\n".join([HEADER, *rows]))

    with pytest.warns(TrainerMonWarning, match="own kernel dump"):
        found = diagnose_dump(dump_at(tmp_path))
    (incident,) = found.verdict.incidents
    assert (incident.step, incident.rank, incident.name) == (7, 3, "Kernel.Log.1.forward")
    assert any("cut short" in sentence for sentence in found.damage)


@pytest.mark.filterwarnings("ignore::monitor.messages.TrainerMonWarning")
@pytest.mark.parametrize("layout", ["rank_2/20260101120000/step_4", "20260101120000/2/Net/1/4"])
def test_tensors_of_a_whole_graph_open_under_their_long_names(tmp_path, layout):
    (directory := tmp_path / layout).mkdir(parents=True)
    values = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    np.save(directory / "Neg.Default_Neg-op0.6.10.100.input.0.ND.FLOAT.npy", values)
    np.save(directory / "12345.npy", -values)
    (directory / "mapping.csv").write_text("12345.npy,Neg.Default_Neg-op0.6.10.100.output.0.ND.FLOAT.npy\n")

    dump = load_dump(tmp_path)
    assert (dump.steps, dump.ranks) == ([4], [2])
    np.testing.assert_array_equal(dump.tensor("Kernel.Neg.0.forward", "output.0"), -values)
    np.testing.assert_allclose(dump.stats().norm, np.linalg.norm(values.astype(np.float64)))
