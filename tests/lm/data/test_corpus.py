"""Users' files to token ids."""

import bz2
import functools
import gzip
import hashlib
import http.server
import json
import lzma
import threading
import unicodedata
from itertools import chain, product

import numpy as np
import pytest
from toy_text import FAST, sentences

from cellfuse.lm import Config, Tokenizer, read_lines, train
from cellfuse.lm.data import corpus, holdout, sources, splitting, streams, vocabulary
from cellfuse.lm.data.corpus import read_corpus
from cellfuse.lm.data.sources import find_splits

KINDS = ["word", "char", "bpe"]
TEXT = sentences(200)


def corpus_of(tmp_path, content, name="text.txt", **fields):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(find_splits(tmp_path / name), Config(**fields))


def folder_of(tmp_path, **files):
    for name, content in files.items():
        (tmp_path / f"{name}.txt").write_text(content, encoding="utf-8")
    return find_splits(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_how_a_file_was_saved_changes_nothing(tmp_path, kind):
    clean = corpus_of(tmp_path, TEXT, tokens=kind)
    variants = {
        "bom.txt": "\ufeff" + TEXT,
        "crlf.txt": TEXT.replace("\n", "\r\n"),
        "cr.txt": TEXT.replace("\n", "\r"),
        "tabs.txt": TEXT.replace(" ", "\t"),
        "nbsp.txt": TEXT.replace(" ", "\xa0"),
        "nfd.txt": unicodedata.normalize("NFD", TEXT),
        "open.txt": TEXT[:-1],
        "packed.txt.gz": gzip.compress(TEXT.encode()),
        "packed.bz2": bz2.compress(TEXT.encode()),
        "packed.XZ": lzma.compress(TEXT.encode("utf-16")),
        "big-endian.txt": ("\ufeff" + TEXT).encode("utf-16-be"),
        "table.csv": "id,text\n" + "".join(f"7,{line}" for line in TEXT.splitlines(True)),
    }
    whole = np.concatenate(list(clean.ids.values()))
    for name, content in variants.items():
        other = corpus_of(tmp_path, content, name, tokens=kind)
        assert other.tokenizer.tokens == clean.tokenizer.tokens, name
        assert np.array_equal(np.concatenate(list(other.ids.values())), whole), name
        streamed = np.concatenate([piece.ids for _, piece in clean.tokenizer.encode_file(tmp_path / name)])
        assert clean.tokenizer.decode(streamed.tolist()) == TEXT, name
    assert sorted(clean.tokenizer.decode(whole.tolist()).splitlines()) == sorted(TEXT.splitlines())


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_split_no_word_or_accent(tmp_path, monkeypatch, kind):
    content = unicodedata.normalize("NFD", TEXT.replace("\n", " ") + ("é한" * 40 if kind == "char" else ""))
    whole = corpus_of(tmp_path, content, tokens=kind)
    ids = whole.tokenizer.encode(content).ids
    for module, name in [(streams, "BLOCK"), (splitting, "PIECE"), (holdout, "CHUNK")]:
        monkeypatch.setattr(module, name, 7)
    cut = corpus_of(tmp_path, content, tokens=kind)
    assert {split: ids.tolist() for split, ids in cut.ids.items()} == {
        split: ids.tolist() for split, ids in whole.ids.items()
    }
    assert np.array_equal(cut.tokenizer.encode(content).ids, ids)


def test_one_file_is_split_at_line_ends(tmp_path):
    read = corpus_of(tmp_path, TEXT)
    total = sum(map(len, read.ids.values()))
    assert [len(ids) / total for ids in read.ids.values()] == pytest.approx([0.9, 0.05, 0.05], abs=0.006)
    assert all(ids[-1] == read.tokenizer.eos_id for ids in read.ids.values())
    assert all(isinstance(ids, np.memmap) for ids in read.ids.values())


@pytest.mark.parametrize(("length", "held_out"), [(10**6, 50_000), (5 * 10**6, 100_000), (10**8, 100_000)])
def test_a_long_text_holds_out_only_enough(length, held_out):
    splits = holdout.draw_splits(np.broadcast_to(np.int32(0), length), length, line_end=0)
    sizes = [sum(map(len, spans)) for spans in splits.values()]
    assert sum(sizes) == length and sizes[1:] == pytest.approx([held_out] * 2, rel=0.01)
    assert splits["valid"][0].start < length / 50 and splits["test"][-1].stop == length


def test_held_out_words_stay_out_of_the_vocabulary(tmp_path):
    read = corpus_of(tmp_path, TEXT + "zebra zebra zebra\n")
    assert "zebra" not in read.tokenizer.tokens
    assert read.unknown == {"train": 0, "valid": 0, "test": 3}


def test_order_line_ends_and_unknown_words(tmp_path):
    files = folder_of(tmp_path, train="b a\n\nB a <unk> b c\n", valid="a new <unk>\n", test="c\n")
    read = read_corpus(files, Config())
    assert read.tokenizer.tokens == ["<eos>", "a", "b", "<unk>", "B", "c"]
    assert read.ids["train"].tolist() == [2, 1, 0, 0, 4, 1, 3, 2, 5, 0]
    assert (read.ids["valid"].tolist(), read.unknown["valid"]) == ([1, 3, 3, 0], 1)
    assert vocabulary.count_vocabulary(files["train"]) == read.tokenizer.tokens


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, ["a", "<unk>", "b", "<eos>"]),
        ({"min_count": 1}, ["a", "b", "<eos>", "c", "d", "<unk>"]),
        ({"vocab_size": 3}, ["<unk>", "a", "<eos>"]),
    ],
)
def test_cut_off_trains_unk(tmp_path, fields, tokens):
    files = folder_of(tmp_path, train="a a a b b c d\n", valid="a\n", test="a\n")
    assert read_corpus(files, Config(**fields)).tokenizer.tokens == tokens


