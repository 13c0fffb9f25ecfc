"""Where a vocabulary comes from: counts in the training text, or the user's file."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from itertools import islice

from ..config import MAX_VOCABULARY, Config
from .reading import Reader
from .sources import Sources, find_files
from .splitting import EOS, UNK, UNK_SPELLINGS, Splitter, is_unspaced
from .streams import Source, name_of, read_text, suffix_of
from .subwords import Subwords, learn_subwords
from .tokenizer import Tokenizer

_MOST_SPOKEN_WORDS, _LEAST_COVERAGE = 60_000, 0.95


def _by_frequency(counts: Mapping[str, int]) -> list[str]:
    """The tutorial's order: by falling count, then by code point."""
    return sorted(sorted(counts), key=counts.__getitem__, reverse=True)


def count_vocabulary(files: Sources, encoding: str | None = None) -> list[str]:
    """The words of a training text as the tutorial numbers them, with none cut and none added."""
    splitter, counts = Splitter(), Counter[str]()
    for source in find_files(files):
        for piece in splitter.stream(Reader(encoding=encoding).blocks(source)):
            counts.update(splitter.units(piece))
    return _by_frequency(counts)


def read_vocabulary(source: Source, encoding: str | None = None) -> list[str]:
    """The tokens of a JSON list, a JSON object of ids, or a file with one token per line, in id order."""
    name = name_of(source)
    text = read_text(source, 64 * MAX_VOCABULARY, None if suffix_of(source) == ".json" else encoding)
    try:
        tokens = json.loads(text)
    except ValueError as error:
        if suffix_of(source) == ".json":
            raise ValueError(f"{name} is not valid JSON: {error}.") from None
        tokens = None
    if isinstance(tokens, dict):
        by_id = {str(number).removesuffix(".0"): token for token, number in tokens.items()}
        if by_id.keys() != set(map(str, range(len(tokens)))):
            raise ValueError(f"{name} must map tokens to the ids 0 to {len(tokens) - 1}, each once.")
        tokens = [by_id[str(number)] for number in range(len(tokens))]
    elif not isinstance(tokens, list):
        tokens = _lines_as_tokens(name, text)
    if not tokens or not all(isinstance(token, str) and token for token in tokens):
        raise ValueError(f"{name} must list tokens, as a JSON list of non-empty strings or one to a line.")
    if half := re.search("[\ud800-\udfff]", "".join(tokens)):  # JSON can spell these, but UTF-8 cannot
        raise ValueError(f"{name} has {half[0]!r}, which is only half of a character. Replace that token.")
    if len(tokens) > MAX_VOCABULARY:
        raise ValueError(f"{name} has {len(tokens):,} tokens; the limit is {MAX_VOCABULARY:,}.")
    token, times = Counter(tokens).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{name} lists {token!r} {times} times, so its id is ambiguous. Keep one.")
    return tokens


def _lines_as_tokens(name: str, text: str) -> list[str]:
    lines = text.rstrip("\n").split("\n") if text.strip() else []
    if any(len(line.strip()) > 1 and line.strip() not in (EOS, UNK) for line in lines):
        while not lines[-1].strip():  # among characters, but not among words, a space is a token
            lines.pop()
    for number, line in enumerate(lines, 1):
        if not line or len(line.split()) > 1:
            found = f"has several fields, {line[:40]!r}" if line else "is empty, which would shift the ids"
            raise ValueError(f"{name}, line {number} {found}. Write one token per line, or a JSON list.")
    return [line.strip() or line for line in lines]


def adopt_vocabulary(source: Source, config: Config, encoding: str | None = None) -> Tokenizer:
    """A tokenizer that keeps the ids of a user's file. `<eos>` and `<unk>` follow them if it lacks those."""
    if config.tokens == "bpe":
        raise ValueError(
            "Subwords are learnt from the text, so tokens bpe takes no --vocab. Drop one of them."
        )
    tokens = read_vocabulary(source, encoding)
    if config.tokens == "auto":  # only a vocabulary of characters has the space
        config = config.replace(tokens="char" if " " in tokens or config.keep_whitespace else "word")
    if config.tokens == "char":
        if long := [token for token in tokens if len(Splitter().normalize(token)) > 1 and token[0] != "<"]:
            raise ValueError(f"{name_of(source)} has {long[0]!r}, which is no character. Use --tokens word.")
        if EOS not in tokens:
            tokens = [EOS if token == "\n" else token for token in tokens]
    tokens += [EOS] * (EOS not in tokens) + [UNK] * set(UNK_SPELLINGS).isdisjoint(tokens)
    if len(tokens) > (config.vocab_size or MAX_VOCABULARY):
        raise ValueError(
            f"{name_of(source)} makes {len(tokens):,} tokens with {EOS} and {UNK}, "
            f"but vocab_size allows {config.vocab_size or MAX_VOCABULARY:,}."
        )
    return Tokenizer(config, tokens)


