"""Made-up text and a tiny recipe for the language-model tests."""

import random

import torch
from safetensors.torch import load_file

SIZES = {"hidden_size": 8, "num_layers": 1, "batch_size": 4, "num_steps": 5, "epochs": 1, "device": "cpu"}
TINY = SIZES | {"preset": "small"}
FAST = SIZES | {"preset": "fast", "softmax_samples": 4}


def sentences(count, seed=0):
    """Lines whose verb agrees with their subject."""
    choose = random.Random(seed).choice
    lines = []
    for _ in range(count):
        plural = choose([True, False])
        noun, verb = choose(["otter", "crow", "naïve goat", "baker"]), choose(["see", "hear", "like"])
        thing = choose(["rain", "the café", "a kite", "snow"])
        lines.append(f"the {noun}{'s' * plural} {verb}{'s' * (not plural)} {thing}\n")
    return "".join(lines)


def numbered_sentences(count):
    """The same with 60 more words, which makes `FAST` sample its softmax."""
    return "".join(f"{n % 60} {line}" for n, line in enumerate(sentences(count).splitlines(True)))


def flags(**options):
    return [f"--{name}={value}" for name, value in options.items()]


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)
