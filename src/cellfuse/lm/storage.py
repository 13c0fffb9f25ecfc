"""Model folders: weights, config and vocabulary, in formats that run no code when read.

Only reading imports torch, which alone takes more time and memory than converting a large checkpoint.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from ..files import atomic, committed, recover, transaction
from .config import Config
from .data.streams import Source
from .data.tokenizer import Tokenizer
from .file_names import (
    BEST,
    BPE,
    CHECKPOINT,
    CONFIG,
    LOCK,
    METRICS,
    VOCABULARY,
    WEIGHTS,
    event_files,
    model_files,
)

if TYPE_CHECKING:
    from torch import Tensor

    from .model import Network

FORMAT_VERSION = 2


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
    """Write arrays, or tensors on any device, as a safetensors file with a checksum."""
    arrays = {
        name: np.require(t if isinstance(t, np.ndarray) else t.numpy(force=True), requirements="C")
        for name, t in tensors.items()
    }
    metadata = metadata or {}
    with atomic(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        safetensors.numpy.save_file(arrays, partial, metadata | {"crc32": _checksum(arrays, metadata)})
        partial.chmod(mode)  # safetensors ignores the umask


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a safetensors file. Those of format version 1 have no checksum."""
    path.open("rb").close()  # safetensors' own errors give no name, or call an unreadable file missing
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            tensors, metadata = {name: file.get_tensor(name) for name in names}, file.metadata() or {}
        if (stored := metadata.pop("crc32", None)) is not None:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            if stored != _checksum(arrays, metadata):
                raise ValueError(f"{path} is damaged: its checksum is wrong. Copy it again.")
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    return tensors, metadata


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    crc = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(array.data, zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc))
    return f"{crc:08x}"


def _tokenizer_checksum(tokenizer: Tokenizer) -> str:
    rules = tokenizer.splitter
    stored = [tokenizer.tokens, rules.kind, rules.lowercase, rules.split_punctuation, rules.keep_whitespace]
    stored += ["spoken"] * rules.spoken
    return f"{zlib.crc32(json.dumps(stored).encode() + (tokenizer.bpe_model or b'')):08x}"


def check_vacant(folder: Source, remedy: str = "Choose another folder, or pass --overwrite.") -> None:
    """Raise if saving a model in `folder` would replace anything."""
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(
            f"{folder} is a file, but a model is saved as a folder. Choose another name."
        )
    if taken := model_files(folder) + event_files(folder):
        what = "a model" if taken[0].name in (CHECKPOINT, WEIGHTS) else "files that a model would replace"
        names = ", ".join(str(path.relative_to(folder)) for path in taken[:3])
        raise FileExistsError(f"{folder} already holds {what} ({names}). {remedy}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other writers out of it."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / BEST, folder / LOCK):
        if path.is_symlink():
            raise FileExistsError(
                f"{path} is a link, so saving would change {path.resolve()}. Remove the link, "
                "or choose another --out."
            )
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another run is writing to {folder}. Stop it, or choose another --out."
        ) from None
    with lock:
        recover(folder)
        yield


def replacing(folder: Path) -> AbstractContextManager[Path]:
    """A folder to write in, whose files then take the place of the model and run in the `locked` `folder`."""
    return transaction(folder, model_files(folder) + event_files(folder))


def save(folder: Source, network: Network, tokenizer: Tokenizer, *, overwrite: bool = False) -> None:
    """Write a new model folder."""
    save_arrays(folder, network.config, network.state_dict(), tokenizer, overwrite=overwrite)


def save_arrays(
    folder: Source,
    config: Config,
    weights: Mapping[str, Any],
    tokenizer: Tokenizer,
    *,
    overwrite: bool = False,
) -> None:
    """`save` for weights that are named and shaped like the `state_dict` of `Network(config)`."""
    if len(tokenizer) != config.vocab_size:
        raise ValueError(f"The vocabulary has {len(tokenizer):,} tokens, the network {config.vocab_size}.")
    folder = Path(folder)
    if not (overwrite and folder.is_dir()):
        check_vacant(folder)
    with locked(folder), replacing(folder) as aside:
        update(aside, config, weights, tokenizer)


def update(folder: Path, config: Config, weights: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    """Write a model folder over an earlier state of the same model. It can be read at any moment."""
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / VOCABULARY, json.dumps(tokenizer.tokens, ensure_ascii=False, indent=0) + "\n")
    if tokenizer.bpe_model is not None:
        with atomic(folder / BPE) as partial:
            partial.write_bytes(tokenizer.bpe_model)
    write_tensors(folder / WEIGHTS, weights, {"tokenizer_crc32": _tokenizer_checksum(tokenizer)})
    write_config(folder, config)


def write_config(folder: Path, config: Config) -> None:
    write_text(folder / CONFIG, json.dumps(config_fields(config), indent=2) + "\n")


def config_fields(config: Config) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}


def _read_json(path: Path, by_line: bool = False) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return list(map(json.loads, filter(str.strip, text.splitlines()))) if by_line else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}). Copy it again.") from None


