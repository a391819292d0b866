# What PyTorch and MindSpore call the same thing. Each line gives one name for several.

# Classes and functions, whatever their case and underscores. With a prefix, a name holds for that prefix alone.
# Most need no line: `Tensor.__mul__`, `ops.mul`, `mint.mul` and the primitive `Mul` are one call already.
cells:
  Linear: [Dense]
  Sequential: [SequentialCell]
  Embedding: [EmbeddingExt, EmbeddingLookup]
  LayerNorm: [LayerNormExt, FusedLayerNorm]
  RMSNorm: [FusedRMSNorm]
  Dropout: [DropoutExt]
  ConvTranspose1d: [Conv1dTranspose]
  ConvTranspose2d: [Conv2dTranspose]
  ConvTranspose3d: [Conv3dTranspose]
  Hardswish: [HSwish]
  Hardsigmoid: [HSigmoid]
  Hardshrink: [HShrink]
  CrossEntropyLoss: [SoftmaxCrossEntropyWithLogits]
  L1Loss: [MAELoss]

apis:
  matmul: [linear, addmm, mm, bmm, baddbmm, BatchMatMul, BatchMatMulExt, MatMulExt]
  embedding: [index_select, Functional.gather, Primitive.Gather, EmbeddingLookup]
  gather: [gather_elements, GatherD]
  add: [AddExt, AddScalar]
  sub: [SubExt, SubScalar]
  mul: [Muls]
  div: [Divs]
  pow: [pows, PowTensorScalar]
  mean: [ReduceMean, MeanExt]
  sum: [ReduceSum, SumExt]
  amax: [ReduceMax]
  amin: [ReduceMin]
  prod: [ReduceProd]
  logsumexp: [ReduceLogSumExp]
  eq: [equal]
  ne: [not_equal]
  lt: [less]
  le: [less_equal]
  gt: [greater]
  ge: [greater_equal]
  where: [Primitive.Select, Functional.select]
  clamp: [clip_by_value]
  gelu: [GeluExt, fast_gelu, npu_fast_gelu]
  silu: [swish]
  hardswish: [HSwish]
  hardsigmoid: [HSigmoid]
  leaky_relu: [LeakyReLUExt]
  log_softmax: [LogSoftmaxExt]
  layer_norm: [LayerNormExt, native_layer_norm]
  rms_norm: [npu_rms_norm]
  batch_norm: [BatchNormExt]
  dropout: [DropoutExt]
  conv_transpose2d: [Conv2DTranspose, Conv2DBackpropInput]
  conv2d: [conv1d]  # MindSpore's Conv1d adds an axis
  max_pool2d: [MaxPool, max_pool1d]
  avg_pool2d: [AvgPool, avg_pool1d]
  cross_entropy: [SoftmaxCrossEntropyWithLogits, SparseSoftmaxCrossEntropyWithLogits]
  binary_cross_entropy_with_logits: [BCEWithLogitsLoss]
  scaled_dot_product_attention: [flash_attention_score, npu_fusion_attention]
  rotary_position_embedding: [npu_rotary_mul]
  swiglu: [npu_swiglu]

# The last word of a parameter's or buffer's name.
parameters:
  weight: [gamma, embedding_table, w]
  bias: [beta]
  running_mean: [moving_mean]
  running_var: [moving_variance]

# Children of the frameworks' own layers.
children:
  linear1: [dense1]
  linear2: [dense2]

# What MindSpore's training cells call the model that they hold.
wrappers: [network, _network, _backbone, network_with_loss]

# Kinds of optimizer state.
states:
  exp_avg: [moment1, moments1]
  exp_avg_sq: [moment2, moments2]
  momentum_buffer: [moments, accum, momentum_buf]
  square_avg: [ms]

keywords:
  eps: [epsilon]
  dim: [axis]
  keepdim: [keep_dims, keepdims]
  negative_slope: [alpha]
  training: [is_training]

# Arguments that are compared by name, for `Functional` and `MintFunctional`: the position, and the default.
arguments:
  layer_norm: {eps: [4, 1.0e-5]}
  group_norm: {eps: [4, 1.0e-5]}
  batch_norm: {training: [5, false], momentum: [6, 0.1], eps: [7, 1.0e-5]}
  instance_norm: {eps: [7, 1.0e-5]}
  gelu: {approximate: [1, none]}
  softmax: {dim: [1, null]}
  log_softmax: {dim: [1, null]}
  leaky_relu: {negative_slope: [1, null]}
  cross_entropy: {ignore_index: [null, -100], reduction: [null, mean], label_smoothing: [null, 0.0]}
