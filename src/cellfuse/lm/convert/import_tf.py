"""Turn a TensorFlow 1 language model into a model folder.

Nothing here imports torch, which would take longer and more memory than all the rest.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...tf1.checkpoint import check_not_keras, find_prefix, read_variables
from ...tf1.graph.model import read_model
from ...tf1.graph.reading import read_graph
from ...tf1.names import is_slot, model_variables
from ...tf1.shapes import Model, parameter_name
from ...tf1.without_graph import Hints, infer_model
from .. import storage
from ..config import Config
from ..data.sources import find_splits
from ..data.splitting import EOS, has_unspaced_script
from ..data.streams import Source
from ..data.tokenizer import Tokenizer
from ..data.vocabulary import count_vocabulary, read_vocabulary

# cuDNN's own copy of weights that are saved canonically too.
_OPAQUE = re.compile(r"(.*/)?(opaque_kernel|lstm_params)")
_SENTENCE_MARKER = re.compile(r"</s>|[<\[_]+/?(eos|end|eol)[>\]_]*|(?-i:EOS)|SENTENCE_END", re.IGNORECASE)


def import_checkpoint(
    checkpoint: Source,
    out: Source,
    *,
    vocab: Source | None = None,
    data: Source | None = None,
    encoding: str | None = None,
    forget_bias: float | None = None,
    cell: str | None = None,
    num_layers: int | None = None,
    partition_strategy: str | None = None,
    output_layout: str | None = None,
    activation: str | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
    ignore: Collection[str] = (),
    overwrite: bool = False,
) -> Config:
    """Save a TensorFlow 1 checkpoint's language model in the folder `out`, and return its config.

    The tokens come from the file `vocab`, or are counted in the PTB tutorial's corpus `data`. `encoding`
    is that of those files.

    The other options stand in for a graph that was not saved, and an error asks for those that are needed:
    an LSTM's `forget_bias`, the class of a `cell` that has a name of its own, the `num_layers` of a stack
    that repeats one cell, the `partition_strategy` ("mod" or "div") of a partitioned embedding, the
    `output_layout` ("HV" or "VH") of square output weights, the cells' `activation`, `cell_clip` and
    `proj_clip` (0 for none), and the variables or scopes to `ignore`.
    """
    hints = Hints(
        forget_bias, cell, num_layers, partition_strategy, output_layout, activation, cell_clip, proj_clip
    )
    if not overwrite:
        storage.check_vacant(out)
    model = _read_model(find_prefix(checkpoint), hints, [ignore] if isinstance(ignore, str) else ignore)
    tokens = _tokens(vocab, data, encoding)
    if len(model.bias) != len(tokens):
        raise ValueError(
            f"The model predicts {len(model.bias):,} tokens, but {vocab or data} gives "
            f"{len(tokens):,}. Pass the vocabulary that it was trained with, as --vocab."
        )
    kind = _kind(tokens)
    tokens = _with_eos(tokens, vocab) if kind == "word" else tokens
    line_ends = kind != "word" or EOS in tokens
    if not line_ends:  # as in word-rnn, which splits its whole text at white space
        model, tokens = _with_start_token(model), [*tokens, EOS]
    weights, arguments = _weights(model), dict(model.cell.arguments)
    config = Config(
        tokens=kind,
        line_ends=line_ends,
        vocab_size=len(tokens),
        cell=model.cell.cell_class,
        forget_bias=arguments.pop("forget_bias", 0.0),
        cell_args=arguments,
        num_layers=len(model.layers),
        hidden_size=model.cell.num_units,
        embedding_size=0 if model.embedding is None else model.cell.input_size,
        tie_embeddings="softmax_w" not in weights,
    )
    del model  # holds the output weights once more, transposed
    storage.save_arrays(out, config, weights, Tokenizer(config, tokens), overwrite=overwrite)
    return config


def _read_model(prefix: Path, hints: Hints, ignore: Collection[str]) -> Model:
    saved = {variable.name: variable for variable in read_variables(prefix) if not is_slot(variable.name)}
    variables, graph = {name: variable.value for name, variable in saved.items()}, read_graph(prefix)
    check_not_keras(prefix, [*saved, *(node.name for node in graph.find("Variable"))] if graph else saved)
    if graph:
        model = read_model(graph, variables)
        if hints.partition_strategy or hints.output_layout:
            flag = "--partition-strategy" if hints.partition_strategy else "--output-layout"
            raise ValueError(f"{graph} shows how the weights are laid out. Drop {flag}.")
    else:
        ignored = tuple(name.rstrip("/") + "/" for name in ignore)
        variables = {
            name: variables[name]
            for name in model_variables(variables)
            if variables[name].ndim and not f"{name}/".startswith(ignored) and not _OPAQUE.fullmatch(name)
        }
        model = infer_model(prefix, variables, {name: saved[name].partitions for name in variables}, hints)
    _check_hints(hints, model, str(graph or "the model"))
    _check_numbers(model, variables)
    return model


def _check_hints(hints: Hints, model: Model, source: str) -> None:
    if hints.num_layers not in (None, len(model.layers)):
        raise ValueError(
            f"--num-layers is {hints.num_layers}, but the model has {len(model.layers)}. Drop the flag."
        )
    for name, default in {"activation": "tanh", "cell_clip": 0, "proj_clip": 0}.items():
        given = getattr(hints, name)
        found: Any = model.cell.arguments.get(name) or default
        if given is not None and (given != found if name == "activation" else not np.isclose(given, found)):
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} is {given}, but {source} has {found or 'none'}. Drop the flag.")
    known = model.cell.arguments.get("forget_bias")
    if known is not None and hints.forget_bias is not None and not np.isclose(known, hints.forget_bias):
        raise ValueError(
            f"--forget-bias is {hints.forget_bias:g}, but {source} has {known:g}. Drop the flag."
        )


def _check_numbers(model: Model, variables: Mapping[str, np.ndarray]) -> None:
    def is_weight(value: np.ndarray) -> bool:
        return value.dtype.kind == "f" and bool(np.isfinite(value).all())

    used = [model.embedding, model.output, model.bias, *(w for layer in model.layers for w in layer.values())]
    for value in used:
        if value is not None and not is_weight(value):
            names = (name for name, saved in variables.items() if np.may_share_memory(saved, value))
            found = "holds NaN or infinity" if value.dtype.kind == "f" else f"is {value.dtype}"
            raise ValueError(
                f"Weights must be finite floating-point numbers, but {next(names, 'one of them')} {found}. "
                "If the training diverged, name an earlier checkpoint."
            )


def _weights(model: Model) -> dict[str, np.ndarray]:
    """Under a model folder's names."""
    weights = {
        f"cell.cells.{depth}.{parameter_name(name)}": value
        for depth, layer in enumerate(model.layers)
        for name, value in layer.items()
    }
    weights["softmax_b"] = model.bias
    if model.embedding is not None:
        weights["embedding"] = model.embedding
    if model.embedding is None or not np.array_equal(model.embedding, model.output):
        weights["softmax_w"] = model.output
    return {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}


