"""A language model as one of the two ONNX graphs that sherpa-onnx loads."""

import json
import math
import os
from pathlib import Path
from typing import Any

import onnx
import optree
import torch
from torch import Tensor

from ...onnx.graph import Graph
from ...onnx.recurrence import Recurrence
from ...onnx.writing import TOLERANCE, Case, as_exported, check_target, write
from .. import file_names
from ..data.tokenizer import Tokenizer
from ..model import Network
from .tokenizer_rules import tokenizer_rules


@torch.no_grad()
def export(
    network: Network,
    tokenizer: Tokenizer,
    path: str | os.PathLike[str],
    *,
    stateful: bool = False,
    int8: bool = False,
    overwrite: bool = False,
    tolerance: float = TOLERANCE,
) -> float:
    _check_outside_model(Path(path))
    path = check_target(path, overwrite)
    network, eos = as_exported(network), tokenizer.eos_id
    network.rnn_mode = "basic"  # the plain loop defines what is right
    form = (_Stateful if stateful else _Sentences)(network, eos, int8)
    g = Graph()
    form.build(g)
    metadata = {
        "model_type": "rnnlm",
        "version": 1,
        "comment": "No neural cache, and no charge for an unknown token's spelling. "
        "Otherwise the scores are those of `cellfuse score --no-cache`.",
        "sos_id": eos,
        "eos_id": eos,
        "vocab_size": len(tokenizer),
        "num_layers": network.config.num_layers,
        "hidden_size": _Stateful(network, eos, int8).width,
        "tokens": json.dumps(tokenizer.tokens),
        "tokenizer": json.dumps(tokenizer_rules(tokenizer)),
    }
    cases = [form.case(form.sample(*shape)) for shape in ((5, 10), (1, 2))]
    return write(g.finish(metadata), path, cases, int8, tolerance)


def _check_outside_model(path: Path) -> None:
    for place in (path, path.resolve()):
        if file_names.is_reserved(place):
            raise FileExistsError(
                f"{place} is the name of a model's own file, which an export never replaces. "
                f"Choose another, such as {place.with_name('model.onnx')}."
            )


