import copy

import numpy as np
import pytest
import torch
from support.models import Lambda, gpt2, mlp, sgd, train
from support.oracle import as_float64, assert_describes, assert_table, gradients, one_row, weights
from torch import nn

OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "AdamW": lambda p: torch.optim.AdamW(p, amsgrad=True),
    "fused AdamW": lambda p: torch.optim.AdamW(p, fused=True),
    "RMSprop": lambda p: torch.optim.RMSprop(p, centered=True),
    "Adagrad": torch.optim.Adagrad,
    "NAdam": torch.optim.NAdam,
    "Adafactor": torch.optim.Adafactor,
    "Muon": lambda p: torch.optim.Muon([weight for weight in p if weight.dim() == 2]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_parameters_updates_and_the_state_of_any_optimizer(recording, name):
    model = mlp()
    optimizer = OPTIMIZERS[name](model.parameters())
    recording.start(model, optimizer)
    history = []
    for _ in range(3):
        before = weights(model)
        train(model, optimizer)
        state = {n: copy.deepcopy(optimizer.state[p]) for n, p in model.named_parameters() if p in optimizer.state}
        history.append((before, weights(model), state))
    run = recording.finish()
    for step, (before, after, state) in enumerate(history):
        assert_table(run.stats("param_origin"), before, step=step)
        assert_table(run.stats("param_updated"), after, step=step)
        changes = {n: after[n].double() - before[n].double() for n in before}
        assert_table(run.stats("update"), changes, step=step)
        row = one_row(run.stats("update"), "0.weight", step=step)
        assert row["ratio"] == pytest.approx(float(changes["0.weight"].norm() / before["0.weight"].norm()), rel=1e-5)
        assert not row["sampled"]
        keys = {key for own in state.values() for key in own} - {"step"}
        assert keys
        for key in keys:
            assert_table(run.stats(key), {n: own[key] for n, own in state.items() if key in own}, step=step)


def test_a_large_update_is_estimated_and_marked(recording):
    model = nn.Linear(256, 1024)
    optimizer = sgd(model)
    recording.start(model, optimizer)
    before = weights(model)
    train(model, optimizer, width=256)
    updates = recording.finish().stats("update")
    change = model.weight.double() - before["weight"].double()
    assert one_row(updates, "weight")["norm"] == pytest.approx(change.norm().item(), rel=0.03)
    assert list(updates.sampled) == [1, 0]


def test_the_estimate_holds_for_an_embedding_of_which_few_rows_move(recording):
    model = nn.Embedding(10_000, 64)
    optimizer = sgd(model)
    recording.start(model, optimizer)
    model(torch.randint(10_000, (500,))).square().sum().backward()
    optimizer.step()
    assert recording.finish().stats("update").norm[0] == pytest.approx(0.05 * model.weight.grad.norm().item(), rel=0.1)


def test_an_update_that_rounds_away_is_zero_and_a_zero_weight_has_no_ratio(recording):
    model = nn.Linear(8, 4).bfloat16()
    nn.init.ones_(model.weight)
    nn.init.zeros_(model.bias)
    optimizer = sgd(model, 1e-6)
    recording.start(model, optimizer)
    model(torch.randn(5, 8).bfloat16()).sum().backward()
    optimizer.step()
    run = recording.finish()
    assert one_row(run.stats("update"), "weight")[["norm", "zeros", "ratio"]].tolist() == [0, 1, 0]
    (path,) = recording.directory.glob("*/update_*.csv")
    assert "inf," not in path.read_text()
    assert "nan," not in path.read_text()


def test_complex_parameters(recording):
    model = nn.Linear(8, 4, dtype=torch.complex64)
    optimizer = torch.optim.Adam(model.parameters())
    recording.start(model, optimizer)
    for _ in range(2):
        before = weights(model)
        optimizer.zero_grad()
        model(torch.randn(5, 8, dtype=torch.complex64)).abs().sum().backward()
        optimizer.step()
    run = recording.finish()
    assert_table(run.stats("grad_reduced"), gradients(model), step=1)
    assert_table(run.stats("update"), {n: p - before[n] for n, p in weights(model).items()}, step=1)
    largest = torch.linalg.matrix_norm(model.weight, 2).item()
    assert run.stats("linear_hook").kernel_norm[0] == pytest.approx(largest, rel=0.02)


def test_buffers(recording):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    optimizer = sgd(model)
    recording.start(model, optimizer)
    train(model, optimizer, 3)
    assert_table(recording.finish().stats("buffer"), dict(model.named_buffers()), step=2)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(("name", "key"), [("SGD", "momentum_buffer"), ("AdamW", "exp_avg")])
def test_agreement_of_the_gradient_with_the_earlier_momentum(recording, name, key, closure):
    model = nn.Sequential(nn.Linear(8, 20_000), nn.ReLU(), nn.Linear(20_000, 4))
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.param_groups[0]["lr"] = 1e-4
    recording.start(model, optimizer)
    train(model, optimizer)
    momentum = as_float64(optimizer.state[model[0].weight][key])

    def backward():
        optimizer.zero_grad()
        model(torch.randn(5, 8)).square().mean().backward()

    optimizer.step(backward if closure else backward())
    expected = (np.mean(np.sign(as_float64(model[0].weight.grad)) * np.sign(momentum)) + 1) / 2
    agreement = recording.finish().stats("mg_direction", names="0.weight")
    assert list(agreement["mean"]) == pytest.approx([1, expected], rel=1e-5)


def test_adams_update_is_what_adam_applied(recording):
    model = mlp().double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5, eps=1e-3)
    recording.start(model, optimizer, {"ur_distribution": True})
    for _ in range(3):
        before = weights(model)
        optimizer.zero_grad()
        model(torch.randn(5, 8).double()).square().mean().backward()
        optimizer.step()
    run = recording.finish()
    assert_table(run.stats("adam_update"), {n: (before[n] - p) / 0.5 for n, p in weights(model).items()}, step=2)
    state = optimizer.state[model[2].bias]
    ratio = state["exp_avg"] / (1 - 0.9**3) / (state["exp_avg_sq"] / (1 - 0.999**3)).sqrt()
    assert_describes(one_row(run.stats("adam_ratio"), "2.bias", step=2), ratio)
    assert one_row(run.histograms("adam_ratio"), "2.weight", step=0).counts.sum() == 64


