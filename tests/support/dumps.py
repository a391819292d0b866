"""Checks a dump's values against torch's tensors."""

import numpy as np

from support.dump_files import Dumping, Files, tensor_values
from support.oracle import summary

__all__ = ["Dumping", "Files", "assert_value", "tensor_values"]


def assert_value(value, tensor):
    expected = summary(tensor)
    assert (value["shape"], value["dtype"]) == (list(tensor.shape), str(tensor.dtype))
    norm = expected["norm"] if tensor.dim() else expected["max"]
    found = [value[key] for key in ("Max", "Min", "Norm")]
    np.testing.assert_allclose(found, [expected["max"], expected["min"], norm], rtol=1e-5)
    spread = np.nan_to_num(expected["norm"], posinf=0) / np.sqrt(tensor.numel())
    np.testing.assert_allclose(value["Mean"], expected["mean"], rtol=1e-5, atol=1e-5 * spread)