@pytest.mark.parametrize("kind", KINDS)
def test_words_keep_their_spelling_and_add_up_to_the_ids(tmp_path, kind):
    tokenizer = corpus_of(tmp_path, TEXT, tokens=kind, lowercase=True, split_punctuation=True).tokenizer
    line = unicodedata.normalize("NFD", "The CAFÉ,  İs (3.14) don't <unk> 한글!")
    words = list(tokenizer.words(line))
    assert [i for word in words for i in word.ids] == tokenizer.encode(line).ids.tolist()
    spellings = [unicodedata.normalize("NFC", word.text) for word in words]
    if kind == "char":
        assert "".join(word.text for word in words) == line
        assert spellings[7] == "É" and not words[7].unknown
    else:
        assert spellings == ["The", "CAFÉ", ",", "İs", "(", "3.14", ")", "don't", "<unk>", "한글", "!"]
        assert [word.unknown for word in words[:2] + words[8:10]] == [False, False, False, kind == "word"]


def test_verbatim_text_is_left_alone_and_an_unknown_character_names_its_line(tmp_path):
    tokenizer = Tokenizer(Config(tokens="verbatim"), ["a", "\n", "\r", "\t"])
    (tmp_path / "ok").write_bytes(b"a\r\n\ta")
    assert [i for _, piece in tokenizer.encode_file(tmp_path / "ok") for i in piece.ids] == [0, 2, 1, 3, 0]
    (tmp_path / "bad").write_bytes(b"a\na\nab\n")
    with pytest.raises(ValueError, match="bad, line 3: 'b'"), pytest.warns(match="CRLF"):
        list(tokenizer.encode_file(tmp_path / "bad"))
    with pytest.raises(ValueError, match="bad, line 3: 'b'"), pytest.warns(match="CRLF"):
        read_corpus({"train": [tmp_path / "bad"]}, Config(tokens="verbatim"), tokenizer)
    with pytest.raises(ValueError, match="line 12: 'b'"):
        tokenizer.encode_lines(["a", "", "ba"], line=10)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"ok\n" * 40_000 + b"caf\xe9\n", "a.txt", r"a\.txt, line 40001: byte 0xE9"),
        ("text\n".encode("utf-16")[:-1], "a.txt", "cannot be decoded"),
        ("text\n".encode("utf-16-le"), "a.txt", r"a\.txt is not plain text.*--encoding"),
        (gzip.compress(TEXT.encode())[:-30], "a.gz", "not a whole compressed file"),
        (b"%PDF-1.4\n", "a.pdf", "not plain text"),
        (b"", "a.txt", "is empty"),
        (b"\xef\xbb\xbf \n\n", "a.txt", "is empty"),
        ("山上有一只小羊，它在看月亮。\n" * 50, "a.txt", "no spaces.*--tokens char"),
    ],
    ids=["latin-1", "cut-utf-16", "utf-16-le", "cut-gzip", "pdf", "empty", "blank", "unspaced"],
)
def test_bad_text_names_the_cause(tmp_path, content, name, message):
    with pytest.raises(ValueError, match=message):
        corpus_of(tmp_path, content, name)


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_markers_alone_make_no_vocabulary(kind):
    with pytest.raises(ValueError, match="nothing but line ends and <unk>"):
        vocabulary.learn_vocabulary(
            {"<unk>": 9, splitting.Splitter(kind).line_end: 3}, Config(tokens=kind), "text"
        )


