"""The samples of PyTorch's OpInfo database, as functions of some of their tensors."""

import itertools
import math
import random
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import optree
import torch
from torch import Tensor

KINKS = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 8.0, 20.0, 21.0, 100.0, 1000.0]
TAILS = [1e-30, 1e-20, 1e-10, 1e-4, 0.3, 0.9999, 1.0001, 5.1, 12.1, 17.1, 30.1, 88.1, 1e10, 1e20, 1e30]
_MOST_ELEMENTS = 2500
_TAKE_SIZES = ("repeat_interleave", "tensor_split")
_TAKE_INDICES = (
    *("__getitem__", "index_select", "index_put", "gather", "take_along_dim", "scatter", "scatter_add"),
    *("index_add", "index_copy", "index_fill", "nll_loss"),
)
_STATISTICS = ("mean", "var")
_UNWRAPPED = {"scaled_dot_product_attention": torch.nn.functional.scaled_dot_product_attention}  # or it seeds


class Sample(NamedTuple):
    """`function(*rows, *captures)` gives a list of tensors. A step takes `rows` from its input or state."""

    name: str
    label: str
    function: Callable[..., list[Tensor]]
    rows: list[Tensor]
    captures: list[Tensor]
    elementwise: bool


@cache
def database():
    # The import freezes `torch.backends`' flags for the whole process, unless they are put back.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")(), torch.random.fork_rng([]):
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def samples(name, dtype, count):
    """Up to `count` of the operator's own samples, and some again with extremes in place of their numbers."""
    op, chooser = database()[name], random.Random(f"{name} {dtype}")
    if dtype not in op.supported_dtypes("cpu"):
        return []
    source = op.reference_inputs if count >= 8 else op.sample_inputs
    with warnings.catch_warnings(action="ignore"):
        inputs = [s for s in itertools.islice(source("cpu", dtype, set_seed=False), 400) if _is_usable(s)]
    chosen = chooser.sample(range(len(inputs)), min(count, len(inputs)))
    found = [_sample(op, inputs[i], f"#{i}", chooser, extreme=False) for i in chosen]
    for i in chosen[: 1 + count // 4]:
        found.append(_sample(op, inputs[i], f"#{i} at extremes", chooser, extreme=True))
    return [sample for sample in found if sample and _runs(sample)]


def _is_usable(given):
    tensors = [
        t for t in optree.tree_leaves((given.input, given.args, given.kwargs)) if isinstance(t, Tensor)
    ]
    return tensors and all(
        0 < t.numel() <= _MOST_ELEMENTS and t.layout == torch.strided and not t.is_complex() for t in tensors
    )


def _runs(sample):
    """PyTorch rejects some extremes, and lacks the gradients of some forms."""
    operands = [t.clone().requires_grad_(t.is_floating_point()) for t in (*sample.rows, *sample.captures)]
    try:
        results = sample.function(*operands)
        if ends := [t.sum() for t in results if t.requires_grad]:
            sum(ends).backward()
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    return results and all(t.numel() and not t.is_complex() for t in results)


def _sample(op, given, label, chooser, extreme):
    leaves, tree = optree.tree_flatten((given.input, given.args, given.kwargs))
    tensors = [i for i, t in enumerate(leaves) if isinstance(t, Tensor)]
    name, elementwise = op.name.removeprefix("nn.functional."), _is_elementwise(op)
    constant = name in _TAKE_SIZES or (name in _TAKE_INDICES and (extreme or chooser.random() < 0.3))
    places = [i for i in tensors if i == 0 or leaves[i].is_floating_point() or not constant]
    if name in ("batch_norm", "instance_norm"):  # running statistics have no gradient
        places = [i for i in places if i == 0 or not any(leaves[i] is t for t in given.args[:2])]
        places = [
            i for i in places if not any(leaves[i] is given.kwargs.get(f"running_{k}") for k in _STATISTICS)
        ]
    places = places[::-1] if name == "embedding" else places  # the ids come from the step
    in_place = op.inplace_variant is not None and chooser.random() < 0.25 and not given.broadcasts_input
    differentiable = op.supports_inplace_autograd if in_place else op.supports_autograd
    make, change = _UNWRAPPED.get(name, op.op), op.inplace_variant
    fixed = [None if i in places else leaf for i, leaf in enumerate(leaves)]

    def function(*operands, in_place=in_place):
        # Other tensors of floats are running statistics, which must have the input's type.
        filled = [t.to(operands[0].dtype) if _is_float(t) else t for t in fixed]
        for i, t in zip(places, operands, strict=True):
            filled[i] = t if differentiable else t.detach()
        input, args, kwargs = tree.unflatten(filled)
        result = change(input.clone(), *args, **kwargs) if in_place else make(input, *args, **kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    operands = [leaves[i].detach().clone(memory_format=torch.contiguous_format) for i in places]
    if extreme and name in ("embedding", "one_hot"):
        return None
    if extreme:
        operands = _grid(operands, chooser) if elementwise else [_sprinkled(t, chooser) for t in operands]
        operands = [_tamed(t, name, given.kwargs.get("rounding_mode")) for t in operands]
    split = 1 if name == "embedding" or "conv" in name or chooser.random() < 0.5 else len(operands)
    rest = [leaf for i, leaf in enumerate(leaves) if i not in tensors]
    label += f", {split} of {[(*t.shape, t.dtype) for t in operands]} {rest} {list(given.kwargs)}"
    label = f"{op.full_name}{'_' * in_place} {label}"
    return Sample(name, label, function, operands[:split], operands[split:], elementwise)


def _tamed(t, name, rounds):
    """Without the numbers at which PyTorch's answer is an accident of its kernel."""
    if not t.is_floating_point():
        return t
    size, most = t.double().abs(), torch.finfo(t.dtype).max ** 0.5 / 4
    huge, small = t.isfinite() & (size > most), (t != 0) & (size < 1 / most)
    if name in ("add", "sub", "rsub", "addcmul", "lerp"):  # a fused multiplication cannot overflow
        return t.masked_fill(huge, 1)
    if name in ("fmod", "remainder", "__rmod__", "floor_divide") or rounds:  # its quotient overflows to NaN
        return t.masked_fill(huge | small, 1)
    if name in ("var_mean", "std_mean", "gelu"):  # at infinity, only some of its kernels give NaN
        return t.masked_fill(t.isinf(), 1)
    if name in ("group_norm", "batch_norm", "instance_norm") and t.dim() == 1:  # it scales before it centres
        return t.masked_fill(t.isinf(), 1)
    if name == "scaled_dot_product_attention":  # on the CPU it takes scores of NaN for masked ones
        return t.nan_to_num(1, 1, 1)
    return t


def _is_float(t):
    return isinstance(t, Tensor) and t.is_floating_point()


def _is_elementwise(op):
    return "Ufunc" in type(op).__name__ or op.name.removeprefix("nn.functional.") in (
        *("addcmul", "addcdiv", "lerp", "clamp", "where", "masked_fill"),
        *("gelu", "hardswish", "leaky_relu", "logsigmoid"),
    )


def extremes(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 100, 2**24, 2**24 + 1, limits.max - 1, limits.max, -limits.min]
        return torch.tensor([n for s in sizes for n in (s, -s) if limits.min <= n <= limits.max], dtype=dtype)
    limits = torch.finfo(dtype)
    sizes = torch.tensor([*KINKS, *TAILS, limits.tiny, limits.max, math.inf], dtype=torch.float64)
    return torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)


def _grid(operands, chooser):
    """All pairs of extremes. Any further operand takes them at random."""
    shaped = [t for t in operands if t.dim()] or operands[:1]
    values = [extremes(t.dtype) for t in shaped[:2]]
    pairs = torch.meshgrid(*(torch.arange(len(v)) for v in values), indexing="ij")
    grids = [v[at.flatten()] for v, at in zip(values, pairs, strict=True)]
    grids += [_sprinkled(t.new_zeros(len(grids[0])), chooser, share=1) for t in shaped[2:]]
    return [grids.pop(0) if any(t is s for s in shaped) else t for t in operands]


def _sprinkled(t, chooser, share=0.2):
    """Ties, zeros, infinities and NaN. Sums of huge numbers would overflow or not by their order."""
    values = extremes(t.dtype)
    if t.is_floating_point() and share < 1:
        values = torch.tensor([0, 0, 0, 1, 1, 2, -1, 100, -100, math.inf, -math.inf, math.nan], dtype=t.dtype)
        values, share = (values, share / 2) if chooser.random() < 0.5 else (values[:-3], share * 4)
    generator = torch.Generator().manual_seed(chooser.getrandbits(32))
    picked = values[torch.randint(len(values), t.shape, generator=generator)]
    return picked.where(torch.rand(t.shape, generator=generator) < share, t)