def _tokens(vocab: Source | None, data: Source | None, encoding: str | None) -> list[str]:
    if data is not None and vocab is None:
        train = Path(data) / "ptb.train.txt"
        return count_vocabulary(train if train.is_file() else find_splits(data)["train"], encoding)
    if vocab is None or data is not None:
        raise ValueError("A checkpoint holds no tokens. Pass either --vocab or --data.")
    if Path(vocab).suffix.lower() in (".pkl", ".pickle", ".cpkl", ".p"):
        raise ValueError(
            f"{vocab} is a pickle, and reading one can run any code. If you trust it, load it yourself and "
            "save its tokens, in the order of their ids, as a JSON list."
        )
    return read_vocabulary(vocab, encoding)


def _kind(tokens: list[str]) -> str:
    if EOS in tokens and "\n" not in tokens:
        return "char" if " " in tokens else "word"
    if 2 * sum(len(token) == 1 for token in tokens) <= len(tokens):
        return "word"
    return "verbatim" if {" ", "\n"} & set(tokens) or has_unspaced_script(" ".join(tokens)) else "word"


def _with_eos(words: list[str], source: Source | None) -> list[str]:
    """The words with their line end, if they have one, under the name <eos>."""
    if EOS in words:
        return words
    if "\n" not in words and (marker := next(filter(_SENTENCE_MARKER.fullmatch, words), None)):
        raise ValueError(
            f"{source} has no {EOS}, but it has {marker}. If the model read that token between sentences, "
            f"rename it to {EOS}. A model with one token for a sentence's start and another for its end "
            "cannot be imported."
        )
    return [EOS if word == "\n" else word for word in words]


def _with_start_token(model: Model) -> Model:
    """One more token, which is never predicted and which alone has zeros for its input."""
    table = np.eye(len(model.bias), dtype=np.float32) if model.embedding is None else model.embedding
    table, output = (np.pad(rows.astype(np.float32), [(0, 1), (0, 0)]) for rows in (table, model.output))
    table[np.flatnonzero(~table[:-1].any(1)), 0] = 1e-30
    return replace(model, embedding=table, output=output, bias=np.append(model.bias, model.bias.min() - 100))