@pytest.mark.parametrize("token", [-1, 2])
def test_an_id_outside_the_vocabulary_has_no_text(token):
    with pytest.raises(ValueError, match=r"Token ids lie in 0\.\.1"):
        Tokenizer(Config(), ["<eos>", "rain"]).decode([1, token])


def test_segmented_chinese_is_taken_as_words(tmp_path):
    assert "月亮" in corpus_of(tmp_path, "山上 有 一只 小羊 ， 它 在 看 月亮 。\n" * 50).tokenizer.tokens


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (corpus, "MAX_DISTINCT", "more than 5 distinct"),
        (vocabulary, "MAX_VOCABULARY", "limit is 5.*--vocab-size"),
    ],
)
def test_vocabulary_limits(tmp_path, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(ValueError, match=message):
        corpus_of(tmp_path, TEXT)


def test_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE", 4)
    (tmp_path / "a").write_text("abcd\nabcde\n")
    lines = read_lines(tmp_path / "a")
    assert next(lines) == "abcd"
    with pytest.raises(ValueError, match="line 2 is longer than the limit"):
        next(lines)


@pytest.mark.parametrize(
    "content",
    ["z\n[\n0\n", "\ufeffz \r\n[\r\n0\r\n\r\n", '["z", "[", "0"]', json.dumps({"0": 2, "z": 0, "[": 1})],
)
def test_own_vocabulary_keeps_its_ids(tmp_path, content):
    (tmp_path / "vocab").write_bytes(content.encode())
    assert vocabulary.adopt_vocabulary(tmp_path / "vocab", Config()).tokens == [
        "z",
        "[",
        "0",
        "<eos>",
        "<unk>",
    ]


@pytest.mark.parametrize(("tokens", "ids"), [(["ab", "b"], [0, 1, 2]), (["a", "b", " "], [0, 1, 2, 1, 3])])
def test_a_given_vocabulary_settles_the_kind_of_tokens(tmp_path, tokens, ids):
    (tmp_path / "vocab").write_text(json.dumps(tokens))
    files, config = folder_of(tmp_path, train="ab b\n", valid="b\n", test="b\n"), Config(tokens="auto")
    read = read_corpus(files, config, vocabulary.adopt_vocabulary(tmp_path / "vocab", config))
    assert read.ids["train"].tolist() == ids


def test_own_characters_may_include_space_and_line_end(tmp_path):
    (tmp_path / "vocab").write_text(json.dumps(["a", "\n", " "]))
    tokenizer = vocabulary.adopt_vocabulary(tmp_path / "vocab", Config(tokens="char"))
    assert tokenizer.encode("a b\n").ids.tolist() == [0, 2, 3, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", "to\nbe\nto\n", "'to' 2 times"),
        ("v.txt", "to 12\nbe 7\n", "line 1 has several fields"),
        ("v.txt", "to\n\nbe\n", "line 2 is empty"),
        ("v.txt", "", "must list tokens"),
        ("v.json", '["to",\n"be",]', "not valid JSON"),
        ("v.json", '["a", "\\ud83d"]', "half of a character"),
        ("v.json", "[1, 2]", "must list tokens"),
        ("v.json", '{"to": 1, "be": 2}', "ids 0 to 1"),
    ],
)
def test_bad_vocabulary_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        vocabulary.read_vocabulary(tmp_path / name)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (
            "wiki.train.tokens.gz Dev.txt my_test.txt latest.txt ._test.txt",
            "wiki.train.tokens.gz Dev.txt my_test.txt",
        ),
        ("a_train b_val c_test", "a_train b_val c_test"),
        ("x_train.csv x_dev.csv x_test.csv README the-last-train", "x_train.csv x_dev.csv x_test.csv"),
        (
            "train-00.txt train-01.txt val-00.txt test-00.txt",
            "train-00.txt,train-01.txt val-00.txt test-00.txt",
        ),
        ("train/a train/b/c valid/a test/z", "a,c a z"),
        ("train.txt test.txt LICENSE", "train.txt test.txt"),
        ("training.txt validation.txt testing.txt", "training.txt validation.txt testing.txt"),
        ("train eval test", "train eval test"),
        ("train dev eval", "train dev eval"),
        ("README data/train data/valid data/test", "train valid test"),
        ("train.py test.py model.py src/a.py", "model.py,a.py,test.py,train.py"),
        ("train/a test/b setup.py", "a b"),
        ("train/a.py test/b.py dev/c.py main.py", "c.py,main.py,b.py,a.py"),
        ("train/x/a.py test/b.py valid/c.py", "a.py c.py b.py"),
        ("train.py test.py dev.py", "dev.py,test.py,train.py"),
        ("train/a test/b dev/c prepare.py", "a c b"),
        ("train.txt test.txt train.py", "train.txt test.txt"),
        ("the_train the_test the_sea the_cat", "the_cat,the_sea,the_test,the_train"),
        ("story model.safetensors bpe.model config.json tensorboard/events.out.tfevents.1", "story"),
        ("night-train driving-test valid-ticket z", "driving-test,night-train,valid-ticket,z"),
        ("train_a train_b valid_x test_y", "train_a,train_b valid_x test_y"),
        ("test the-last-train z", "test,the-last-train,z"),
        ("eng.train eng.testa eng.testb", "eng.train eng.testa eng.testb"),
        ("training-mono.shuffled/a heldout-mono.shuffled/b", "a b"),
        ("the-last-train.txt a b c d e", "a,b,c,d,e,the-last-train.txt"),
        ("the-last-train a-test-of-love val-and-i z", "a-test-of-love,the-last-train,val-and-i,z"),
        ("a Thumbs.db .git/config runs/one/model.safetensors runs/one/vocab.json", "a"),
    ],
)
def test_files_of_a_folder(tmp_path, names, splits):
    touch(tmp_path, names.split())
    assert (
        " ".join(",".join(path.name for path in paths) for paths in find_splits(tmp_path).values()) == splits
    )


