"""The entries of PyTorch's OpInfo database that must compile, by their full names."""


def _names(plain, functional=""):
    return [*plain.split(), *(f"nn.functional.{name}" for name in functional.split())]


GROUPS = {
    "functions": _names(
        """neg positive abs sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sigmoid sin
        cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc floor ceil trunc round sign sgn
        logit nan_to_num special.ndtr frac deg2rad rad2deg"""
    ),
    "activations": _names(
        "",
        """relu relu6 hardtanh hardsigmoid hardswish threshold leaky_relu prelu elu celu selu gelu silu
        mish softplus softsign logsigmoid softshrink hardshrink tanhshrink glu""",
    ),
    "arithmetic": _names(
        """add sub rsub mul div.no_rounding_mode true_divide pow float_power fmod remainder atan2
        addcmul addcdiv lerp maximum minimum max.binary min.binary logaddexp heaviside clamp clamp_min
        clamp_max __radd__ __rsub__ __rmul__ __rdiv__ __rpow__ __rmod__ diff div.floor_rounding
        div.trunc_rounding floor_divide fmax fmin xlogy hypot"""
    ),
    "logic": _names(
        """lt le gt ge eq ne isnan isinf isposinf isneginf isfinite logical_not logical_and logical_or
        logical_xor
        bitwise_not bitwise_and bitwise_or bitwise_xor where masked_fill fill zero_ bool float double
        half bfloat16 any all"""
    ),
    "reductions": _names(
        """sum mean prod amax amin max.reduction_no_dim max.reduction_with_dim min.reduction_no_dim
        min.reduction_with_dim logsumexp var var.unbiased std std.unbiased var_mean std_mean norm
        norm.fro norm.inf linalg.vector_norm cumsum cumprod sum_to_size"""
    ),
    "indices": _names(
        """argmax argmin topk sort argsort bucketize searchsorted take_along_dim scatter scatter_add
        index_add index_copy index_fill""",
        "mse_loss binary_cross_entropy_with_logits nll_loss",
    ),
    "norms": _names(
        "softmax softmax.with_dtype log_softmax log_softmax.with_dtype",
        "softmin layer_norm rms_norm group_norm batch_norm instance_norm normalize cosine_similarity",
    ),
    "contractions": _names(
        """mm bmm mv dot matmul __rmatmul__ addmm addmm.decomposed baddbmm einsum tensordot inner outer
        kron vdot linalg.vecdot""",
        "linear bilinear scaled_dot_product_attention conv1d conv2d conv3d embedding one_hot",
    ),
    "views": _names(
        """view view_as reshape reshape_as flatten unflatten ravel squeeze squeeze.multiple unsqueeze t
        T mT transpose permute movedim expand expand_as broadcast_to broadcast_tensors select slice
        narrow split split.list_args split_with_sizes unsafe_split unsafe_chunk chunk tensor_split
        hsplit unbind diagonal unfold contiguous atleast_2d"""
    ),
    "copies": _names(
        """clone cat stack hstack vstack dstack column_stack repeat tile repeat_interleave flip fliplr
        roll __getitem__ index_select gather index_put constant_pad_nd tril triu diag_embed""",
        "pad.constant pad.reflect pad.replicate pad.circular",
    ),
}