def assert_spectrum(row, weight):
    singular = np.linalg.svd(as_float64(weight).reshape(len(weight), -1), compute_uv=False)
    assert row["kernel_norm"] == pytest.approx(singular[0], rel=0.01, abs=0)
    assert row["sr"] == pytest.approx(np.linalg.norm(singular / singular[0]), rel=0.01)


def test_stable_rank_of_every_kind_of_weight_matrix(recording):
    model = nn.ModuleDict(
        {"gpt": gpt2(), "conv": nn.Conv2d(6, 10, 3), "norm": nn.LayerNorm((4, 4)), "mha": nn.MultiheadAttention(8, 2)}
    )
    matrices = {
        name: module.weight.detach().clone()
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("Linear", "Conv1D", "Conv2d", "Embedding"))
    } | {"mha": model.mha.in_proj_weight}
    recording.start(model).step()
    rows = recording.finish().stats("linear_hook")
    assert sorted(rows.name) == sorted(matrices)
    for name, matrix in matrices.items():
        assert_spectrum(one_row(rows, name), matrix)


def test_stable_rank_of_hard_matrices(recording):
    def with_spectrum(values):
        left, right = (torch.linalg.qr(torch.randn(len(values), len(values))).Q for _ in range(2))
        return left * values @ right

    matrices = [torch.randn(rows, columns) for rows, columns in [(1024, 1024), (3000, 700), (2, 500), (1, 1), (9, 1)]]
    matrices += [torch.randn(300, rank) @ torch.randn(rank, 200) for rank in (1, 2, 5)]
    matrices += [torch.randn(64, 64) * factor for factor in (1e30, 1e-30)]
    matrices += [torch.eye(100), torch.ones(50, 70), torch.randn(300, 300).bfloat16(), torch.randn(90, 30).double()]
    matrices += [with_spectrum(torch.cat([torch.tensor([1.03]), torch.linspace(1, 0, 799)]))]
    matrices += [with_spectrum(torch.cat([torch.tensor([1.05]), torch.ones(499)]))]
    matrices += [torch.randn(*torch.randint(1, 200, (2,)).tolist()) for _ in range(40)]
    model = nn.ModuleList(Lambda(None, weight=nn.Parameter(matrix)) for matrix in [*matrices, torch.zeros(4, 4)])
    recording.start(model).step()
    rows = recording.finish().stats("linear_hook")
    for index, matrix in enumerate(matrices):
        assert_spectrum(rows.iloc[index], matrix)
    (path,) = recording.directory.glob("*/linear_hook_*.csv")
    assert path.read_text().endswith(".linear,0,,0,0\n")


def test_router_measures(recording):
    model = nn.Sequential(nn.Linear(8, 4, bias=False))
    hooks = {"moe_router_weight_hook": ["0:0"], "moe_router_logit_hook": ["0:0"]}
    monitor = recording.start(model, config={"recording_l2_features": True, "l2_targets": hooks})
    logits = as_float64(model(torch.randn(5, 8)))
    monitor.step()
    run = recording.finish()
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    entropy = -(shares * np.log(shares)).sum(1).mean()
    assert run.stats("moe_router_logit_hook").per_token_expert_entropy[0] == pytest.approx(entropy, rel=1e-5)
    experts = as_float64(model[0].weight)
    experts /= np.linalg.norm(experts, axis=1, keepdims=True)
    similarity = (experts @ experts.T)[np.triu_indices(4, 1)].mean()
    assert run.stats("moe_router_weight_hook").router_weight_similarity[0] == pytest.approx(similarity, abs=1e-5)


def test_lazy_modules_and_a_layer_that_is_replaced(recording):
    model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 2))
    optimizer = sgd(model)
    recording.start(model, optimizer)
    model[1] = nn.Linear(8, 3)
    train(model, optimizer, 2)
    assert_table(recording.finish().stats("grad_reduced"), gradients(model), step=1)