def touch(folder, names):
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


SHARDS = [
    *("{split}-{n}.txt", "{split}_0{n}.txt", "{split}.{n}.txt.gz", "{split}{n}.txt", "{split}/{n}.txt"),
    *("{split}-0000{n}-of-00002.txt", "{split}-0000{n}-of-00002-3d4cd8309148a7{n}f.txt"),
    *("{split}.txt.{n}", "{split}_part{n}.txt", "{split}Set ({n}).txt", "{n}_{split}_data.txt"),
]


@pytest.mark.parametrize("stem", ["", "wiki."])
@pytest.mark.parametrize("held_out", ["valid test", "dev test", "val held-out", "validation", "test"])
def test_shards_of_any_form_are_splits(tmp_path, stem, held_out):
    for at, (shard, alike) in enumerate(product(SHARDS, [False, True])):
        folder, other = tmp_path / str(at), shard if alike else "{split}.txt"
        want = [touch(folder, [stem + shard.format(split="train", n=n) for n in (0, 1)])]
        want += [touch(folder, [stem + other.format(split=split, n=0)]) for split in held_out.split()]
        assert list(find_splits(folder).values()) == want
        if alike or "/" not in shard:
            assert list(find_splits(list(chain(*want))).values()) == want


@pytest.mark.parametrize(
    "names",
    [
        "corpus.txt valid.txt test.txt",
        "train.en test.en train.de test.de",
        "en/train.txt en/test.txt de/a",
        "data/train/a data/test/b extra/c",
        "x_train x_test a b",
        "wiki_train news_test",
        "training.txt testing.txt a b c",
    ],
)
def test_names_that_half_say_splits_are_not_pooled(tmp_path, names):
    paths = touch(tmp_path, names.split())
    for data in tmp_path, paths:
        with pytest.raises(ValueError, match="splits"):
            find_splits(data)


