"""Two workers under msrun, on loopback. The file is also their script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import communication, mint, nn, ops
from support import oracle
from support.ms_jobs import Mlp, array, batches, mlp_by_hand, seeded, weights

from dumps_to_tb import load_run
from monitor import InputError, TrainerMon


def work():
    communication.init()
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
        mint.distributed.all_reduce(x * 1)
        mint.distributed.all_reduce(y * 1, async_op=True).wait()
        opt(ops.clip_by_global_norm(reducer(gradients), 0.01))


@pytest.mark.slow
def test_gradients_and_collectives_of_two_workers(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    tests, binaries = Path(__file__).parents[1], Path(sys.executable).parent
    environment = {
        "PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}",
        "PATH": f"{binaries}{os.pathsep}{os.environ['PATH']}",
    }
    options = [
        "--worker_num=2",
        "--local_worker_num=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
        "--join=True",
    ]
    done = subprocess.run(
        [binaries / "msrun", *options, __file__],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        timeout=600,
    )
    assert done.returncode == 0, (tmp_path / "worker_0.log").read_text()[-3000:]
    run, data = load_run(tmp_path / "output"), batches(2)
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


if __name__ == "__main__":
    work()
