"""The operators that a dump may have us call. A name that is not here is never looked up."""

from __future__ import annotations

import re

from monitor.accuracy.calls import CannotCheck


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DTYPE_BOUND = words(
    """to type type_as float double half bfloat16 cfloat cdouble int long short char byte bool astype cast _to_copy copy
    nan_to_num nextafter frexp tensor as_tensor asarray scalar_tensor new_tensor zeros ones full eye zeros_like
    ones_like full_like new_zeros new_ones new_full"""
)
"""What they return depends on the dtype by design, so their reference keeps it."""
MOVES_DEVICE = words("cpu cuda npu xpu pin_memory")
CHOOSING = words(
    """sort argsort topk max min argmax argmin median nanmedian mode kthvalue cummax cummin max_pool1d max_pool2d
    max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
    adaptive_max_pool3d_with_indices"""
)
"""They return positions, and any of several equal elements is right."""
_MOVING = words(
    """view view_as _unsafe_view reshape reshape_as permute transpose t adjoint squeeze unsqueeze flatten unflatten
    ravel expand expand_as broadcast_to broadcast_tensors contiguous detach alias clone chunk unsafe_chunk split
    unsafe_split split_with_sizes tensor_split hsplit vsplit dsplit unbind narrow select slice getitem setitem movedim
    moveaxis swapaxes swapdims unfold fold cat concat concatenate stack hstack vstack dstack column_stack row_stack
    repeat repeat_interleave tile flip fliplr flipud roll rot90 tril triu tril_indices triu_indices diag diagonal
    diag_embed diagflat block_diag meshgrid cartesian_prod combinations atleast_1d atleast_2d atleast_3d where fill
    zero fill_diagonal masked_fill masked_select masked_scatter index index_select index_put index_add index_copy
    index_fill index_reduce gather take take_along_dim put scatter scatter_add scatter_reduce select_scatter
    slice_scatter diagonal_scatter pad constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle one_hot embedding
    embedding_bag view_as_real view_as_complex real imag conj conj_physical resolve_conj resolve_neg complex nonzero
    argwhere unique unique_consecutive msort searchsorted bucketize bincount histc isin lift_fresh reversed
    sum_to_size constant"""
)
_ELEMENTWISE = words(
    """add sub subtract rsub mul multiply div divide true_divide truediv floor_divide floordiv mod remainder fmod pow
    float_power square neg negative pos positive abs absolute sign sgn signbit copysign reciprocal sqrt rsqrt exp exp2
    expm1 log log2 log10 log1p logaddexp logaddexp2 xlogy xlog1py logit expit sin cos tan asin acos atan atan2 arcsin
    arccos arctan arctan2 sinh cosh tanh asinh acosh atanh arcsinh arccosh arctanh sinc erf erfc erfcx erfinv ndtr
    ndtri log_ndtr entr lgamma gammaln digamma i0 i0e i1 i1e hypot angle polar deg2rad rad2deg ldexp floor ceil round
    trunc fix frac clamp clip clamp_min clamp_max maximum minimum fmax fmin lerp addcmul addcdiv heaviside gcd lcm
    eq ne lt le gt ge equal not_equal less less_equal greater greater_equal isclose allclose isnan isinf isfinite
    isposinf isneginf isreal and or xor invert lshift rshift logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift arange linspace logspace hann_window
    hamming_window"""
)
_REDUCING = words(
    """sum nansum mean nanmean prod var std var_mean std_mean norm vector_norm matrix_norm dist amax amin aminmax all
    any count_nonzero logsumexp cumsum cumprod logcumsumexp diff trace quantile renorm cov corrcoef trapezoid cdist
    pdist matmul mm bmm mv dot vdot vecdot inner outer ger kron cross addmm addmv addr addbmm baddbmm einsum tensordot
    multi_dot svdvals matrix_power matrix_exp inv inverse det logdet slogdet solve solve_triangular cholesky fft ifft
    rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift ifftshift stft linalg_vector_norm"""
)
LAYERS = words(
    """linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu sigmoid logsigmoid log_sigmoid hardsigmoid hardswish
    hardtanh hardshrink softshrink tanhshrink softplus softsign threshold _threshold softmax softmin log_softmax
    _softmax _safe_softmax _log_softmax layer_norm rms_norm group_norm batch_norm instance_norm local_response_norm
    native_layer_norm native_group_norm native_batch_norm normalize _weight_norm avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d lp_pool1d lp_pool2d interpolate grid_sample affine_grid
    scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu multi_head_attention_forward
    _native_multi_head_attention _transformer_encoder_layer_fwd lstm gru rnn_tanh rnn_relu lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell cosine_similarity pairwise_distance cross_entropy nll_loss nll_loss_forward mse_loss
    l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits poisson_nll_loss
    gaussian_nll_loss cosine_embedding_loss margin_ranking_loss hinge_embedding_loss soft_margin_loss
    multilabel_soft_margin_loss triplet_margin_loss ctc_loss
    grouped_mm _grouped_mm _fused_adam _fused_adamw _fused_sgd
    gelu_backward silu_backward tanh_backward sigmoid_backward threshold_backward _softmax_backward_data
    _log_softmax_backward_data"""
)
_DROPPING = words(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout native_dropout rrelu"
)
"""Random in training only, which running them shows."""
_KNOWN = DTYPE_BOUND | MOVES_DEVICE | CHOOSING | _MOVING | _ELEMENTWISE | _REDUCING | LAYERS | _DROPPING

RANDOM = "It draws random numbers."
UNWRITTEN = "It returns memory that nothing has written yet."
_REASONS = {
    RANDOM: words(
        """rand randn randint randperm rand_like randn_like randint_like random normal uniform bernoulli multinomial
        poisson binomial exponential geometric cauchy log_normal gumbel_softmax trunc_normal kaiming_uniform
        kaiming_normal xavier_uniform xavier_normal _standard_gamma _sample_dirichlet fractional_max_pool2d
        fractional_max_pool3d standard_normal npu_dropout _npu_dropout npu_dropout_gen_mask"""
    ),
    UNWRITTEN: words(
        """empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as new
        empty_with_format"""
    ),
    "It depends on a layout in memory, which a dump does not keep.": words("as_strided set"),
    "It has more than one right answer.": words("svd eig eigh eigvals qr lu lu_factor lstsq"),
}
_OPERATOR = re.compile(r"__[ri]?(add|sub|mul|truediv|div|floordiv|mod|pow|matmul|and|or|xor|[lr]shift)__|__(\w+)__")


def family(name: str) -> str:
    """`add` for `add_`, `__radd__` and `_foreach_add_`."""
    if found := _OPERATOR.fullmatch(name):
        return found[1] or found[2]
    return name.removeprefix("_foreach_").removesuffix("_")


def is_known(name: str) -> bool:
    return family(name) in _KNOWN


def unknown(prefix: str, name: str) -> CannotCheck:
    if "Distributed" in prefix or "c10d" in prefix:
        return CannotCheck("Its result depends on other ranks.")
    if prefix == "Jit":
        return CannotCheck("It is a compiled function as a whole, and no single operator.")
    reasons = (reason for reason, names in _REASONS.items() if family(name) in names)
    return CannotCheck(next(reasons, "It is no known tensor operator. --references can give it a reference."))