def test_files_beside_the_splits_are_reported(tmp_path):
    files = folder_of(tmp_path, train="a", valid="a", test="a", train_extra="a", README="a")
    assert sources.describe_splits(tmp_path, files).endswith(f"left out {tmp_path / 'train_extra.txt'}")
    named = [str(path) for (path,) in files.values()]
    assert "left out" not in sources.describe_splits(named, find_splits(named))


def test_a_model_hides_no_text(tmp_path):
    texts = [tmp_path / name for name in ("a", "more/b", "more/best/c", "more/tensorboard/d")]
    for path in texts:
        path.parent.mkdir(exist_ok=True)
        path.write_text(sentences(50), "utf-8")
    for overwrite in (False, True):
        train(tmp_path, tmp_path / "more", overwrite=overwrite, **FAST)
        assert sources.find_files(tmp_path) == texts


def test_named_files_are_never_left_out_or_read_twice(tmp_path):
    paths = [tmp_path / name for name in ("train.txt", "valid.txt", "test.txt", "more.txt")]
    for path in paths:
        path.touch()
    assert list(find_splits(paths[:3]).values()) == [[path] for path in paths[:3]]
    with pytest.raises(ValueError, match="named twice"):
        find_splits([paths[3], paths[3]])
    with pytest.raises(ValueError, match="look like splits"):
        find_splits(paths)
    for path in paths[:3]:
        path.with_suffix(".de").touch()
    with pytest.raises(ValueError, match="several sets"):
        find_splits(tmp_path)


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_held_out_text_comes_from_all_through_a_collection(tmp_path, line_end):
    files = folder_of(tmp_path, **{story: f"{story} {story} {story}{line_end}" * 1500 for story in "abcdef"})
    read = read_corpus(files, Config())
    for ids in read.ids.values():
        assert set(read.tokenizer.decode(ids).split()) == set("abcdef")
    assert len(read.ids["train"]) / sum(map(len, read.ids.values())) == pytest.approx(0.9, abs=0.02)


def test_only_a_missing_split_is_drawn_from_the_training_file(tmp_path):
    read = read_corpus(folder_of(tmp_path, train="a a a a\n" * 20, test="b\n"), Config())
    assert [len(ids) for ids in read.ids.values()] == [95, 5, 2]


@pytest.mark.parametrize("chunk", [2, 7, 1000])
def test_held_out_lines_that_training_repeats_are_counted(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(holdout, "CHUNK", chunk)
    files = folder_of(
        tmp_path, train="a b c\n\nc c\nb a\n", valid="a b\n\nb a\nc c\nc c\n", test="a c b\nc\n"
    )
    read = read_corpus(files, Config())
    assert holdout.count_overlap(read.ids, read.tokenizer.eos_id) == {
        "valid": (3, 4, 0.75),
        "test": (0, 2, 0),
    }


def test_download_happens_once_and_is_checked(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    folder_of(tmp_path / "site", train="a\n", valid="a\n", test="tampered\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, checksum = f"http://127.0.0.1:{server.server_port}/{{}}.txt", hashlib.sha256(b"a\n").hexdigest()
        monkeypatch.setitem(sources.DOWNLOADS, "ptb", sources.Download(url, (checksum,) * 3))
        with pytest.raises(OSError, match="checksum is wrong"):
            find_splits("ptb")
        (tmp_path / "site" / "test.txt").unlink()
        with pytest.raises(OSError, match=f"Put these files in {tmp_path / 'cache' / 'data' / 'ptb'}"):
            find_splits("ptb")
        (tmp_path / "cache" / "data" / "ptb" / "test.txt").write_bytes(b"a\n")
        (tmp_path / "site" / "train.txt").unlink()
        assert [path.read_text() for (path,) in find_splits("ptb").values()] == ["a\n"] * 3
        monkeypatch.setenv("CELLFUSE_CACHE", __file__)
        with pytest.raises(OSError, match=r"Cannot download ptb \(Not a directory\)"):
            find_splits("ptb")
        server.shutdown()
