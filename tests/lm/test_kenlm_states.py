"""KenLM's word-by-word calls, which decoders use."""

import copy
import pickle
from string import ascii_letters, ascii_lowercase, ascii_uppercase

import numpy as np
import pytest
from toy_models import saved, toy_model

from cellfuse import lm
from cellfuse.lm import kenlm

CACHE = {"softmax_temperature": 1.1, "cache_size": 6, "cache_sharpness": 3.0, "cache_bias": -3.0}


@pytest.mark.parametrize("fields", [CACHE, {"context": "sentence"}], ids=["cache", "sentence"])
@pytest.mark.parametrize("tokens", ["word", "char", "bpe"])
@pytest.mark.parametrize("start", ["", "<s> "])
def test_word_by_word_is_the_sentences_score(tmp_path, tokens, fields, start):
    model = kenlm.Model(saved(toy_model(tokens, **fields), tmp_path), kenlm.Config(kenlm.LoadMethod.LAZY))
    sentence = start + "the crow sees the ZZZ crow </s> the rain"
    assert model.score("<s> the crow </s>", bos=False, eos=False) == pytest.approx(model.score("the crow"))
    for bos in (True, False):
        (model.BeginSentenceWrite if bos else model.NullContextWrite)(state := kenlm.State())
        scores = []
        for word in [*sentence.split(), "</s>"]:
            model.BaseScore(state, "otter", other := kenlm.State())
            assert model.BaseScore(state, "", same := kenlm.State()) == 0
            assert other != state == same == copy.copy(state) and len({state, same, other}) == 2
            scores.append(model.BaseFullScore(state, word, state))
        assert np.array(scores) == pytest.approx(np.array(list(model.full_scores(sentence, bos))), abs=1e-4)
        assert sum(row.log_prob for row in scores) == pytest.approx(model.score(sentence, bos), abs=1e-4)
    assert pickle.loads(pickle.dumps(model)).score(sentence) == pytest.approx(model.score(sentence))
    with pytest.raises(ValueError, match="BeginSentenceWrite"):
        model.BaseScore(kenlm.State(), "the", state)


@pytest.mark.parametrize("unigrams", [None, ["the", "crow"]])
@pytest.mark.parametrize("tokens", ["word", "bpe"])
def test_pyctcdecode_adds_the_models_score(tmp_path, tokens, unigrams):
    pytest.importorskip("pyctcdecode")
    model, labels = toy_model(tokens), ["", " ", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    decoder = kenlm.build_ctcdecoder(labels, saved(model, tmp_path), unigrams, alpha=0.3, beta=1.0)
    logits = 30 * np.eye(len(labels))[[labels.index(c) for c in "THE CROW"]]
    text, _, _, acoustic, total = decoder.decode_beams(logits)[0]
    assert (text, total - acoustic) == (
        "THE CROW",
        pytest.approx(0.3 * model.score("the crow") + 2, abs=1e-4),
    )


@pytest.mark.parametrize("tokens", ["word", "bpe"])
@pytest.mark.parametrize(
    ("labels", "heard", "written"),
    [
        (ascii_letters, "I saw Paris", "i saw paris"),
        (ascii_letters, "I saw Paris", "I saw Paris"),
        (ascii_lowercase, "i saw paris", "I SAW PARIS"),
        (ascii_lowercase, "i saw paris", "I saw Paris"),
        ([*ascii_uppercase, "ß", "sil"], "I SAW PARIS", "i saw paris"),
        (ascii_uppercase, "I SAW PARIS", "I saw Paris"),
    ],
)
def test_decoded_words_get_the_models_letter_case(tmp_path, tokens, labels, heard, written):
    pytest.importorskip("pyctcdecode")
    (tmp_path / "text.txt").write_text(f"{written}\n" * 400)
    lm.train(tmp_path / "text.txt", tmp_path / "run", tokens=tokens, hidden_size=8, max_steps=60, quiet=True)
    labels = ["", " ", *labels]
    decoder = kenlm.build_ctcdecoder(labels, tmp_path / "run", alpha=1.0, beta=0.0)
    text, *_, acoustic, total = decoder.decode_beams(
        30 * np.eye(len(labels))[list(map(labels.index, heard))]
    )[0]
    assert (text, total - acoustic) == (
        heard,
        pytest.approx(lm.load(tmp_path / "run").score(written), abs=1e-3),
    )
