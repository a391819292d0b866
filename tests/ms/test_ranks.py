"""Two workers under msrun, on loopback. The file is also their script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import communication, nn, ops
from mindspore.mint import distributed as dist
from support import oracle
from support.dump_files import Files
from support.ms_dumps import assert_value, incidents_in
from support.ms_jobs import Mlp, array, batches, mlp_by_hand, seeded, weights

from dumps_to_tb import load_run
from monitor import InputError, PrecisionDebugger, TrainerMon

pytestmark = pytest.mark.slow


def record():
    rank, net = communication.get_rank(), seeded(Mlp())
    opt = nn.SGD(net.trainable_params(), 0.1)
    with pytest.raises(InputError, match="skip_on"):
        TrainerMon({"format": "api", "skip_on": "error"}).monitor(net, opt)
    config = {"output_dir": "output", "cc_distribution": {"enable": True, "cc_pre_hook": True}, "wg_distribution": True}
    with TrainerMon(config).monitor(net, opt):
        reducer = nn.DistributedGradReducer(opt.parameters, True, 2)
        x, y = batches(2)[rank]
        gradients = ms.grad(lambda x, y: ops.mse_loss(net(x), y), None, opt.parameters)(x, y)
        ops.AllGather()(x)
        dist.all_reduce(x * 1)
        dist.all_reduce(y * 1, async_op=True).wait()
        opt(ops.clip_by_global_norm(reducer(gradients), 0.01))


def dump():
    rank, debugger = dist.get_rank(), PrecisionDebugger(task="statistics", level="L1", dump_path="dump")

    def own():
        return ms.Tensor(np.full(4, rank + 1, np.float32))

    debugger.start()
    ops.AllReduce()(own())
    dist.all_reduce(own())
    handle = dist.all_reduce(summed := own() * 10, async_op=True)
    own().exp()
    handle.wait()
    gathered = [own(), own()]
    dist.all_gather(gathered, own())
    late = dist.broadcast(own(), 0, async_op=True)
    debugger.stop()
    late.wait()
    debugger.step()

    debugger.start()
    dist.all_reduce(ops.log(0.5 + own() * (1 - rank * 2)))
    debugger.step()
    assert summed.asnumpy().tolist() == [30] * 4


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The directory of one job for all tests, since most of its time goes into starting."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    directory, tests, binaries = tmp_path_factory.mktemp("job"), Path(__file__).parents[1], Path(sys.executable).parent
    paths = {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}", "PATH": f"{binaries}{os.pathsep}{os.environ['PATH']}"}
    job = ["--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", f"--master_port={port}", "--join=True"]
    command = [binaries / "msrun", *job, __file__]
    done = subprocess.run(command, cwd=directory, env=os.environ | paths, capture_output=True, timeout=600)
    assert done.returncode == 0, (directory / "worker_0.log").read_text()[-3000:]
    return directory


def test_the_monitor_records_gradients_and_collectives(finished):
    run, data = load_run(finished / "output"), batches(2)
    own = [mlp_by_hand(weights(seeded(Mlp())), *batch)[3] for batch in data]
    mean = {name: (own[0][name] + own[1][name]) / 2 for name in own[0]}
    (x0, y0), (x1, y1) = (map(array, batch) for batch in data)
    for rank in (0, 1):
        oracle.assert_table(run.stats("grad_unreduced"), own[rank], 2e-5, rank=rank)
        oracle.assert_table(run.stats("grad_reduced"), mean, 2e-5, rank=rank)
        for name, call, expected in [
            ("all_gather.input", 0, (x0, x1)[rank]),
            ("all_gather.output", 0, np.concatenate([x0, x1])),
            ("all_reduce.output", 0, x0 + x1),
            ("all_reduce.output", 1, y0 + y1),
            ("grad_reducer.output_0", 0, mean["first.weight"]),
        ]:
            oracle.assert_describes(oracle.one_row(run.stats("cc"), name, rank=rank, call=call), expected, 2e-5)


def test_the_dump_records_collectives(finished):
    for rank in range(2):
        files = Files(finished / "dump", rank=f"rank{rank}", gaps=1)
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
    (incident,) = incidents_in(finished / "dump")
    assert (incident["step"], incident["rank"], incident["name"]) == (1, 1, "Functional.log.0.forward")


if __name__ == "__main__":
    communication.init()
    record()
    dump()
