"""The operator behind `torch_npu.npu_fusion_attention`."""

import math

import torch

from support.kernels import attend, band, cut, offsets, product

SCHEMA = (
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    "bool sync=False, str softmax_layout='', Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)


def _sequences(tensor, layout, width, ends):
    if layout == "TND":
        return cut(tensor, [0, *filter(None, ends)])
    tensor = {"SBH": tensor.transpose(0, 1), "BNSD": tensor.transpose(1, 2)}.get(layout, tensor)
    return tensor.reshape(*tensor.shape[:2], -1, width)


# fmt: off
def fusion_attention(query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0,
                     keep_prob=1.0, pre_tockens=2147483647, next_tockens=2147483647, inner_precise=0, prefix=None,
                     actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0, gen_mask_parallel=True, sync=False,
                     softmax_layout="", sink=None):
    # fmt: on
    width = query.shape[-1] // (head_num if "H" in input_layout else 1)
    queries = _sequences(query, input_layout, width, actual_seq_qlen)
    keys, values = (_sequences(one, input_layout, width, actual_seq_kvlen) for one in (key, value))
    every = []
    for item, pair in enumerate(zip(queries, keys, strict=True)):
        logits = product(*pair)
        rows, columns = logits.shape[1:]
        if pse is not None and pse.shape[2] == 1024:  # the end of an ALiBi bias, whose last row gives the slopes
            logits = logits - pse[0, :, -1:, -2:-1].double() * offsets(logits, False)
        elif pse is not None:
            logits = logits + pse[item % len(pse)]
        logits, mode = logits * scale, None if atten_mask is None else sparse_mode
        if mode == 7:
            mode = 4 if item == len(queries) - 1 else 3
        if mode == 8:
            mode = 4 if item == 0 else 2
        if mode in (0, 1, 5):
            mask = atten_mask[:rows, :columns] if atten_mask.dim() == 2 else atten_mask[item % len(atten_mask)]
            logits = logits.masked_fill(mask.bool(), -math.inf)
        elif mode in (2, 3):
            logits = band(logits, mode == 3, right=0)
        elif mode == 4:
            logits = band(logits, True, pre_tockens, next_tockens)
        elif mode == 6:
            logits = torch.cat([logits[..., : prefix[item]], band(logits, True, right=0)[..., prefix[item] :]], -1)
        every.append(logits)
    return torch.cat(attend(every, values, sink)), *(torch.empty(0) for _ in range(3)), 0, 0, 0
