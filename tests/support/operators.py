"""Correct calls of many kinds of operator, each with its backward."""

import torch
from torch import nn
from torch.nn import functional as F


def _assigned(x, index, value):
    x = x * 1
    x[index] = value
    return x


def _with_out(a, b):
    return torch.add(a.detach(), b.detach(), alpha=0.3, out=torch.empty_like(a))


def cases(r, n, dtype):
    """`r` makes a random tensor that needs a gradient. `n` is the length of the sums."""
    ids = torch.randint(4, (n,))
    causal = torch.full((n, n), torch.finfo(dtype).min, dtype=dtype).triu(1)
    x = r(6, n)
    return {
        "products": lambda: [r(5, n) @ r(n, 7), r(2, 3, 4, n) @ r(n, 4), r(n) @ r(n), r(4, n).abs() @ r(n).abs()],
        "linear": lambda: [F.linear(r(2, 4, n), r(n, n), r(n)), F.linear(r(4, 2, n).transpose(0, 1), r(n, n), r(n))],
        "scaled products": lambda: torch.baddbmm(r(2, 4, 4), r(2, 4, n), r(2, n, 4), beta=0.3, alpha=0.17),
        "one tensor twice": lambda: [x * x, torch.einsum("ij,kj->ik", x, x), x - x, torch.cat([x, x])],
        "arithmetic": lambda: [
            x + 0.1,
            1 - x,
            x / 3,
            2 / x,
            x * r(n),
            x - r(6, 1),
            x / r(6, n),
            x % 0.7,
            x.detach() // 0.3,
        ],
        "powers": lambda: [x**3, x.abs() ** 0.3, 1.7**x, x.abs().rsqrt(), (8 * x).exp(), x.abs().log(), x.expm1()],
        "functions": lambda: [
            f(3 * x) for f in (torch.sin, torch.tan, torch.tanh, torch.erf, torch.lgamma, torch.acos)
        ],
        "activations": lambda: [
            f(4 * x) for f in (F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.logsigmoid, F.glu, F.sigmoid)
        ],
        "tanh gelu": lambda: [F.gelu(4 * x, approximate="tanh"), F.gelu(x / 50), F.gelu(x - 7)],
        "pieces": lambda: [x.clamp(-0.1, 0.3), F.leaky_relu(x, 0.2), F.prelu(x, r(1)), torch.where(x > 0.1, x, 0.3)],
        "softmax": lambda: [(20 * x).softmax(-1), x.softmax(0), (30 * x).log_softmax(1), x.softmax(1, torch.float32)],
        "sums": lambda: [x.sum(), (x + 5).mean(1), r(n, 3, n).sum((0, 2)), x.cumsum(1), x.logsumexp(1), x.prod(0)],
        "spreads": lambda: [(x + 30).var(1), x.std(), x.norm(dim=1), torch.linalg.norm(x), F.normalize(x)],
        "choices": lambda: [x.max(1)[0], x.round().topk(3)[0], x.sort()[0], x.amax(), x.argmax(0), x.median(1)[0]],
        "norms": lambda: [F.layer_norm(r(n, n) + 9, [n], bias=r(n), weight=r(n)), F.rms_norm(x / 1e3, [n], r(n))],
        "batch norms": lambda: [
            F.batch_norm(r(n, 3, 5) + 4, r(3).detach(), r(3).detach().abs(), r(3), r(3), training=True),
            F.batch_norm(r(n, 3), r(3).detach(), r(3).detach().abs(), r(3), r(3)),
            F.group_norm(r(2, 4, n) + 2, 2, r(4), r(4)),
            F.instance_norm(r(2, 4, n)),
        ],
        "convolutions": lambda: [
            F.conv1d(r(n, 4, 9), r(4, 1, 3), r(4), groups=4),
            F.conv2d(r(4, n, 8, 8), r(3, n, 3, 3), r(3), padding="same", dilation=2),
            F.conv_transpose2d(r(2, 4, 6, 6), r(4, 3, 5, 5), r(3), stride=2),
            F.conv3d(r(2, 3, 5, 5, 5), r(2, 3, 3, 3, 3)),
        ],
        "images": lambda: [
            f(r(2, 3, 12, 12))
            for f in (
                *(nn.MaxPool2d(3, 1), nn.AvgPool2d(3, 1), nn.AdaptiveAvgPool2d(5), nn.Unfold(3), nn.ReflectionPad2d(2)),
                *(nn.Upsample(scale_factor=2.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
            )
        ],
        "attention": lambda: [
            F.scaled_dot_product_attention(r(2, 2, n, 16), r(2, 2, n, 16), r(2, 2, n, 16), is_causal=True),
            F.scaled_dot_product_attention(3 * r(1, 4, n, 8), r(1, 2, n, 8), r(1, 2, n, 8), causal, enable_gqa=True),
            F.scaled_dot_product_attention(x[None], x[None], x[None]),
        ],
        "layers": lambda: [
            nn.MultiheadAttention(n, 2, dtype=dtype)(x, x, x)[0],
            nn.LSTM(n, 8, dtype=dtype)(r(5, 2, n))[0],
            nn.LSTMCell(n, 8, dtype=dtype)(x)[0],
            nn.GRU(n, 8, dtype=dtype)(r(5, 2, n))[0],
        ],
        "losses": lambda: [
            F.ctc_loss(r(9, 2, 4).float().log_softmax(2), 1 + ids[:6].view(2, 3) % 3, (9, 8), (3, 2)),
            F.cross_entropy(9 * r(n, n), ids, ignore_index=1, label_smoothing=0.1),
            F.cross_entropy(40 * F.one_hot(ids) + r(n, int(ids.max()) + 1), ids, reduction="none"),
            F.nll_loss(r(n, 4), ids),
            F.binary_cross_entropy_with_logits(9 * x, r(6, n).sigmoid()),
            F.binary_cross_entropy((9 * x).sigmoid(), r(6, n).sigmoid().detach()),
            *(f(x, r(6, n)) for f in (F.mse_loss, F.smooth_l1_loss, F.cosine_similarity)),
        ],
        "lookups": lambda: [F.embedding(ids, r(4, 8)), x[ids], x.gather(1, ids[None]), x.index_select(0, ids)],
        "scatters": lambda: [r(4, 3).index_add(0, ids, r(n, 3)), r(4).scatter_add(0, ids, r(n)), ids.bincount()],
        "indexing": lambda: [x[0, 1], x[[0, 1]], x[..., None, 1::2], x[x > 0], x[:, [2, 0]], x[ids, ids]],
        "assigning": lambda: [_assigned(x, (slice(1, 3), 0), r(2)), _assigned(x, x > 0, 0.1), _assigned(x, 2, r(n))],
        "in place": lambda: [(x * 1).mul_(r(n)), (x * 1).relu_(), (x * 1).t().add_(r(n, 6)), _with_out(x, r(n))],
        "optimizer": lambda: [(x * 1).lerp_(r(6, n), 0.1), (x * 1).addcdiv_(r(n), r(n), value=-1e-3)],
        "nested": lambda: [*torch._foreach_add([x, r(3)], [r(n), r(3)]), torch.stack(x.chunk(2)), x.split([2, 4])[1]],
        "shapes": lambda: [r(1, 3).expand(n, 3), x.repeat(3, 2), x.repeat_interleave(3, 0), F.pad(x, (1, 2)), x.tril()],
        "dtypes": lambda: [x.half(), x.to(torch.bfloat16), x.double(), x.long(), x.type_as(ids), x.view(torch.int16)],
        "makers": lambda: [torch.arange(0, 9, 0.1), torch.linspace(0, 1, n, dtype=dtype), torch.full_like(x, 0.1)],
        "integers": lambda: [ids * 2**60 + 1, ids.cumsum(0), ids / 3, (ids > 1) & ~(ids == 3), ids.unique()],
        "complex": lambda: torch.view_as_real(torch.fft.rfft(x.float()) * torch.polar(*r(2, 6, 1).float())),
        "no dropout": lambda: [F.dropout(x, 0.5, training=False) * 2, F.dropout(x, 0.0) * 2],
    }


def run_all(precision, length=24, seed=0, on_refusal=None):
    torch.manual_seed(seed)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    for name, case in cases(lambda *shape: torch.randn(shape, dtype=dtype, requires_grad=True), length, dtype).items():
        try:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                results = case()
            results = [one for one in (results if isinstance(results, list) else [results]) if one.requires_grad]
            torch.autograd.backward(results, [torch.randn_like(one) for one in results])
        except RuntimeError as error:
            if on_refusal is None:
                raise
            on_refusal(name, str(error)[:100])
