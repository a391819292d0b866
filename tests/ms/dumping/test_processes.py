import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.dump_files import Files
from support.ms_dumps import assert_value, incidents_in

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def run(*command, cwd):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]


def test_collectives_of_two_workers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = ["--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", f"--master_port={port}", "--join=True"]
    run("msrun", *job, HERE / "two_workers.py", tmp_path / "dump", cwd=tmp_path)
    for rank in range(2):
        files = Files(tmp_path / "dump", rank=f"rank{rank}", gaps=1)
        for name, scale in (
            ("Primitive.AllReduce.AllReduce.0", 1),
            ("MintDistributed.all_reduce.0", 1),
            ("MintDistributed.all_reduce.1", 10),
        ):
            assert_value(files[f"{name}.forward"]["input_args"][0], [scale * (rank + 1)] * 4)
            assert_value(files[f"{name}.forward"]["output"][0], [scale * 3] * 4)
        names = files.names()
        assert names.index("Tensor.exp.0.forward") < names.index("MintDistributed.all_reduce.1.forward")
        assert [one["Max"] for one in files["MintDistributed.all_gather.0.forward"]["output"][0]] == [1, 2]
        assert files["MintDistributed.broadcast.0.forward"]["output"] == []
        assert "stop() came before wait()" in files.header["gaps"][0]
    (incident,) = incidents_in(tmp_path / "dump")
    assert (incident["step"], incident["rank"], incident["name"]) == (1, 1, "Functional.log.0.forward")


def test_functions_that_jit_traces_or_captures_as_bytecode(tmp_path):
    run(sys.executable, HERE / "captured.py", tmp_path, cwd=tmp_path)
    for step in range(2):
        files = Files(tmp_path, step)
        assert files.names("forward") == ["Jit.traced.0.forward", "Jit.captured.0.forward", "Tensor.sum.0.forward"]
        assert_value(files["Jit.captured.0.forward"]["output"][0], [3])
        assert_value(files["Jit.traced.0.backward"]["output"][0], [6])
