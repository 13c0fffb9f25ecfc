"""Scoring, rescoring, adapting and sampling beside stock PyTorch with the same weights.

    python benchmarks/use_models.py runs/small ptb.test.txt dev_other.nbest.tsv

The model is a stack of plain LSTM cells, without its cache. The peer runs `nn.LSTM` on length-sorted padded
batches, and stands in the table with whichever of its settings was fastest.
Both sides start from text.
"""

import argparse
import copy
import os
import platform
import statistics
import time
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from cellfuse import lm
from cellfuse.lm.data.reading import read_lines
from cellfuse.lm.data.tokenizer import Tokenizer
from cellfuse.lm.infer.adaptation import SEGMENT
from cellfuse.lm.model import Network


class Stock:
    def __init__(self, model):
        network, config = model.network, model.config
        self.tokenizer, self.eos = model.tokenizer, model.tokenizer.eos_id
        self.embedding = network.embedding
        self.weight, self.bias = (
            t.detach() / config.softmax_temperature for t in (network.output_weight, network.output_bias)
        )
        self.device, units = self.bias.device, config.hidden_size
        self.lstm = nn.LSTM(self.embedding.shape[1], units, config.num_layers).to(self.device).eval()
        self.cells = []
        for ours, weights in zip(network.cell.cells, self.lstm.all_weights, strict=True):
            i, j, f, o = ours.kernel.T.chunk(4)
            kernels = torch.cat([i, f, j, o]).split([ours.input_size, units], 1)
            i, j, f, o = ours.bias.chunk(4)
            values = [*kernels, torch.cat([i, f + ours.forget_bias, j, o]), torch.zeros_like(ours.bias)]
            self.cells.append(cell := nn.LSTMCell(ours.input_size, units).to(self.device))
            for parameter, value in zip([*weights, *cell.parameters()], values * 2, strict=True):
                parameter.data.copy_(value)

    @torch.inference_mode()
    def score(self, lines, batch_size):
        (ids, unknown), lengths = self.tokenizer.encode_lines(lines)
        rows = [F.pad(row, (1, 1), value=self.eos) for row in torch.from_numpy(ids).split(lengths.tolist())]
        scores = torch.empty(len(rows))
        for batch in torch.from_numpy(lengths).argsort().split(batch_size):
            padded = pad_sequence([rows[i] for i in batch.tolist()], padding_value=-100).to(self.device)
            features, _ = self.lstm(F.embedding(padded[:-1].clamp(min=0), self.embedding))
            logits = F.linear(features.flatten(0, 1), self.weight, self.bias)
            losses = F.cross_entropy(logits, padded[1:].flatten(), reduction="none")
            scores[batch] = -losses.view(-1, len(batch)).sum(0).cpu()
        spellings = torch.tensor(list(self.tokenizer.spelling_log_probs(lines)) if unknown.any() else [])
        owners = torch.from_numpy(lengths.cumsum().searchsorted(unknown.nonzero()[0], "right"))
        return scores.index_add_(0, owners, spellings.float()).tolist()

    def rescore(self, hypotheses, batch_size):
        best = {}
        for one, logprob in zip(
            hypotheses, self.score([one.text for one in hypotheses], batch_size), strict=True
        ):
            entry = (one.score + 0.3 * logprob, one.text)
            best[one.utterance] = max(best.get(one.utterance, entry), entry)
        return {utterance: text for utterance, (_, text) in best.items()}

    def adapt(self, lines):
        """Dynamic evaluation at its cheapest: plain gradient descent, with no pull towards the start."""
        lstm, state, nats = copy.deepcopy(self.lstm).train(), None, 0.0
        weight, bias = (t.detach().clone().requires_grad_() for t in (self.weight, self.bias))
        optimizer = torch.optim.SGD([*lstm.parameters(), weight, bias], lr=0.1)
        ids = torch.from_numpy(self.tokenizer.encode("\n".join(["", *lines, ""])).ids).to(self.device)
        for inputs, targets in zip(ids[:-1].split(SEGMENT), ids[1:].split(SEGMENT), strict=True):
            features, state = lstm(F.embedding(inputs, self.embedding).detach(), state)
            loss = F.cross_entropy(F.linear(features, weight, bias), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            state, nats = tuple(part.detach() for part in state), nats + loss.item() * len(targets)
        return nats

    @torch.inference_mode()
    def sample(self, length, use_cells, top_p=1.0):
        token, state, states, ids = (
            torch.tensor([self.eos], device=self.device),
            None,
            [None] * len(self.cells),
            [],
        )
        for _ in range(length):
            x = F.embedding(token, self.embedding)
            if use_cells:
                for layer, cell in enumerate(self.cells):
                    x, _ = states[layer] = cell(x, states[layer])
            else:
                x, state = self.lstm(x, state)
            p = F.linear(x[0], self.weight, self.bias).softmax(0)
            if top_p < 1:
                p, order = p.sort(descending=True)
                token = order[torch.multinomial(p * (p.cumsum(0) - p < top_p), 1)]
            else:
                token = torch.multinomial(p, 1)
            ids.append(token.item())
        return self.tokenizer.decode(ids)


def widened(model, size):
    """An untrained model like `model`, with made-up words added."""
    config, tokens = model.config.replace(vocab_size=size, lowercase=True), model.tokenizer.tokens
    tokenizer = Tokenizer(config, [*tokens, *(f"word{i}" for i in range(len(tokens), size))])
    return lm.LanguageModel(Network(config).initialize().to(model.runner.device), tokenizer)


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def spread(times):
    return f"{1e3 * statistics.median(times):,.0f} ({1e3 * min(times):,.0f}–{1e3 * max(times):,.0f})"


def compare(task, ours, peers, repeats):
    """Returns both sides' results. The peer's first runs choose its setting; all later ones alternate."""
    setting = min(peers, key=lambda name: seconds(peers[name]))
    results = ours(), peers[setting]()
    mine, theirs = zip(*[(seconds(ours), seconds(peers[setting])) for _ in range(repeats)], strict=True)
    ratio = statistics.median(theirs) / statistics.median(mine)
    print(f"| {task} | {spread(mine)} | {spread(theirs)} | {setting} | {ratio:.1f}× |", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("nbest")
    parser.add_argument("--lines", type=int, default=1000, help="of each file")
    parser.add_argument("--vocab-size", type=int, help="time an untrained model with this many words")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", default=["score", "rescore", "adapt", "sample", "int8"])
    args = parser.parse_args()
    model = lm.load(args.model, args.device, lowercase=True, cache=False)
    model = widened(model, args.vocab_size) if args.vocab_size else model
    stock, lines = Stock(model), list(islice(read_lines(args.text), args.lines))
    some, length = lines[: len(lines) // 10], args.lines // 2
    hypotheses = lm.read_nbest(args.nbest)[: args.lines]
    sizes = (4, 8, 16, 64) if args.device == "cpu" else (128, 512, 2048)
    print(f"{platform.machine()}, {os.cpu_count()} CPUs, {args.device}, torch {torch.__version__}")
    print("| Task | cellfuse, ms | stock PyTorch, ms | its setting | ratio |\n|---|---|---|---|---|")
    timed = partial(compare, repeats=args.repeats)
    stock.score(lines[:8], 8)  # start-up must not count against its first setting

    if "score" in args.only:
        peers = {f"batch {size}": partial(stock.score, lines, size) for size in sizes}
        scores = timed(f"score {len(lines):,} lines", partial(model.score, lines), peers)
        torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-3)
        peers = {"batch 1": lambda: [stock.score([line], 1) for line in some]}
        timed(f"score {len(some):,} lines, a call each", lambda: [model.score(line) for line in some], peers)
    if "int8" in args.only:
        rounded = lm.LanguageModel(model.network, model.tokenizer, "int8")
        peers = {"cellfuse in float32": partial(model.score, lines)}
        scores = timed(f"score {len(lines):,} lines in int8", partial(rounded.score, lines), peers)
        assert abs(sum(scores[0]) / sum(scores[1]) - 1) < 5e-4
    if "rescore" in args.only:
        peers = {f"batch {size}": partial(stock.rescore, hypotheses, size) for size in sizes}
        weights = lm.Weights(0.3, 0, 0)
        task = f"rescore {len(hypotheses):,} hypotheses"
        ours, theirs = timed(task, lambda: lm.Rescorer(model, hypotheses).best(weights), peers)
        assert sum(ours[name] != theirs[name] for name in ours) <= len(ours) / 50  # but for near ties
    if "adapt" in args.only:
        peers = {"plain SGD": partial(stock.adapt, some)}
        timed(f"adapt to {len(some):,} lines", partial(model.score, some, context=True, adapt=True), peers)
    if "sample" in args.only:
        for top_p, task in {
            1.0: f"sample {length} tokens at batch 1",
            0.9: "the same with top-p 0.9",
        }.items():
            kinds = {"`nn.LSTM`": False, "`nn.LSTMCell`": True}
            peers = {name: partial(stock.sample, length, cells, top_p) for name, cells in kinds.items()}
            timed(task, partial(model.sample, length=length, top_p=top_p), peers)


if __name__ == "__main__":
    main()