class _Form:
    def __init__(self, network: Network, eos: int, int8: bool) -> None:
        self.network, self.eos, self.int8 = network, eos, int8
        self.restarts = network.config.context == "sentence"  # from a zero state, at every <eos>

    def run(self, ids: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """What the graph is checked against."""
        return self.network(ids, state, reset=(ids == self.eos) & self.restarts)

    def features(self, g: Graph, ids: str, recurrence: Recurrence, state: Any) -> tuple[str, Any]:
        network = self.network
        if network.embedding is None:
            x = g("OneHot", ids, network.vocab_size, [0.0, 1.0])
        else:
            x = g("Gather", network.embedding, ids)
        return recurrence.run(network.cell, x, state, network.embed(torch.tensor([0, 1, 0])))

    def log_probs(self, g: Graph, features: str) -> str:
        weight = self.network.output_weight
        # A tied embedding is stored once, but the quantiser needs a matrix of its own.
        shared = self.network.config.tie_embeddings and not self.int8
        product = g("MatMul", features, g("Transpose", weight) if shared else weight.T)
        logits = g("Add", product, self.network.output_bias)
        if (temperature := self.network.config.softmax_temperature) != 1:
            logits = g("Div", logits, float(temperature))
        return g("LogSoftmax", logits, axis=-1)

    def expected(self, features: Tensor) -> Tensor:
        logits = features @ self.network.output_weight.T + self.network.output_bias
        return (logits / self.network.config.softmax_temperature).log_softmax(-1)

    def sample(self, rows: int, length: int) -> Tensor:
        """The model's own text: random tokens would drive it into states that it is never in."""
        ids, state, random = [torch.full((rows, 1), self.eos)], None, torch.Generator().manual_seed(0)
        for _ in range(length):
            features, state = self.run(ids[-1].T, state)
            ids.append(torch.multinomial(self.expected(features[0]).exp(), 1, generator=random))
        return torch.cat(ids[1:], 1)


class _Sentences(_Form):
    """x [N, L] without markers, x_lens [N] -> nll [N], from <eos> to <eos>."""

    def build(self, g: Graph) -> None:
        x, lengths = g.input("x", torch.int64, ["N", "L"]), g.input("x_lens", torch.int64, ["N"])
        steps = g("Range", 0, g("Add", g("Gather", g("Shape", x), 1), 1), 1)
        live = g("LessOrEqual", steps, g("Unsqueeze", lengths, [1]))  # [N, L + 1]
        # Whatever the padding holds becomes <eos>, which also closes each sentence.
        ids = g("Where", live, g("Pad", x, [0, 1, 0, 0], self.eos), self.eos)
        targets = g("Pad", g("Slice", ids, [1], [2**31], [1]), [0, 0, 0, 1], self.eos)
        places = g("Transpose", g("NonZero", live))  # of all M real tokens, row by row
        ids, targets = g("GatherND", ids, places), g("GatherND", targets, places)

        starts = g("Equal", g("Gather", places, 1, axis=1), 0)
        if self.restarts:
            starts = g("Or", starts, g("Equal", ids, self.eos))
        log_probs = self.log_probs(g, self._features_of_runs(g, ids, starts))
        picked = g("Squeeze", g("GatherElements", log_probs, g("Unsqueeze", targets, [1]), axis=1), [1])
        if not self.network.config.line_ends:
            picked = g("Where", g("Equal", targets, self.eos), 0.0, picked)
        table = g("ScatterND", g("ConstantOfShape", g("Shape", live)), places, picked)
        g.output("nll", g("Neg", g("ReduceSum", table, [1], keepdims=0)), torch.float32, ["N"])

    def _features_of_runs(self, g: Graph, ids: str, starts: str) -> str:
        """[M] tokens to [M, H]. Each of `starts` begins a run from a zero state, in a row of its own."""
        count = g("Shape", ids)
        firsts = g("Squeeze", g("NonZero", starts), [0])
        lengths = g("Sub", g("Concat", g("Slice", firsts, [1], [2**31]), count, axis=0), firsts)
        run = g("Sub", g("CumSum", g("Cast", starts, to=onnx.TensorProto.INT64), 0), 1)
        step = g("Sub", g("Range", 0, g("Squeeze", count), 1), g("Gather", firsts, run))
        places = g("Concat", g("Unsqueeze", step, [1]), g("Unsqueeze", run, [1]), axis=1)
        rows, longest = g("Shape", firsts), g("ReduceMax", lengths)
        table = g("ScatterND", g("Expand", self.eos, g("Concat", longest, rows, axis=0)), places, ids)
        zero = optree.tree_map(
            lambda t: g("Expand", t, g("Concat", rows, [1] * (t.dim() - 1), axis=0) if t.dim() > 1 else rows),
            self.network.zero_state(1),
        )
        features, _ = self.features(g, table, Recurrence(g, lengths, g("Squeeze", longest)), zero)
        return g("GatherND", features, places)

    def case(self, x: Tensor) -> Case:
        lengths, nll = (x.shape[1] - 3 * torch.arange(len(x))).clamp(min=0), []
        for row, length in zip(x.tolist(), lengths.tolist(), strict=True):
            ids = torch.tensor([self.eos, *row[:length], self.eos])[:, None]
            picked = self.expected(self.run(ids[:-1])[0][:, 0]).gather(1, ids[1:])
            nll.append(-picked[: length + self.network.config.line_ends].sum())
        return Case([x, lengths], [torch.stack(nll)])


class _Stateful(_Form):
    """x [N, L], h0 and c0 [layers, N, width] -> log_probs [N, V] after the last token, next_h0, next_c0.

    An LSTM's h0 and c0 are PyTorch's. Any other state is fitted to that form: its output part goes in h0 and
    the rest side by side in c0, less the cell's `zero_state`, since callers start from zeros.
    """

    def __init__(self, network: Network, eos: int, int8: bool) -> None:
        super().__init__(network, eos, int8)
        zero = network.zero_state(1)
        self.leaves, self.layout = optree.tree_flatten(zero)
        self.slots: list[list[int]] = []  # for each layer's h and then its c, the numbers of their leaves
        numbered: Any = self.layout.unflatten(range(len(self.leaves)))
        for layer in numbered:
            numbers = optree.tree_leaves(layer)
            h = layer.h if isinstance(getattr(layer, "h", None), int) else numbers[0]
            self.slots += [[h], [number for number in numbers if number != h]]
        self.width = max(sum(self.leaves[number].numel() for number in slot) for slot in self.slots)

    def build(self, g: Graph) -> None:
        layers, vocab = len(self.slots) // 2, self.network.vocab_size
        ids = g.input("x", torch.int64, ["N", "L"])
        shape: Any = [layers, "N", self.width]
        given = [g.input(name, torch.float32, shape) for name in ("h0", "c0")]
        rows, steps = g("Shape", ids, end=1), g("Gather", g("Shape", ids), 1)
        lengths = g("Expand", g.sizes["L"], rows)
        if self.restarts:  # only what follows a row's last <eos> counts, so that is moved to the front
            columns = g("Range", 0, steps, 1)
            marks = g("And", g("Equal", ids, self.eos), g("Less", columns, g.sizes["L"]))
            last = g("ReduceMax", g("Where", marks, columns, -1), [1])  # [N, 1]
            given = [g("Where", g("Less", last, 0), value, 0.0) for value in given]
            skipped = g("Max", last, 0)
            ids = g("GatherElements", ids, g("Mod", g("Add", columns, skipped), steps), axis=1)
            lengths = g("Sub", lengths, g("Squeeze", skipped, [1]))

        state, spare = {}, []  # a row's columns beyond its parts pass through unchanged
        for place, slot in enumerate(self.slots):
            sizes = [self.leaves[number].numel() for number in slot]
            layer, h_or_c = divmod(place, 2)
            row = g("Gather", given[h_or_c], layer)
            *parts, rest = g.many(len(slot) + 1, "Split", row, [*sizes, self.width - sum(sizes)], axis=1)
            spare.append(rest)
            for number, part in zip(slot, parts, strict=True):
                zero = self.leaves[number]
                part = g("Reshape", part, [-1, *zero.shape[1:]])
                state[number] = g("Add", part, zero) if zero.any() else part

        start = self.layout.unflatten(map(state.get, sorted(state)))
        features, end = self.features(g, g("Transpose", ids), Recurrence(g, lengths, steps), start)
        newest = g("Unsqueeze", g("Sub", lengths, 1), [1])
        features = g("GatherND", g("Transpose", features, perm=[1, 0, 2]), newest, batch_dims=1)
        # After no token, the prediction is the one that the state holds, if it does.
        held = state[self.slots[-2][0]] if self._state_holds_output() else math.nan
        features = g("Where", g("Less", newest, 0), held, features)
        g.output("log_probs", self.log_probs(g, features), torch.float32, ["N", vocab])

        parts = [
            g("Flatten", g("Sub", part, zero) if zero.any() else part)
            for part, zero in zip(optree.tree_leaves(end), self.leaves, strict=True)
        ]
        packed = [
            g("Unsqueeze", g("Concat", *(parts[number] for number in slot), rest, axis=1), [0])
            for slot, rest in zip(self.slots, spare, strict=True)
        ]
        g.output("next_h0", g("Concat", *packed[::2], axis=0), torch.float32, shape)
        g.output("next_c0", g("Concat", *packed[1::2], axis=0), torch.float32, shape)

    def _state_holds_output(self) -> bool:
        features, state = self.run(self.sample(2, 3).T)
        return torch.equal(features[-1], optree.tree_leaves(state)[self.slots[-2][0]])

    def case(self, text: Tensor) -> Case:
        earlier, x = text.chunk(2, 1)
        _, before = self.run(earlier.T)
        features, after = self.run(x.T, before)
        return Case([x, *self._packed(before)], [self.expected(features[-1]), *self._packed(after)])

    def _packed(self, state: Any) -> tuple[Tensor, Tensor]:
        parts = [
            (t - zero).reshape(len(t), -1)
            for t, zero in zip(optree.tree_leaves(state), self.leaves, strict=True)
        ]
        spare = torch.zeros(len(parts[0]), self.width)
        rows = [
            torch.cat([*(parts[number] for number in slot), spare], 1)[:, : self.width] for slot in self.slots
        ]
        return torch.stack(rows[::2]), torch.stack(rows[1::2])
