"""A rank that writes many steps through the real writer, with no framework. As a script, it writes until killed."""

import itertools
import sys
import time
from pathlib import Path

from records.written_runs import table

from monitor.config import load_settings
from monitor.recording.launch import Launch
from monitor.recording.sinks import Presentation
from monitor.records.description import Description, Process
from monitor.records.table import StepRecord

NAMES = [f"layers.{index}.weight" for index in range(17)] + ["=a,1,", 'say "x",\n0,b,7,', "ü"]
KINDS = ("grad_reduced", "param_origin", "param_updated")


class LongJob:
    def __init__(self, root, first_step=0, rank=0, world_size=1, run_id="run", **config):
        settings = load_settings({"ops": ["norm"], **config})
        description = Description(run_id, f"from{first_step}", time.time(), first_step, Process(rank, world_size))
        self.launch = Launch(Path(root), settings, description, lambda: None)
        self._style, self._steps = Presentation(settings, []), itertools.count(first_step)

    def run(self, steps):
        """Each row's norm is its step."""
        for step in itertools.islice(self._steps, steps):
            tables = {kind: table(kind, step, NAMES, norm=step, mean=0) for kind in KINDS}
            tables["scalars"] = table("scalars", step, ["loss"], value=1)
            self.launch.make_room(step)
            self.launch.write(StepRecord(step, tables, time.time()), [], self._style)
            if step % 10 == 9:
                self.launch.flush()
        return self

    def close(self):
        self.launch.close()


if __name__ == "__main__":
    job = LongJob(sys.argv[1], int(sys.argv[2]), disk_budget_gb=float(sys.argv[3]))
    while True:
        job.run(10)
        print(flush=True)
        time.sleep(0.05)
