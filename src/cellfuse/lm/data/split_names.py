"""Which of some files or folders are the training, validation and test text, by their names alone."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

SPLITS = ("train", "valid", "test")
Splits = dict[str, list[Path]]
_Family = tuple[tuple[str, ...], str]  # the stem and suffix that names share

_OLD_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev"], "valid"),
    "test": "test",
}
_NAMES = {
    **_OLD_NAMES,
    **dict.fromkeys(["trn", "trainval"], "train"),
    **dict.fromkeys(["devel", "development", "testa"], "valid"),
    **dict.fromkeys(["testing", "tst", "testb", "devtest"], "test"),
}
_HELD_OUT = ("eval", "evaluation", "heldout", "holdout")  # whichever has no name of its own
_FILLERS = {"of", "part", "shard", "chunk", "split", "set", "data", "gz", "bz", "xz"}
_ARTICLES = {"the", "a", "an"}  # the-train.txt and the-test.txt are titles


class _Name(NamedTuple):
    split: str
    stem: tuple[str, ...]  # its other words, without shard numbers: ptb for ptb.train-01.txt
    suffix: str


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(?<=held|hold)[-_ ](?=out)|\b(?=[a-f]*\d)[\da-f]{8,}\b", "", name)  # and a shard's hash
    words = (re.sub(r"(?<=...)(set|data)$", "", word) for word in re.findall(r"[^\W\d_]+", name))
    return [word for word in words if word not in _FILLERS]


def names_a_split(name: str) -> bool:
    return any(word in _NAMES or word in _HELD_OUT for word in _words(name))


def _parse(paths: Sequence[Path]) -> dict[Path, _Name]:
    """The paths that have a split's name among their words."""
    words = {path: _words(path.name) for path in paths}
    present = {_NAMES.get(word) for some in words.values() for word in some}
    missing = [split for split in SPLITS[1:] if split not in present]
    split_of, parsed = _NAMES | (dict.fromkeys(_HELD_OUT, missing[0]) if missing else {}), {}
    for path, some in words.items():
        if places := [at for at, word in enumerate(some) if word in split_of]:
            has_suffix = places[-1] < len(some) - 1 and f".{some[-1]}" in path.name.lower()
            suffix, split = some.pop() if has_suffix else "", split_of[some.pop(places[-1])]
            parsed[path] = _Name(split, tuple(some), suffix)
    return parsed


def _by_split(pairs: Iterable[tuple[Path, str]]) -> Splits:
    found: Splits = {split: [] for split in SPLITS}
    for path, split in pairs:
        found[split].append(path)
    return {split: paths for split, paths in found.items() if paths}


def splits_among(paths: Sequence[Path]) -> Splits:
    """The paths of each split if their names plainly say so, or nothing if they are a collection.

    Names that only half say so are refused: as a collection, the user's test text would be trained on.
    """
    names = _parse(paths)
    if len(names) < len(paths):
        names = {path: name for path, name in names.items() if _ARTICLES.isdisjoint(name.stem[:1])}
    found, others = _by_split((path, name.split) for path, name in names.items()), len(paths) - len(names)
    bare = {name.split for name in names.values() if not name.stem}
    grouped: dict[_Family, list[tuple[Path, str]]] = defaultdict(list)
    for path, name in names.items():
        grouped[name.stem, name.suffix].append((path, name.split))
    families = {key: _by_split(pairs) for key, pairs in grouped.items()}

    if whole := _only({key: family for key, family in families.items() if len(family) == 3}):
        return whole
    pair = _only({key: family for key, family in families.items() if len(family) == 2 and "train" in family})
    stems = [(stem, split) for (stem, _), family in families.items() for split in family]
    hinted = bool(bare) or len(set(stems)) > len(dict(stems))  # or two splits share their other words
    if len(found) == 3 and (len(bare) > 1 or (bare and others == 1) or not others):
        return found
    if "train" in found and len(found) > 1 and hinted and not others:
        return found
    if pair and len(bare) == 2 and len(paths) - sum(map(len, pair.values())) <= 2:
        return pair
    if len(found) > 1 and (hinted or not others):
        raise unclear(found)
    return {}


def _only(families: Mapping[_Family, Splits]) -> Splits:
    if ptb := families.get((("ptb",), "txt")):  # Mikolov's archive also has ptb.char.train.txt
        return ptb
    if len(families) > 1:
        names = ", ".join(str(family["train"][0]) for family in families.values())
        raise ValueError(f"There are several sets of splits: {names}. Name the files of one.")
    return next(iter(families.values()), {})


def unclear(splits: Splits) -> ValueError:
    names = " and ".join(str(paths[0]) for paths in splits.values())
    return ValueError(
        f"{names} look like splits, but the other names do not fit. Name only the splits or their folder, "
        "named like train.txt and test.txt. Or to train on all as one collection, rename these."
    )


def splits_of_version_1(paths: Sequence[Path]) -> Splits:
    """The rule by which a checkpoint of format 1 was trained, and so resumes."""
    files = [path for path in paths if path.is_file()]
    ptb = [path for path in files if re.fullmatch(r"ptb\.(train|valid|test)\.txt", path.name)]
    words = ((path, word) for path in ptb or files for word in re.findall("[a-z]+", path.name.lower()))
    return _by_split(dict.fromkeys((path, _OLD_NAMES[word]) for path, word in words if word in _OLD_NAMES))
