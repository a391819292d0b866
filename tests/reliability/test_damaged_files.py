"""The readers on files that were damaged at random, and on the kinds of damage that once got past them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from records.written_runs import incident, put, rank_directory, write_launch

from dumps_to_tb import load_run
from monitor import TrainerMon
from monitor.messages import InputError
from monitor.records.grad_probe_reader import read_summary


@pytest.mark.slow
def test_random_damage_gives_a_clear_error_or_a_right_result_within_the_caps():
    rounds = int(os.environ.get("TRAINERMON_TEST_ROUNDS", "1"))
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "all", "0", str(3 * rounds)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"alert": {"rules": [{"rule_name": "AnomalyNan", "args": {"threshold": 1e999}}]}}', "threshold: .* finite"),
        ("\n", "is empty"),
    ],
)
def test_a_config_that_no_run_could_use(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        TrainerMon(put(tmp_path, "config.json", text))


def test_a_version_that_a_tool_wrote_with_a_point(tmp_path):
    directory = write_launch(rank_directory(tmp_path), [], incidents=[incident(7)])
    for path in directory.glob("*.json"):
        path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 1.0'))
    assert [found.step for found in load_run(tmp_path).incidents] == [7]


def test_a_word_among_grad_probes_shares_is_named(tmp_path):
    text = 'param_name,"(-inf, 0]","(0, inf)",=0,max,min,norm,shape\nw,0.25,0.75,0,1,-1,2,[4]\n'
    assert read_summary(put(tmp_path, "grad_summary_0.csv", text), 0).values["(-inf, 0]"] == [0.25]
    with pytest.raises(InputError, match=r"line 2: 'n/a' in column '\(-inf, 0\]'"):
        read_summary(put(tmp_path, "grad_summary_0.csv", text.replace("0.25", "n/a")), 0)
