"""Stores a sample of each format version that has none yet. Run it after raising a FORMAT_VERSION.

A stored sample is never made again: it stands for the files that users have.
"""

import json
import os
import shutil
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

from monitor.records import description, dump, grad_probe_writer, incidents
from monitor.trainer_mon import STATE_VERSION

HERE = Path(__file__).resolve().parent
VERSIONS = {
    "run": (description.FORMAT_VERSION, incidents.FORMAT_VERSION, STATE_VERSION),
    "dump": (dump.FORMAT_VERSION,),
    "debug": (dump.FORMAT_VERSION,),
    "grad_probe": (grad_probe_writer.FORMAT_VERSION,),
}


def missing():
    paths = {job: HERE / "-".join(map(str, (job, *versions))) for job, versions in VERSIONS.items()}
    return {job: path for job, path in paths.items() if not path.exists()}


def add(job, target):
    jobs = {}
    exec(compile((HERE / "job.py").read_text(), "job.py", "exec"), jobs)  # so that stacks name no directory
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary).resolve()
        os.chdir(directory)
        with mock.patch("socket.gethostname", return_value="host"):
            expected = jobs[job]()
        os.chdir(HERE)
        (directory / "expected.json").write_text(json.dumps(expected) + "\n")
        places = [directory, sysconfig.get_path("purelib"), sys.base_prefix, HERE.parents[1]]
        for path in (path for path in directory.rglob("*") if path.is_file()):
            content = path.read_bytes()
            for place in places if path.suffix == ".json" else ():
                content = content.replace(f"{place}/".encode(), b"")
            private = [f"{place}/" for place in places] + [socket.gethostname()]
            if found := [text for text in private if len(text) > 5 and text.encode() in content]:
                sys.exit(f"{path.relative_to(directory)} holds {found[0]}, which belongs to this machine.")
            path.write_bytes(content)
        shutil.copytree(directory, target)


if __name__ == "__main__":
    for job, target in missing().items():
        add(job, target)
        print(f"Stored {target.name}")
