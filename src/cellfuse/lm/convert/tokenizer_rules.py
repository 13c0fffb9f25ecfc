"""A tokenizer as data, for programs that do not have cellfuse. docs/export.md says how to apply it."""

import base64
from typing import Any

from ..data.splitting import EOS, SPOKEN_TITLES, SPOKEN_WORD, Splitter
from ..data.subwords import WORD_START
from ..data.tokenizer import Tokenizer


def tokenizer_rules(tokenizer: Tokenizer) -> dict[str, Any]:
    splitter, subwords = tokenizer.splitter, tokenizer.subwords
    aliases = {unit: i for unit, i in tokenizer.index.items() if tokenizer.tokens[i] != unit}
    byte_ids, patterns = subwords.byte_ids if subwords else {}, [_unit_pattern(splitter)]
    if splitter.split_punctuation and not splitter.by_character:
        patterns.append(splitter.punctuation_pattern)
    return {
        "kind": tokenizer.kind,
        "lowercase": splitter.lowercase,
        "nfc": not splitter.verbatim,
        "replace": _replacements(splitter),
        "split": patterns,
        "synonyms": SPOKEN_TITLES if splitter.spoken else {},
        "special_ids": ({} if subwords else aliases) | tokenizer.markers | {"\n": tokenizer.eos_id},
        "unk_id": tokenizer.unk_id,
        "sentencepiece": base64.b64encode(tokenizer.bpe_model).decode() if tokenizer.bpe_model else None,
        "word_start_ids": [byte_ids[byte] for byte in WORD_START.encode()] if byte_ids else None,
    }


def _replacements(splitter: Splitter) -> list[tuple[str, str]]:
    """Whatever `normalize` does to these, beyond letter case and NFC."""
    texts = ["i\u0307", "\r\n", "\r", "\ufeff", "\t", "\xa0", "’", "\xad", "\u2060"]
    return [(text, result) for text in texts if (result := splitter.normalize(text)) != text]


def _unit_pattern(splitter: Splitter) -> str:
    if splitter.by_character:
        return r"(?s)."
    if splitter.keep_whitespace:  # a word with all but one of the spaces before it
        return r"(?m)\n|(?:^(?=.)| )\K *[^ \n]*"
    if splitter.spoken:
        return rf"\n|{EOS}|{SPOKEN_WORD}" if splitter.kind == "word" else rf"\n|{SPOKEN_WORD}"
    word = r"[^ \n]+" if splitter.lossless else r"[^\s\x1c-\x1f]+"
    return rf"\n|{word}" if splitter.line_ends else word
