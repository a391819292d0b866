import io
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from monitor.messages import InputError
from monitor.records.tensor_file import read_tensor

WIDE = ["float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "uint16", "bool", "complex64"]
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


def saved(tmp_path, value, **options):
    torch.save(value, tmp_path / "tensor.pt", **options)
    return tmp_path / "tensor.pt"


def repacked(path, change):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


@pytest.mark.parametrize("dtype", WIDE)
def test_views_come_back_as_torch_sees_them(tmp_path, dtype):
    whole = (torch.arange(60).reshape(3, 4, 5) % 7).to(getattr(torch, dtype))
    for view in (whole, whole.permute(2, 0, 1), whole[1:, ::2, 3], whole[2, 1, 1], whole[:0], whole[1].expand(2, 4, 5)):
        np.testing.assert_array_equal(read_tensor(saved(tmp_path, view)), view.numpy(), strict=True)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_of_a_dtype_that_numpy_lacks(tmp_path, dtype):
    codes = torch.arange(2**16).to(torch.int16) if dtype == "bfloat16" else torch.arange(256).to(torch.uint8)
    values = codes.view(getattr(torch, dtype))
    for tensor in (values, values[100]):
        np.testing.assert_array_equal(read_tensor(saved(tmp_path, tensor)), tensor.float().numpy(), strict=True)


def test_parameters_attributes_and_lazy_conjugates(tmp_path):
    values = torch.tensor([1 + 2j, 3 - 4j])
    marked, marked_parameter = values.clone(), torch.nn.Parameter(values.clone())
    marked.note = marked_parameter.note = "kept by Megatron"
    for tensor in (torch.nn.Parameter(values), marked, marked_parameter, values.conj()):
        assert read_tensor(saved(tmp_path, tensor)).tolist() == tensor.tolist()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_file_runs(tmp_path):
    code = Touches(tmp_path / "ran")
    np.save(tmp_path / "objects.npy", np.array([code]))
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(code))
    for path in (saved(tmp_path, code), tmp_path / "objects.npy", tmp_path / "bare.pt"):
        with pytest.raises(InputError, match=path.name):
            read_tensor(path)
    assert not code.path.exists()


def test_a_tensor_cannot_reach_beyond_its_data(tmp_path):
    path = repacked(saved(tmp_path, torch.ones(100)), lambda name, data: data[:40] if name.endswith("/0") else data)
    with pytest.raises(InputError, match=r"tensor\.pt"):
        read_tensor(path)
    with pytest.raises(InputError, match="larger than the limit"):
        read_tensor(saved(tmp_path, torch.ones(1).expand(2**20, 2**20)))
    with pytest.raises(InputError, match="other than one tensor"):
        read_tensor(saved(tmp_path, {"weight": torch.ones(1)}))


def test_a_damaged_pickle_gives_an_array_or_a_clear_error(tmp_path):
    generator, refused = random.Random(0), 0

    def damaged(name, data):
        at = generator.randrange(len(data))
        return data[:at] + generator.randbytes(1) + data[at + 1 :] if name.endswith(".pkl") else data

    for _ in range(300):
        try:
            assert isinstance(read_tensor(repacked(saved(tmp_path, torch.ones(3, 4)), damaged)), np.ndarray)
        except InputError as error:
            assert "tensor.pt" in str(error)
            refused += 1
    assert refused > 200


def test_npy_files(tmp_path):
    for array in (np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.array(True), np.zeros((0, 3), np.float16)):
        np.save(tmp_path / "tensor.npy", array)
        np.testing.assert_array_equal(read_tensor(tmp_path / "tensor.npy"), array, strict=True)


@pytest.mark.slow
def test_no_framework_is_loaded(samples):
    code = (
        "import sys; from dumps_to_tb import load_dump;"
        "assert load_dump(sys.argv[1]).tensor('Functional.linear.0.forward', 'output.0').shape == (4, 16);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, samples / "dump-tensor-L1"], check=True)
