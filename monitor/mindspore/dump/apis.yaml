# The functions that a dump wraps. A group has the keys of the config's `extra_apis`. Of two groups that name one
# function of one owner, the first counts. An owner that is not imported is passed over.
version: 1

groups:
  - prefix: MintDistributed
    owner: mindspore.mint.distributed
    communicates: true
    names: &collectives [all_reduce, all_gather, "all_gather_into_*", "all_to_all*", reduce, "reduce_scatter*", broadcast,
                         gather_into_tensor, scatter_tensor, send, recv, isend, irecv, batch_isend_irecv]
  - {prefix: MintDistributed, owner: mindspore.mint.distributed, communicates: true, names: [gather, scatter]}
  - {prefix: Distributed, owner: mindspore.communication.comm_func, communicates: true, names: *collectives}
  - {prefix: Distributed, owner: mindspore.ops.communication, communicates: true, names: *collectives}
  - {prefix: Distributed, owner: mindspore.ops.communication, communicates: true, names: [gather, scatter]}
  - {prefix: Distributed, owner: mindspore.ops, communicates: true, names: *collectives}

  - prefix: Functional
    owner: mindspore.ops
    skip: &no_arithmetic [
      # They run the user's functions, whose calls are dumped instead.
      grad, value_and_grad, get_grad, vjp, jvp, vmap, jacfwd, jacrev, jet, derivative, linearize, partial, J, switch,
      switch_layer,
      # Decorators, and what only graphs need.
      "*_register", get_vm_impl_fn, constexpr, add_flags, kernel, ms_kernel, "jit_*", depend, "make_*", "scalar_[!t]*",
      "tuple_[!t]*", "list_*", "dict_*", "bool_*", "string_*", "environ_*", "*in_dict", hastype, typeof, print_,
      tensordump, mixed_precision_cast,
      # Questions.
      "is_*", isconstant, shape, shape_, shape_mul, dyn_shape, size, numel, rank, dtype, item,
      # The job's set-up.
      "*_process_group*", new_group, "get_*", barrier, "*_object", "*_object_list", set_comm_ops_inplace]
  - {prefix: Functional, owner: mindspore.ops.functional, skip: *no_arithmetic}
  - {prefix: Mint, owner: mindspore.mint, skip: *no_arithmetic}
  - {prefix: Mint.linalg, owner: mindspore.mint.linalg, skip: *no_arithmetic}
  - {prefix: Mint.special, owner: mindspore.mint.special, skip: *no_arithmetic}
  - {prefix: MintFunctional, owner: mindspore.mint.nn.functional, skip: *no_arithmetic}

  - prefix: Tensor
    owner: mindspore.Tensor
    names: &methods [
      "[!_]*", "__*add__", "__*sub__", "__*mul__", "__*div__", "__*mod__", "__*pow__", "__*and__", "__*or__", __neg__,
      __abs__, __invert__, __eq__, __ne__, __lt__, __le__, __gt__, __ge__, __getitem__, __setitem__]
    skip: &tensor_questions [
      asnumpy, numpy, item, tolist, value, dim, ndimension, nelement, numel, size, stride, element_size, "is_*", "*storage*",
      "data_*", "*hook*", "*_index_info", "set_*", "from_*", to_dlpack, "*bytes*", "assign_value*", init_data, delete_,
      flush_from_cache, "offload*", wait_pipeline, requires_grad_, retain_grad, backward, get_device, record_stream]

  # MindTorch. `torch` stands for the package under whichever name it was imported.
  - {prefix: Distributed, owner: torch.distributed, communicates: true, names: *collectives}
  - {prefix: Distributed, owner: torch.distributed, communicates: true, names: [gather, scatter]}
  - {prefix: Functional, owner: torch.nn.functional, skip: ["has_torch_function*", handle_torch_function]}
  - prefix: Torch
    owner: torch
    skip: ["is_*", "get_*", "set_*", "use_*", "are_*", "*seed*", "*_grad", inference_mode, autocast, compile, vmap, load,
           save, device, finfo, iinfo, numel, typename, result_type, promote_types, can_cast, broadcast_shapes]
  - {prefix: Tensor, owner: torch.Tensor, names: *methods, skip: *tensor_questions}

# Every other class of primitive is dumped.
skipped_primitives: [
  ProxyOp, CompileOp, Shape, DynamicShape, TensorShape, Rank, Size, DType, "IsInstance*", IsConstant, "Is*Unknown", Depend,
  Load, UpdateState, Partial, J, HookBackward, CellBackwardHook, InsertGradientOf, Print, TensorDump, DumpGradient,
  "*Summary", "Make*", "Sequence*", "Scalar[!T]*", "Tuple[!T]*", "List[!T]*", MixedPrecisionCast, Generator,
  typeof, hastype, "Is*UnKnown", IsTensorBoolCond, StringToEnum]
