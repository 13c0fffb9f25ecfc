"""Ways to write an operation, as expressions in `a` and `b`, two `[B, 4]` row values, and these tensors."""

import math

import numpy
import torch
import torch.nn.functional as F

SHAPES = {"v": [4], "w": [4, 4], "w3": [2, 2, 2], "w4": [3, 4, 4], "k": [2, 1, 3], "s": [], "table": [5, 4]}


def put(t, index, value):
    t[index] = value
    return t


def scale(t, index, factor):
    t[index] *= factor
    return t


HELPERS = {
    "put": put,
    "scale": scale,
    "pick": lambda t: t.argmax(1),
    "rows": lambda t: torch.arange(len(t)),
    "labels": lambda t: (torch.arange(len(t) * 6).view(-1, 6) ** 2 // 5) % 4,
    "outer": lambda a, b: a[:, :, None] * b[:, None],
}


class Spelt(torch.nn.Module):
    """A cell whose outputs are these expressions. `a` and `ids` are its input, and `b` is its state."""

    def __init__(self, spellings):
        super().__init__()
        tensors = {name: torch.nn.Parameter(torch.rand(shape).double()) for name, shape in SHAPES.items()}
        self.tensors = torch.nn.ParameterList(tensors.values())
        names = {"torch": torch, "F": F, "numpy": numpy, "inf": math.inf, "at": numpy.s_, **HELPERS}
        names |= tensors | {"index": torch.tensor([1, 0, 3, 1])}
        self.expressions = eval(f"lambda a, ids, b: [{', '.join(spellings)}]", names)

    @staticmethod
    def arguments(batch, steps):
        a, b = torch.rand(batch, steps, 4, dtype=torch.float64), torch.rand(batch, 4, dtype=torch.float64)
        return (a.requires_grad_(), torch.randint(4, (batch, steps, 2))), b.requires_grad_()

    def forward(self, x, b):
        return self.expressions(*x, b), (b + x[0]) / 2


UNARY = """neg negative abs absolute positive sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10
    log1p sigmoid tanh sin cos tan sinh cosh atan arctan erf floor ceil round trunc sign sgn relu logit
    nan_to_num isnan isinf isfinite logical_not clone detach"""
BINARY = """add sub subtract mul multiply div divide true_divide pow maximum minimum max min logaddexp
    lt less le less_equal gt greater ge greater_equal eq ne not_equal logical_and logical_or logical_xor
    clamp_min clamp_max"""
ACTIVATIONS = "relu relu6 hardtanh hardsigmoid hardswish leaky_relu elu celu selu silu mish"
REDUCTIONS = "sum mean prod amax amin logsumexp var std"


def _forms(names, *templates):
    found = []
    for name in names.split():
        for template in templates:
            owner = torch.special if "special" in template else F if "F." in template else torch.Tensor
            owner = torch if "torch.{}" in template else owner
            if hasattr(owner, name + "_" * ("{}_(" in template)):
                found.append(template.format(name))
    return found


def _lines(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


SPELLINGS = {
    "unary": [
        *_forms(UNARY, "torch.{}(input=a)", "a.{}()", "(a * 1).{}_()", "torch.special.{}(a)"),
        *_forms("asinh arcsinh atanh arctanh", "a.{}()", "(a.detach() * 1).{}_()"),  # in place, no gradient
    ],
    "binary": [
        *_forms(BINARY, "torch.{}(a, b)", "a.{}(v)", "torch.{}(v, a)", "(a * 1).{}_(b)"),
        *_forms("add sub mul div pow lt le gt ge eq ne clamp_min clamp_max", "a.{}(0.5)", "(a * 1).{}_(0.5)"),
        *_forms("add sub mul div pow lt eq", "a.{}(s)", "(a * 1).{}_(s)"),
    ],
    "activations": [
        *_forms(ACTIVATIONS, "F.{}(a - b)", "F.{}(a - b, inplace=True)", "F.{}_(a - b)"),
        *_lines("""
        F.gelu(a, approximate="tanh"); F.softplus(a, beta=2, threshold=1); F.softsign(a); F.tanhshrink(a)
        F.softshrink(a, 0.4); a.hardshrink(); F.logsigmoid(a); F.threshold(a, 0.5, 2); F.glu(a)
        F.prelu(a - b, v); F.threshold_(a * 1, 0.5, 2); (a - b).prelu(v[:1]); F.prelu(a, s)
        torch.special.expit(a); F.sigmoid(a)
        """),
    ],
    "arithmetic": _lines("""
        (a > b) * (v > 0.5); (a > b) + (v > 0.5); (a > b).long() + (w > 0.5)[0]; torch.maximum(a > b, v > 0.5)
        1 - a; 2 / a; 2**a; v**a; +a; -a; abs(a); a.add(b, alpha=2); torch.sub(a, other=b, alpha=0.5)
        torch.add(2, a); torch.rsub(a, b, alpha=2); a.addcmul(b, v, value=2); (a * 1).addcdiv_(b, v, value=2)
        a.lerp(b, 0.3); torch.lerp(v, a, b); (a * 1).lerp_(b, v); a.clip(0.3, 0.6); a.clamp(min=b)
        (a * 1).clamp_(max=v); a**True; a.clamp(s, s + 1); a.where(a > b, v); torch.where(a > b, 1, a)
        torch.where(a > b, 1.0, 0.0); a * True; torch.where(v > 0.5, a, b); a.masked_fill(a > b, 2)
        a.masked_fill(v > 0.5, s); (a * 1).masked_fill_(a > b, 2); (a * 1).zero_(); (a * 1).fill_(2)
        (a * 1).fill_(s); torch.fill(a, 2); (a * 1).copy_(b); (a * 1).copy_(v)
        a.detach().heaviside(b.detach()); a.logit(0.3); a.nan_to_num(1, 2, 3); a.div(b, rounding_mode=None)
        a.data; (a > b) & (a > v); (a > b) | (v > 0.5); (a > b) ^ (a > v); ~(a > b); (a > b) & True
        (a > b) | False; (a > b) ^ True; (a > b) * 2; (a > b) + (a > v); (a > b) * (a > v); 1 - (a > b).long()
        (a > b).int() * 3 - 1; (a > b).sum(1); (a > b).float().mean(1); (a > b).sum(1) / 4; (a > b) == (a > v)
        (a > b).long().sum(1) > 1; a.float(); a.to(b); a.type(torch.float32); (a > b).type_as(a); a.bool()
        a.to("cpu"); (a > b).half(); a.to(dtype=torch.float32, copy=True); a.max(other=b)
        (a > b).masked_fill(a > v, True); torch.maximum(a > b, a > v); torch.where(a > b, a > v, b > v)
        (a > b).long() / 2; (a > b).exp(); a + torch.zeros_like(a); a * a.new_ones(4)
        a + torch.full_like(a, 2); a + torch.arange(4); a.clamp(max=inf); a + torch.tensor([1.0, 2, 3, 4])
        a.masked_fill(a > b, -inf).exp(); a * numpy.float32(2); a.pow(exponent=3)
        """),
    "over features": [
        *_forms(REDUCTIONS, "a.{}(1)", "torch.{}(a, dim=-1, keepdim=True)", "a.{}(axis=1, keepdims=True)"),
        *_forms(REDUCTIONS, "a.view(-1, 2, 2).{}(1)", "a.t().{}(0)"),
        *_lines("""
        a.max(1)[0]; a.min(dim=1, keepdim=True).values; (a > b).any(1); (a > b).all(-1, True); a.any(1)
        a.var(1, False); a.var(1, correction=2); a.std(1, unbiased=False); sum(torch.var_mean(a, 1))
        sum(torch.std_mean(a, 1, False)); a.norm(dim=1); a.norm(1, 1); a.norm(inf, 1); a.norm("fro", 1)
        torch.linalg.norm(a, dim=1); (a > b).amax(1); torch.linalg.vector_norm(a, 1, 1)
        torch.linalg.norm(a.view(-1, 2, 2), dim=(1, 2)); a.softmax(1); F.softmax(a)
        a.view(-1, 2, 2).norm(dim=(1, 2)); F.softmin(a, 1); a.log_softmax(-1); torch.special.softmax(a, 1)
        a.softmax(1, torch.float32); torch.special.logsumexp(a, 1); a.cumsum(1); (a * 1).cumsum_(1)
        a.cumprod(-1); (a * 1).cumprod_(1); a.sum(1, dtype=torch.float32); F.normalize(a); F.normalize(a, 1)
        F.cosine_similarity(a, b); F.cosine_similarity(a, v[None]); F.layer_norm(a, [4], v, v)
        F.layer_norm(a, [4], bias=v); F.rms_norm(a, [4], v); torch.layer_norm(a, [4], b[:1].new_ones(4))
        F.group_norm(a, 2, v, v); F.group_norm(a.view(-1, 2, 2), 1)
        F.batch_norm(a, v.detach(), v.detach(), v, v); F.layer_norm(a.view(-1, 2, 2), [2, 2])
        (a > b).max(1)[0]; F.batch_norm(a.view(-1, 2, 2), v[:2].detach(), v[2:].detach())
        F.cosine_similarity(a[:, None], w, dim=-1); a.view(-1, 2, 2).sum((1, 2)); F.rms_norm(a, [4], eps=0.1)
        (a > b).float().cumsum(1); F.glu(a.view(-1, 2, 2), 1)
        """),
    ],
    "contractions": _lines("""
        a @ w; a.matmul(w); a.__matmul__(w); a.t().__rmatmul__(w).t(); a @ v; a.mm(w); torch.mm(a, mat2=w.t())
        a.mv(v); (w @ a.t()).t(); v @ a.t(); torch.matmul(a, other=w); torch.linalg.matmul(a, w)
        F.linear(a, w, v); F.linear(a, v); F.linear(a, w, b); F.linear(input=a, weight=w)
        torch.addmm(v, a, w); b.addmm(a, w, beta=0.5, alpha=2); (b * 1).addmm_(a, w)
        torch.addmm(b, a, w, beta=0); a[:, :, None].bmm(b[:, None]); a[:, None] @ b[:, :, None]
        a.view(-1, 2, 2) @ w3[0]; w3[0] @ a.view(-1, 2, 2)
        torch.baddbmm(a.view(-1, 2, 2), a.view(-1, 2, 2), b.view(-1, 2, 2)); (a[:, None, None] @ w4)
        (w @ a[..., None]); torch.bmm(a.view(-1, 2, 2).transpose(0, 1), w3).transpose(0, 1)
        a[:, None].bmm(w.expand(len(a), 4, 4)); (a @ w4).transpose(0, 1); F.bilinear(a, b, w4, v[:3])
        torch.inner(a, w); torch.inner(a, v); torch.outer(a[:, 0], v); torch.linalg.vecdot(a, b)
        torch.linalg.vecdot(a, v); torch.tensordot(a, w, 1); torch.tensordot(a, w4, ([1], [2]))
        torch.tensordot(a.view(-1, 2, 2), w3); torch.tensordot(w, a, ([0], [1])).t()
        torch.einsum("bi,ij->bj", a, w); torch.einsum("bi,ji", a, w); torch.einsum("bi,bi->b", a, b)
        torch.einsum("bi,bj->bij", a, b); torch.einsum("bi->b", a); torch.einsum("...i,ij->...j", a, w)
        torch.einsum("bhi,hij->bhj", a.view(-1, 2, 2), w3); torch.einsum("bi,i->bi", a, v)
        torch.einsum("bi,nij,bj->bn", a, w4, b); torch.einsum("ij,bj->bi", [w, a])
        torch.einsum("bij->bji", a.view(-1, 2, 2)); torch.einsum(a, [0, 1], w, [1, 2], [0, 2])
        torch.einsum("b i, n i j -> b j", a, w4); torch.einsum("bi,ij,jk->bk", a, w, w)
        torch.einsum("bij,bjk->bik", a.view(-1, 2, 2), b.view(-1, 2, 2)); torch.einsum("bi,nij->bjn", a, w4)
        torch.einsum("hij,bhj->bhi", w3, a.view(-1, 2, 2)); torch.einsum("bi,bj,nij->bn", a, b, w4)
        torch.einsum("bi,j->bj", a, v)
        F.scaled_dot_product_attention(a.view(-1, 2, 2), b.view(-1, 2, 2), b.view(-1, 2, 2), scale=0.3)
        F.scaled_dot_product_attention(a[:, None], w, w); torch.rnn_tanh_cell(a, b, w, w, v, v)
        torch.rnn_relu_cell(a, b, w, w); torch.gru_cell(a, b, w4.flatten(0, 1), w4.flatten(0, 1))
        sum(torch.lstm_cell(a, (a, b), w.repeat(4, 1), w.repeat(4, 1)))
        torch.lstm(a[None], [b[None]] * 2, [w.repeat(4, 1)] * 2, False, 1, 0.0, False, False, False)[0][0]
        torch.gru(a[None], b[None], [w.repeat(3, 1)] * 2, False, 1, 0.0, False, False, False)[0][0]
        torch.rnn_tanh(a[None], b[None], [w, w], False, 1, 0.0, False, False, False)[0][0]
        torch.rnn_relu(a[None], b[None], [w, w], False, 1, 0.0, False, False, False)[0][0]
        F.conv1d(a[:, None], k, v[:2], padding=1); F.conv1d(a[:, None], k, padding="same")
        F.conv1d(a[:, None], w3[:, :1], padding="same"); F.conv1d(a.view(-1, 2, 2), k, None, 2, 2, 1, 2)
        F.conv2d(a.view(-1, 1, 2, 2), w3[:, None], padding="valid")
        F.conv3d(a.view(-1, 1, 1, 2, 2), w3[None, None], padding=1)
        F.conv1d(a[:, None], w3[:, :1], dilation=2)
        """),
    "movement": _lines("""
        a[...]; torch.ops.aten.alias(a); a.unsafe_split_with_sizes([1, 3], 1)[1]
        F.pad(a.view(-1, 2, 2), (1, 1, 1, 1), "reflect"); F.pad(a.view(-1, 2, 2), (1, 1, 1, 1), "replicate")
        torch.cat([a, b], 1); torch.concat((a, b), dim=-1); torch.concatenate([a, b], axis=1)
        torch.stack([a, b], 1); torch.hstack([a, b]); torch.column_stack([a, b[:, 0]]); torch.dstack([a, b])
        torch.vstack([a.t(), b.t()]).t(); torch.cat([a, v.expand(len(a), 4)], 1); torch.cat([a, a[:, :0]], 1)
        torch.cat([a, a > b], 1); torch.stack([a, b]).sum(0); a.repeat(1, 2); a.tile(2); a.flip(1); a.fliplr()
        a.repeat_interleave(2, 1); a.roll(1, 1); a.index_select(1, index); a.repeat_interleave(index, 1)
        a.gather(1, index.expand(len(a), 4)); a[:, index]; a[:, [0, 2]]; a[:, index > 0]; a[..., None, 1::2]
        a[:, index[0]]; F.pad(a, (1, 2)); F.pad(a, (1, -1), value=2); F.pad(a, (1, 1), "reflect")
        F.pad(a, (1, 1), "replicate"); F.pad(a[:, None], (1, 1), "circular"); a.view(-1, 2, 2).tril()
        torch.diag_embed(a); (a * 1).view(-1, 2, 2).triu_(1)
        torch.ops.aten._reshape_alias(a * 1, (len(a), 2, 2), (4, 2, 1)); a.view_as(b); a.reshape_as(b)
        a.unflatten(1, (2, 2)).flatten(1); a[:, None].squeeze(1); a.T.T; a.view(-1, 2, 2).mT
        a.swapaxes(0, 1).swapdims(0, 1); a.view(-1, 2, 2).movedim(1, 2); a.t().contiguous().t()
        a.view(-1, 2, 2).diagonal(0, 1, 2); a[:, :1].expand_as(b); torch.broadcast_tensors(a[:, :1], v)[0]
        a.narrow(1, 1, 2); a.select(1, 2); a.unfold(1, 2, 1); a.chunk(2, 1)[1]; a.unsafe_chunk(2, 1)[1]
        a.split([1, 3], 1)[1]; a.unbind(1)[2]; a.tensor_split(3, 1)[1]; a.hsplit(2)[1]; a.ravel().view(-1, 4)
        (a * 1).unsqueeze_(1); (a[:, None] * 1).squeeze_(1); (a * 1).t_().t()
        (a * 1).view(-1, 2, 2).transpose_(1, 2); (a * 1).detach_(); torch.cat([a, b]).tanh()[len(a) :]
        F.pad(a.view(-1, 1, 1, 2, 2), (1, 1, 1, 1, 0, 0), "replicate")
        F.pad(a.view(-1, 1, 1, 2, 2), (1, 1, 1, 1, 0, 0), "reflect"); put(a * 1, at[:, 1], 2)
        put(a * 1, at[:, :2], b[:, 2:]); put(a * 1, at[:, [0, 2]], b[:, 2:]); put(a * 1, a > b, 2)
        put(a * 1, at[:, index > 0], 0); put(torch.zeros_like(a), at[:, 1:], b[:, 1:]); put(a * 1, at[:], v)
        put(a * 1, at[:, 0], s); put(a * 1, a[:, 0] > 0.5, 0); put(a.new_zeros(len(a), 4), at[:, 0], b[:, 0])
        put(a > b, at[:, 0], True)
        """),
    "ids": _lines("""
        F.embedding(ids, table); F.embedding(ids[:, 0], table, padding_idx=1); table[ids]; table[ids[:, 1:]]
        v[ids]; F.one_hot(ids, 5); F.one_hot(ids[:, 0], num_classes=5).double() @ table
        torch.embedding(table, ids); ids.double(); F.embedding(ids.int(), table); (ids == 1) * a[:, :2]
        ids.ne(0)[..., None] * a[:, None]; ids * a[:, :2]; ids / 2; ids.bool()
        torch.where(ids > 1, a[:, :2], 0); torch.cat([ids, a], 1); ids.exp(); a[:, :2] ** ids
        ids.flip(1) + 0.5; torch.where(ids > 1, ids, a[:, :2]); a[:, :2] < ids; F.one_hot(ids, 5).sum(1)
        ids.type_as(a); ids.logical_not(); a[:, :2].clamp(max=ids); ids.clamp(0.5, 1.5)
        ids.sum(1, dtype=a.dtype); ids.any(1); a[:, :2].maximum(ids)
        """),
    "indices": _lines("""
        b.argmax(1); b.argmin(-1, True); b.max(1)[1]; b.view(-1, 2, 2).min(1)[1]; (b > 0.5).long().argmax(1)
        b.topk(1)[1]; b.topk(3)[0]; b.view(-1, 2, 2).topk(1, 1, False)[1]; b.sort()[0]; b.argsort(1, True)
        (b * 3).long().sort(stable=True)[1]; torch.bucketize(b, v.detach().sort()[0]); pick(b) + ids[:, 0]
        torch.searchsorted(b.cumsum(1), a, right=True); pick(b) % 3; (pick(b) - 2) // 3; (pick(b) - 2).fmod(2)
        pick(b).div(-ids[:, 0] - 1, rounding_mode="trunc"); 7 % (pick(b) + 1); (b * 9 - 4).int() * 2
        (pick(b) - 2) & 3; (ids[:, 0] - 2) & (b[:, 0] > 0.5); ~pick(b); pick(b) << 2; (pick(b) - 3) >> 1
        a * torch._is_all_true(a > 0.1); a * torch._is_any_true(a > 0.9)
        torch.isin(pick(b), index); torch.isin(ids, index[:2], invert=True)
        table.take(ids * pick(b)[:, None])
        a.gather(1, labels(a)); a[rows(a), labels(a)[:, 0]]; put(a * 1, at[rows(a), labels(a)[:, 1]], b[:, 0])
        F.embedding(pick(b), table); F.embedding(b.argsort(), table, padding_idx=1); table[pick(b) - 2]
        table.index_select(0, pick(b)); v[pick(b)]; w[pick(b), ids[:, 0]]; w[:, pick(b)].T; index[pick(b)]
        w4[1, pick(b)]; w4[ids[:, 0] % 3, :, pick(b)]; w4[index[:2] % 3, b.topk(2)[1]]; F.one_hot(pick(b), 5)
        w.gather(0, pick(b)[:, None].expand(-1, 4)); w.expand(len(b), 4, 4)[rows(b), pick(b)]
        b.gather(1, ids)
        a.gather(-1, pick(b)[:, None]); a.gather(1, b.argsort()); a.take_along_dim(b.argsort(), 1)
        outer(a, b).gather(1, ids[..., None].expand(-1, -1, 4)); outer(a, b).gather(2, ids[..., None])
        a[rows(a), pick(b)]; a[rows(a)[:, None], ids]; a.T[pick(b) - 4, rows(a)]
        outer(a, b)[rows(a), ids[:, 0]]
        outer(a, b)[rows(a), :, pick(b)]; outer(a, b)[rows(a), pick(a), pick(b)]; (a > b).gather(1, ids)
        (v * torch.ones_like(a).cumsum(0))[rows(a), pick(b)]; a.scatter(1, pick(b)[:, None], b[:, :1])
        a.scatter(1, ids, 2.0); torch.zeros_like(a).scatter_(1, pick(b)[:, None], 1)
        a.scatter_add(1, ids, b[:, 2:])
        a.scatter(1, b.argsort(), b); a.new_zeros(len(a), 4).scatter_add_(1, ids.repeat(1, 4), b.repeat(1, 2))
        a.index_add(1, index, b, alpha=2); a.index_copy(1, index[:3], b[:, :3]); a.index_fill(1, index, s)
        put(a * 1, at[rows(a), pick(b)], b[:, 0]); put(a * 1, at[rows(a)[:, None], ids], 0.0)
        put(outer(a, b), at[rows(a), pick(b)], a); put(outer(a, b), at[rows(a), :, pick(b)], v)
        a.index_put((rows(a)[:, None], ids), b[:, :2], True); put(a > b, at[rows(a), pick(b)], True)
        F.cross_entropy(a, pick(b), reduction="none", ignore_index=1); F.mse_loss(a, b, reduction="none")
        F.binary_cross_entropy_with_logits(a, b, v.detach(), reduction="none")
        """),
    "selections": _lines("""
        put(a * 1, a > b, b[a > b]); put(a * 1, m := a[:, 0] > b[:, 0], b[m]); scale(a * 1, a > b, s)
        scale(a * 1, a[:, 0] > 0.5, v); put(a * 1, a[:, 0] > b[:, 0], v); put(a * 1, a > b, s)
        put(a * 1, a > b, s * (a - b)[a > b].log())
        put(a * 1, m := b[:, 1] > 0.5, F.linear(a[m], w, v).tanh())
        put(a * 1, m := a[:, 0] > 0.3, torch.cat([a[m], b[m]], 1)[:, 2:6].softmax(-1) @ w)
        scale(a * 1, a > 2, 3)
        put(torch.stack([a, b]), at[:, a[:, 0] > 0.5], v)[1]
        put(a * 1, m := a[:, 0] > 0.3, F.layer_norm(b[m], [4], v)); a.index_put((a > b,), b[a > b], True)
        put(a * 1, m := rows(a) == 0 * ids[:, 0], b[m]); put(outer(a, b), m := a > b, a[m][:, None] * v)
        put(a * 1, m := a[:, 0] > 0.5, v.expand(len(a), 4)[m]); put(ids * 1, ids > 1, ids[ids > 1] - 2)
        """),
    "draws": _lines("""
        F.dropout(a, 0.0); F.dropout(a, 0.5, False); F.dropout(a, 1.0); F.dropout(a, 0.5) >= 0
        torch.dropout(a, 0.5, True) >= 0; F.dropout(a * 1, 0.5, inplace=True) >= 0; torch.rand_like(a) < 1
        torch.rand(len(a), 4) < 1; torch.randn_like(a) < 99; torch.randn(a.shape, dtype=a.dtype) < 99
        torch.normal(a, 0.0); torch.normal(a, b) < 99; torch.normal(0.0, b) < 99
        torch.normal(2.0, 0.0, a.shape); torch.bernoulli(a * 0 + 1); torch.bernoulli(a.detach(), 1.0)
        a.bernoulli() < 2; torch.native_dropout(a, 0.5, True)[0] >= 0; torch.empty_like(a).bernoulli_(1.0)
        torch.empty_like(a).bernoulli_(b * 0); (a * 1).uniform_(2, 3) >= 2; a.new_empty(a.shape).normal_(2, 0)
        torch.bernoulli(torch.full_like(a, 1)); torch.dropout_(a * 1, 0.5, True) >= 0
        torch.empty_like(a).exponential_(2) > 0; torch.randint(2, 3, a.shape); torch.randint_like(a, 1)
        torch.randint(5, (len(a),)) < 5; torch.empty_like(ids).random_(-3, -2); torch.randint_like(ids, 4, 5)
        torch.multinomial(F.one_hot(pick(b), 4) * a, 1); (F.one_hot(pick(b), 4) * a).multinomial(3, True)
        """),
}