def read_config(folder: Source) -> Config:
    path = committed(Path(folder) / CONFIG)
    if not path.is_file():
        if [file.name for file in model_files(Path(folder))] == [CHECKPOINT]:
            raise FileNotFoundError(
                f"The run in {folder} has saved no model yet. Wait for it, or --resume it."
            )
        why = f"has no {CONFIG}" if path.parent.is_dir() else "is a file"
        raise FileNotFoundError(
            f"{folder} is not a model folder: it {why if path.parent.exists() else 'does not exist'}. "
            "Name the --out of `train` or `import-tf`."
        )
    return parse_config(_read_json(path), path)


def parse_config(fields: Any, path: Path) -> Config:
    version = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if version is None:
        raise ValueError(f"{path} has no format_version, so it is not of a cellfuse model.")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its format_version is {version!r}. Copy it again.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade cellfuse."
        )
    if version == 1:
        fields["tokenizer_version"] = 1
    try:
        if fields.get("tokens") == "auto" or fields.get("vocab_size") is None:
            raise ValueError("It does not say which tokens the model has, or how many.")
        return Config().replace(**fields)
    except ValueError as error:
        raise ValueError(f"{path} is damaged or from a later release of cellfuse. {error}") from None


def read_tokenizer(folder: Source, config: Config) -> Tokenizer:
    path, bpe_path = committed(Path(folder) / VOCABULARY), committed(Path(folder) / BPE)
    bpe_model = bpe_path.read_bytes() if config.tokens == "bpe" else None
    return parse_tokenizer(config, _read_json(path), path, bpe_model, bpe_path)


def parse_tokenizer(
    config: Config, tokens: Any, path: Path, bpe_model: bytes | None, bpe_path: Path
) -> Tokenizer:
    """The paths say, in errors, where the tokens and the subword model were read."""
    if not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise ValueError(f"{path} is damaged: it should be a list of tokens. Copy it again.")
    if len(tokens) != config.vocab_size:
        raise ValueError(f"{path} has {len(tokens):,} tokens, but the model has {config.vocab_size}.")
    try:
        return Tokenizer(config, tokens, bpe_model)
    except (RuntimeError, UnicodeError):
        raise ValueError(f"{bpe_path} is damaged. Copy it again.") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged. {error}") from None


def read_metrics(folder: Source) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl; an imported model has none."""
    path = Path(folder) / METRICS
    lines = _read_json(path, by_line=True) if path.exists() else []
    if not all(isinstance(line, dict) for line in lines):
        raise ValueError(f"{path} is damaged: each line should be a JSON object. Copy it again.")
    return lines


def check_trusted(folder: Source, config: Config, trust_code: bool) -> None:
    if config.imports_code and not trust_code:
        raise ValueError(
            f"The model in {folder} uses the cell {config.cell}, so loading it imports and runs that code. "
            "If you trust it, pass --trust-code (in Python, trust_code=True)."
        )


def check_weights(network: Network, weights: Mapping[str, Tensor], path: Path) -> None:
    """Raise unless `weights` are finite, and have the names and shapes of the network's."""
    expected = network.state_dict()
    for name in sorted(expected.keys() | weights.keys()):
        found, wanted = (list(side[name].shape) if name in side else "absent" for side in (weights, expected))
        if found != wanted:
            raise ValueError(
                f"The weights in {path} do not fit the config: {name} is {found}, but should be {wanted}."
            )
    for name, parameter in network.named_parameters():
        stored = weights[name]
        if stored.is_floating_point() != parameter.is_floating_point():
            raise ValueError(f"{path} is damaged: {name} holds values of {stored.dtype}. Copy it again.")
        if not stored.float().sum().isfinite():  # the quickest way to find one
            raise ValueError(f"{path} is damaged: {name} holds NaN or infinity. Copy it again.")


def build_network(config: Config, weights: Mapping[str, Tensor], path: Path) -> Network:
    """A network on the CPU with a copy of `weights`. `path` says, in errors, where they were read."""
    import torch

    from .limits import check_memory
    from .model import empty_network

    if config.imports_code:  # then building it takes memory
        check_memory(config, torch.device("cpu"))
    network = empty_network(config)
    check_weights(network, weights, path)
    check_memory(config, torch.device("cpu"))
    if not config.imports_code:
        dtypes = {name: tensor.dtype for name, tensor in network.state_dict().items()}
        weights = {name: tensor.to(dtypes[name], copy=True) for name, tensor in weights.items()}
    network.load_state_dict(weights, assign=not config.imports_code)
    return network


def read(folder: Source, *, trust_code: bool = False) -> tuple[Network, Tokenizer]:
    """The network of a model folder, on the CPU and in eval mode, and its tokenizer."""
    config = read_config(folder)
    check_trusted(folder, config, trust_code)
    tokenizer = read_tokenizer(folder, config)
    weights, metadata = read_tensors(path := committed(Path(folder) / WEIGHTS))
    if metadata.get("tokenizer_crc32") not in (None, _tokenizer_checksum(tokenizer)):
        files = VOCABULARY + (f", {BPE}" if tokenizer.bpe_model else "") + f" or {CONFIG}"
        raise ValueError(f"In {folder}, {files} is damaged or belongs to other weights. Copy it again.")
    return build_network(config, weights, path).eval(), tokenizer
