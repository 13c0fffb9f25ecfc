"""A language model from its variables alone, by their names and shapes.

What these leave open is asked for. The state is taken to start from zeros, with nothing between the parts.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .ends import find_ends
from .names import Layer, find_cells, read_stack
from .partitions import dealt, evident_strategy
from .shapes import CellSpec, Model, misfits, recognize, weights_of

_Arrays = Mapping[str, np.ndarray]

CHOICES = {
    "partition_strategy": ("mod", "div"),
    "output_layout": ("HV", "VH"),
    "activation": ("tanh", "relu", "sigmoid"),
}


@dataclass(frozen=True)
class Hints:
    """What the user says in place of a graph. `import_checkpoint` describes them."""

    forget_bias: float | None = None
    cell: str | None = None
    num_layers: int | None = None
    partition_strategy: str | None = None
    output_layout: str | None = None
    activation: str | None = None
    cell_clip: float | None = None  # 0 is none
    proj_clip: float | None = None

    def __post_init__(self) -> None:
        for name in ("cell_clip", "proj_clip"):
            if not 0 <= (getattr(self, name) or 0) < np.inf:
                raise ValueError(f"{name} must be positive, or 0 for none; got {getattr(self, name)}.")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be {' or '.join(choices)}; got {value!r}.")
        if self.num_layers is not None and not 1 <= self.num_layers <= 100:
            raise ValueError(f"num_layers must lie in 1..100; got {self.num_layers}.")


def infer_model(prefix: Path, variables: _Arrays, partitions: Mapping[str, int], hints: Hints) -> Model:
    layers = _layers(variables, prefix)
    spec = _common_spec(layers, variables, hints.cell)
    in_cells = {name for layer in layers for blocks in layer.variables.values() for name in blocks}
    ends = find_ends({name: value for name, value in variables.items() if name not in in_cells}, spec)
    if "LSTM" in spec.cell_class:
        spec.arguments["forget_bias"] = 0.0 if layers[0].from_cudnn else _forget_bias(hints)
    spec.arguments.update(_arithmetic(spec, layers[0], hints))
    if len(layers) == 1:
        layers *= _depth(layers[0], spec, hints)
    output = variables[ends.output or ends.table]
    if ends.output and _output_layout(ends.output, output, spec, hints) == "HV":
        output = output.T
    table = variables.get(ends.table)
    if table is not None and (count := partitions[ends.table]) > 1:
        strategy = hints.partition_strategy or _strategy(ends.table, table, output, count)
        table = dealt(table, count) if strategy == "mod" else table
    bias = variables[ends.bias] if ends.bias else np.zeros(len(output))
    return Model(spec, [weights_of(layer, variables) for layer in layers], table, output, bias)


def _layers(variables: _Arrays, prefix: Path) -> list[Layer]:
    named = {match[0] for name in variables if (match := re.match(r"(.*/)?rnn/\w+(?=/)", name))}
    roots = find_cells(variables) or sorted(named)
    if len(roots) != 1 or {"fw", "bw"} & set(roots[0].lower().split("/")):
        raise ValueError(
            f"A language model has one stack of cells that reads forwards; {prefix} has "
            f"{', '.join(roots) or 'none'}. Other models load with cellfuse.tf1.load_cell."
        )
    stack = read_stack(variables, roots[0])
    if list(stack) not in ([()], [(depth,) for depth in range(len(stack))]):
        raise ValueError(
            f"The layers of {prefix} are not numbered from 0 on: {[s.scope for s in stack.values()]}."
        )
    return list(stack.values())


def _common_spec(layers: list[Layer], variables: _Arrays, cell: str | None) -> CellSpec:
    """The first layer's cell, once the others are known to repeat it."""
    first = recognize(layers[0], variables, cell)
    if first is None:
        raise ValueError(
            f"Cannot tell which cell {layers[0].scope} is; it has {', '.join(layers[0].variables)}. "
            "If it is one of TensorFlow's under another name, pass its class as --cell."
        )
    later = replace(first, input_size=first.output_size)
    problems = [
        problem
        for depth, layer in enumerate(layers)
        for problem in misfits(layer, (later if depth else first).shapes(), variables)
    ]
    if problems:
        raise ValueError(
            f"A model folder repeats one cell, here {first}, which these variables do not fit:\n  "
            + "\n  ".join(problems)
        )
    return first


def _forget_bias(hints: Hints) -> float:
    if hints.forget_bias is None:
        raise ValueError(
            "The variables do not hold the LSTM's forget bias, and there is no .meta graph to take it from. "
            "Pass --forget-bias: the PTB tutorial uses 0, and char-rnn 1. A wrong one gives plausible but "
            "wrong scores. Add --activation if it was not tanh, and --cell-clip if it clipped."
        )
    return hints.forget_bias


def _arithmetic(spec: CellSpec, layer: Layer, hints: Hints) -> dict[str, Any]:
    """The activation and clipping. They are asked for in the cells that commonly had their own."""
    clips = ["cell_clip"] * (spec.cell_class in ("LSTMCell", "LSTMBlockCell") and not layer.from_cudnn)
    clips += ["proj_clip"] * ("num_proj" in spec.arguments)
    asked = ["activation"] if spec.cell_class == "BasicRNNCell" else []
    asked += clips if spec.arguments.keys() & {"num_proj", "use_peepholes"} else []
    if missing := [name for name in asked if getattr(hints, name) is None]:
        flags = " and ".join("--" + name.replace("_", "-") for name in missing)
        raise ValueError(
            f"The variables do not hold all of this {spec.cell_class}, and there is no .meta graph to tell. "
            f"Pass {flags}. TensorFlow's default, and char-rnn's, is {'0, for none' if clips else 'tanh'}."
        )
    found = {name: value for name in clips if (value := getattr(hints, name))}
    fixed = layer.from_cudnn or spec.cell_class in ("LSTMBlockCell", "CudnnCompatibleGRUCell")
    return found if fixed or hints.activation in (None, "tanh") else found | {"activation": hints.activation}


def _depth(layer: Layer, spec: CellSpec, hints: Hints) -> int:
    """Layers that share one cell's weights leave the variables of a single layer.

    Before the name `kernel`, a repeated cell got new variables in each layer. cuDNN's always do.
    """
    if spec.input_size != spec.output_size:
        return 1
    names = [name for blocks in layer.variables.values() for name in blocks]
    stacked = any(re.search(r"/cell_0/.*kernel$", name) for name in names) and not layer.from_cudnn
    if stacked and hints.num_layers is None:
        raise ValueError(
            f"{layer.scope} may be one layer or MultiRNNCell([cell] * N), whose layers share the variables "
            "of one, and there is no .meta graph to tell. Pass --num-layers, even if it is 1."
        )
    return hints.num_layers or 1


def _output_layout(name: str, weights: np.ndarray, spec: CellSpec, hints: Hints) -> str:
    if weights.shape[0] != weights.shape[1]:
        return "HV" if len(weights) == spec.output_size else "VH"
    if hints.output_layout is None:
        raise ValueError(
            f"{name} is square, and there is no .meta graph to tell which axis has the tokens. Pass "
            "--output-layout HV if the logits were matmul(h, w), or VH if with transpose_b."
        )
    return hints.output_layout


def _strategy(name: str, table: np.ndarray, output: np.ndarray, count: int) -> str:
    evident = None if output is table else evident_strategy(table, output, count)
    if evident != "div":
        raise ValueError(
            f"{name} is in {count} partitions, and there is no .meta graph to give their row order. "
            + ("The values suggest mod. " if evident else "")
            + "Pass --partition-strategy mod (embedding_lookup's default) or div."
        )
    return evident
