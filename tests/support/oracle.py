"""Expected values in float64 NumPy, with no code of the product's."""

import numpy as np


def as_float64(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.astype(np.float64)
    import torch  # MindSpore's tests have none, and give arrays

    tensor = tensor.detach().cpu()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        return np.abs(tensor.to(torch.complex128).resolve_conj().numpy())
    return tensor.to(torch.float64, copy=True).resolve_neg().numpy()


def summary(tensor, eps=1e-8):
    values = as_float64(tensor).ravel()
    with np.errstate(all="ignore"):
        return {
            "norm": np.sqrt(np.sum(values * values)),
            "min": values.min(),
            "max": values.max(),
            "mean": values.mean(),
            "zeros": np.mean(np.abs(values) < eps),
            "nans": np.isnan(values).sum(),
            "infs": np.isinf(values).sum(),
        }


def assert_describes(row, tensor, rtol=1e-5):
    expected = summary(tensor)
    rms = expected["norm"] / np.sqrt(np.prod(tensor.shape))
    for op, value in expected.items():
        atol = rtol * rms if op == "mean" and np.isfinite(rms) else 0
        np.testing.assert_allclose(row[op], value, rtol=rtol, atol=atol, err_msg=f"{op} of {dict(row)}")
    assert row["shape"] == str(list(tensor.shape))


def one_row(frame, name, **keys):
    rows = frame[frame.name == name]
    for key, value in keys.items():
        rows = rows[rows[key] == value]
    assert len(rows) == 1, f"{len(rows)} rows for {name} {keys}; names: {sorted(set(frame.name))}"
    return rows.iloc[0]


def assert_table(frame, expected, rtol=1e-5, **keys):
    """The rows with these keys are exactly the expected names, each with its tensor's numbers."""
    for key, value in keys.items():
        frame = frame[frame[key] == value]
    assert sorted(frame.name) == sorted(expected)
    for name, tensor in expected.items():
        assert_describes(one_row(frame, name), tensor, rtol)


def attention(scores):
    """Entropy, softmax maximum and largest logit of each head, from logits with -inf where masked."""
    scores = as_float64(scores)
    heads = []
    for head in range(scores.shape[1]):
        rows = scores[:, head].reshape(-1, scores.shape[-1])
        rows = rows[rows.max(1) > -np.inf]
        weights = np.exp(rows - rows.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        entropy = -(weights * np.log(np.where(weights > 0, weights, 1))).sum(1)
        heads.append([entropy.mean(), weights.max(1).mean(), rows.max()])
    return np.array(heads)


def assert_attention(run, name, scores, rtol=1e-4, **keys):
    expected, columns = attention(scores), ["entropy", "softmax_max", "max_logit"]
    heads = [one_row(run.stats("attention_head"), name, head=head, **keys)[columns] for head in range(len(expected))]
    np.testing.assert_allclose(np.array(heads, dtype=float), expected, rtol=rtol, atol=1e-6)
    whole = one_row(run.stats("attention_hook"), name, **keys)[columns].astype(float)
    np.testing.assert_allclose(whole, [*expected[:, :2].mean(0), expected[:, 2].max()], rtol=rtol, atol=1e-6)


def gradients(model):
    return {name: p.grad.detach().clone() for name, p in model.named_parameters() if p.grad is not None}


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