def choose_tokens(counts: Mapping[str, int], config: Config) -> tuple[str, str]:
    """`word` or `bpe` for a text with these counts of the words between its spaces, and the reason."""
    if config.keep_whitespace:
        return "bpe", "white space is kept"
    if config.split_punctuation or config.min_count:
        return "word", f"{'min_count' if config.min_count else 'split_punctuation'} is an option for words"
    if is_unspaced(counts):
        return "bpe", "the text has no spaces between its words"
    if config.spoken:
        # Subwords would spell a recogniser's misspellings, and be thrown by them for the rest of the line.
        spoken = sorted((count for word, count in counts.items() if word != "\n"), reverse=True)
        kept = sum(count for count in spoken[: config.vocab_size or _MOST_SPOKEN_WORDS] if count > 1)
        if (coverage := kept / max(sum(spoken), 1)) >= _LEAST_COVERAGE:
            return (
                "word",
                f"whole words rank transcripts best, and a vocabulary covers {coverage:.1%} of these",
            )

    shares = Counter[str]()
    for word, count in islice(counts.items(), 50_000):
        shares[_word_class(word)] += count
    words = shares.total() - shares["line end"]
    once = sum(count == 1 for count in counts.values()) / sum(counts.values())
    if 1000 * shares["unknown"] > words and 20 * shares["punctuated"] < words:
        return "word", f"the text is already cut into words, and marks the rare ones as {UNK}"
    if 100 * shares["punctuation"] > words and shares["punctuation"] > 4 * shares["punctuated"]:
        if once < 1 / 3:
            return "word", "the text is already cut into words, with spaces around its punctuation"
    elif shares["punctuated"]:
        return "bpe", "the text is raw, with punctuation attached to its words"
    elif not once:
        return "word", "the text is already cut into words, and none of them is rare"
    return "bpe", "a vocabulary of words would lose the rare ones"


def _word_class(word: str) -> str:
    if word in UNK_SPELLINGS or word == "\n":
        return "line end" if word == "\n" else "unknown"
    if len(word) == 1 and word in ".,!?;:。，、！？।،":
        return "punctuation"
    if not any(map(str.isalnum, word)) or word[0] + word[-1] in ("<>", "[]"):  # a symbol, or [noise]
        return "word"
    # Tokenisers leave the apostrophe on n't and 's.
    marked = any(unicodedata.category(end)[0] == "P" and end != "'" for end in (word[0], word[-1]))
    return "punctuated" if marked else "word"


def learn_vocabulary(counts: dict[str, int], config: Config, name: str) -> Tokenizer:
    """A tokenizer for the training text `name`, whose units have these counts. It uses `counts` up."""
    markers = {
        EOS: counts.pop(Splitter.of(config).line_end, 0),
        UNK: sum(counts.pop(unk, 0) for unk in UNK_SPELLINGS),
    }
    if not counts:
        raise ValueError(f"The training split of {name} has nothing but line ends and {UNK}. Use more text.")
    if config.tokens == "bpe":
        model = learn_subwords(counts, _by_frequency(counts), config.vocab_size, config.keep_whitespace)
        return Tokenizer(config, Subwords(model).tokens, model)
    if config.tokens == "word" and is_unspaced(counts):
        raise ValueError(
            f"{name} has no spaces between its words: {max(islice(counts, 100), key=len)[:40]!r} would be "
            "one token. Use --tokens char or --tokens bpe."
        )
    # Without a cut-off <unk> would never be a target, and its probability would fall without bound.
    least = config.min_count or (1 if markers[UNK] else 2)
    frequent = {token: count for token, count in counts.items() if count >= least}
    if not frequent:
        raise ValueError(f"No token occurs {least} times in {name}. Lower --min-count, or use more text.")
    if size := config.vocab_size or config.spoken * _MOST_SPOKEN_WORDS:
        frequent = {token: counts[token] for token in _by_frequency(frequent)[: size - 2]}
    elif len(frequent) + 2 > MAX_VOCABULARY:
        raise ValueError(
            f"{name} makes a vocabulary of {len(frequent) + 2:,}; the limit is {MAX_VOCABULARY:,}. "
            "Set --vocab-size or --min-count, or use --tokens bpe."
        )
    markers[UNK] += sum(counts.values()) - sum(frequent.values())
    return Tokenizer(config, _by_frequency(frequent | markers))
