"""Tables and encodings, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import tarfile
from typing import NamedTuple

import pytest

from cellfuse import lm
from cellfuse.cli.tables import Table

TEXTS = ["the café, at last", 'say "rain"', "two\nlines"]
CSV = 'id,text\n1,"the café, at last"\n2,"say ""rain"""\n3,"two\nlines"\n'
JSONL = '{"text": "the caf\\u00e9, at last"}\n\n{"a": 1, "TEXT": "say \\"rain\\""}\n{"text": "two\\nlines"}'


class Scored(NamedTuple):
    logprob: float
    text: str


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(lm.read_lines(tmp_path / name, **options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("windows.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("semicolons.csv", 'sep=;\nid;Text ;\n1;the café, at last;\n;;\n2;"say ""rain""";\n3;"two\nlines"'),
        ("padded.csv", CSV.replace(',"', ', "').replace(",text", ", text")),
        ("lowered.csv", "\n,\n" + CSV),
        ("pandas.txt", '\ttext\n0\tthe café, at last\n1\t"say ""rain"""\n2\t"two\nlines"\n'),
        ("broken-name.csv", CSV.replace("id", '"id\n(optional)"', 1)),
        ("commas.txt", CSV),
        ("bars.txt", 'id|text\n1|the café, at last\n2|"say ""rain"""\n3|"two\nlines"\n'),
        ("spaced-names.txt", CSV.replace("id", "Review ID", 1)),
        ("index.csv", CSV.removeprefix("id")),
        ("one-column.csv", 'text\nthe café, at last\nsay "rain"\n"two\nlines"\n'),
        (
            "excel-unicode.txt",
            'id\ttext\n1\tthe café, at last\n2\tsay "rain"\n3\t"two\nlines"'.encode("utf-16"),
        ),
        ("lines.jsonl", JSONL),
        ("no-extension", JSONL),
        ("fenced", f"```jsonl\n{JSONL}\n```"),
        ("joined.csv", CSV.replace("\n2,", "\n\ufeffid,text\n2,")),
        ("dos.csv", CSV + "\x1a"),
        ("dos.jsonl", JSONL + "\x1a"),
        ("margin.csv", "," + CSV.replace("\n1", "\n,1").replace("\n2", "\n,2").replace("\n3", "\n,3")),
        ("fenced.csv", f"```csv\n{CSV}```\n\n"),
        ("fenced.json", f"```json\n{json.dumps(TEXTS, indent=1)}\n```"),
        (
            "powershell.csv",
            '#TYPE Selected.String\n"text"\n"the café, at last"\n"say ""rain"""\n"two\nlines"',
        ),
        ("qualtrics.csv", CSV.replace("\n", '\nId,Why?\n"{""ImportId"":""id""}",{}\n', 1)),
        ("packed.csv", gzip.compress(CSV.encode(), mtime=0)),
        ("unpacked.csv.gz", CSV),
        ("strings.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("jq.json", "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS)),
        ("piped", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("strings.json", json.dumps(TEXTS)),
        ("columns.json", json.dumps({"id": [1, 2, 3], "text": TEXTS}, indent=1)),
        ("pandas.json", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("lines.json", JSONL.replace("\n\n", "\n\ufeff")),
        ("array.txt", "[" + ",".join(filter(None, JSONL.split("\n"))) + "]"),
        ("array.json", "[" + ",".join(filter(None, JSONL.split("\n"))) + "]"),
    ],
    ids=lambda value: "" if len(value) > 20 else value,
)
def test_tables_give_their_text_column(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


def test_quotation_marks_between_tabs_swallow_no_rows(tmp_path):
    texts = ['"Rain," she said.', '"It goes on', "and on", 'and stops."', '"Never closed', "the end"]
    assert read(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts
    texts = ['"Rain."', *["snow"] * 50, 'say "snow"']
    assert read(tmp_path, "a.tsv", "\n".join(["text", *texts])) == texts


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_csv_writer_wrote_is_read_exactly_or_refused(tmp_path, delimiter, quoting):
    draw, refused = random.Random(0), 0
    for _ in range(150):
        names = draw.sample(["text", "id", "a\nb"], 3)[: draw.randint(1, 3)]
        names[-1] = names[-1] if "text" in names else "text"
        bits = ["a", "text", "1", '"', "\n", "\t", ", ", ";", "|"]
        rows = [["".join(draw.choices(bits, k=2)) + draw.choice('z"') for _ in names] for _ in range(3)]
        csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([names, *rows])
        try:
            got = read(tmp_path, "a.tsv" if delimiter == "\t" else "a.csv", out.getvalue())
        except ValueError:
            refused += 1
        else:
            assert got == [row[names.index("text")] for row in rows], out.getvalue()
    assert refused < 5


def test_data_may_hold_the_name_of_the_column(tmp_path):
    assert read(tmp_path, "a.csv", "type,text\ntext,rain\nTotal,7\nimage,snow\n") == ["rain", "7", "snow"]
    assert read(tmp_path, "a.csv", "id,text\n1,text\n") == read(tmp_path, "a.csv", "text\ntext\n") == ["text"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_an_empty_text_keeps_its_row(tmp_path, name):
    assert read(tmp_path, name, 'text\n""\nrain\n""\nsnow\n\n') == ["", "rain", "", "snow"]


def test_a_first_row_may_lack_its_first_cell(tmp_path):
    assert read(tmp_path, "a.csv", "note,text,n\n,rain,1\nodd,snow,2\n") == ["rain", "snow"]
    assert read(tmp_path, "a.csv", "note,text\n,rain\nodd,snow\n") == ["rain", "snow"]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("id,text\n,rain\n2,snow\n3,hail\n", ["rain", "snow", "hail"]),
        ("text\nsend a photo, text, or call\nb\n", ["send a photo, text, or call", "b"]),
        ("text,n\nrain,3\nAll,3\n", ["rain", "All"]),
        ('| id | text |\n|---|---|\n| 1 | "Go," he said |\n| 2 | "No" |\n', ['"Go," he said', '"No"']),
        ('"text"\t"n"\n"1"\t"rain"\t1\n"2"\t"snow"\t2\n', ["rain", "snow"]),
        ('"text"\n"a","rain"\n"b","snow"\n', ["rain", "snow"]),
        ('"text","n"\n"rain","1",\n', ["rain"]),
        ("id|text\n1|rain\n|---\n", ["rain", "---"]),
    ],
)
def test_every_row_under_the_header_is_a_text(tmp_path, content, texts):
    assert read(tmp_path, "a.csv", content) == texts


@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,{}\n1,rain"), ("a.jsonl", '{{"{}": "rain"}}')])
def test_a_column_matches_however_its_accents_are_stored(tmp_path, name, content):
    assert read(tmp_path, name, content.format("Re\u0301ponse"), column="r\xe9ponse") == ["rain"]
    assert read(tmp_path, name, content.format("R\xe9ponse"), column="re\u0301ponse") == ["rain"]


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1"])
@pytest.mark.parametrize("good", ["café", "“rain”", "привет мир", "春风"])
def test_a_named_encoding_garbles_no_utf8(tmp_path, encoding, good):
    good, bad, gap = good.encode(), "café".encode("cp1252"), [b"rain"] * 1000
    for lines in [good], [good, *gap, bad], [bad, *gap, good]:
        with pytest.raises(ValueError, match=f"line {lines.index(good) + 1} is UTF-8, not {encoding}"):
            read(tmp_path, "a.txt", b"\n".join(lines), encoding=encoding)


@pytest.mark.parametrize(("encoding", "text"), [("gbk", "春风吹\n学习"), ("cp1252", "„Es ist\nso groß“")])
def test_a_line_that_is_utf8_by_chance_makes_no_mixture(tmp_path, encoding, text):
    assert text.encode(encoding).split(b"\n")[1].decode()
    assert read(tmp_path, "a.txt", text.encode(encoding), encoding=encoding) == text.split("\n")
    with pytest.raises(ValueError, match="--encoding"):
        read(tmp_path, "a.txt", text.encode(encoding))


def test_an_empty_column_name_reads_lines(tmp_path):
    assert read(tmp_path, "a.txt", "id, text\n1, rain\n", column="") == ["id, text", "1, rain"]
    assert read(tmp_path, "a.txt", "id, text\n1, rain\n", column="text") == ["rain"]
    assert read(tmp_path, "a.txt", "Image, text, music\nrain\n") == ["Image, text, music", "rain"]


def test_a_quoted_cell_between_tabs_may_have_an_indented_line(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\ttext\n1\t"Dear Ann,\n\tthanks"\n') == ["Dear Ann,\n\tthanks"]


@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_every_stream_of_a_packed_file_counts(tmp_path, suffix, packer):
    stream = packer.compress(b"rain\n")
    assert read(tmp_path, f"a.{suffix}", stream * 3) == ["rain"] * 3
    assert read(tmp_path, f"a.{suffix}", (stream + bytes(8)) * 2) == ["rain"] * 2
    with pytest.raises(ValueError, match="not a whole"):
        read(tmp_path, f"a.{suffix}", stream[:-3])
    with pytest.raises(ValueError, match="not a whole"):
        read(tmp_path, f"a.{suffix}", stream + b"?" + stream[1:] + stream)


def test_an_nbest_header_in_another_order_is_not_skipped(tmp_path):
    (tmp_path / "a.tsv").write_text("name\tscore\trank\ttext\nu\t-10\t1\train\n")
    with pytest.raises(ValueError, match="another order"):
        lm.read_nbest(tmp_path / "a.tsv")


def test_a_column_and_an_encoding_can_be_named(tmp_path, monkeypatch):
    content = CSV.replace("text", "Body").encode("cp1252")
    assert read(tmp_path, "a.txt", content, column="body", encoding="cp1252") == TEXTS
    assert read(tmp_path, "marked.txt", "é".encode("utf-8-sig"), encoding="cp1252") == ["é"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert list(lm.read_lines("-", column="body", encoding="cp1252")) == TEXTS


def test_a_named_encoding_holds_for_a_file_that_is_utf8_by_chance(tmp_path):
    for encoding, text in {"gbk": "学校", "cp1252": "CAFÉ…"}.items():
        assert read(tmp_path, "a.txt", text.encode(encoding), encoding=encoding) == [text]


@pytest.mark.parametrize(
    "content",
    [
        "u;1;-12,345;rain, hail, snow\nu;2;-13,5;snow\n",
        'sep=,\nu,1,−12.345,"rain, hail, snow"\nu,2,-13.5,snow\n',
        "Lists;;;\ntext;score;rank;id\nrain, hail, snow;-12,345;1;u\nsnow;-1,35E1;2;u\n",
        "```\nu\t1\t-12.345\train, hail, snow\nu\t2\t-13.5\tsnow\n```\n",
    ],
    ids=["semicolons", "sep", "title", "fence"],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_nbest_lists_as_spreadsheets_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert lm.read_nbest(tmp_path / name) == [("u", 1, -12.345, "rain, hail, snow"), ("u", 2, -13.5, "snow")]


@pytest.mark.parametrize("other", ["-998", "-13.5"])
def test_a_comma_that_may_mark_thousands_is_refused(tmp_path, other):
    (tmp_path / "a.tsv").write_text(f"u\t1\t-1,234\train\nu\t2\t{other}\tsnow\n")
    with pytest.raises(ValueError, match=r"line 1.*decimal point"):
        lm.read_nbest(tmp_path / "a.tsv")


def test_source_code_is_no_table_and_markdowns_rule_no_row(tmp_path):
    assert read(tmp_path, "a.py", "text,label=f()\nprint(a,b)") == ["text,label=f()", "print(a,b)"]
    assert read(tmp_path, "a.js", '{"text": 1};') == ['{"text": 1};']
    assert read(tmp_path, "a.md", "| id | text |\n|---|:---|\n| 1 | rain |\n", column="text") == ["rain"]
    (tmp_path / "ref.csv").write_text("utt_id,text,duration\na,rain,1.5\n")
    assert lm.read_references(tmp_path / "ref.csv") == {"a": "rain"}


def test_our_own_tsv_is_read_back_exactly(tmp_path, capsys):
    texts = ["- rain", "'- rain", "'tis", "=1"]
    Table(Scored).write(Scored(0.0, text) for text in texts)
    assert read(tmp_path, "a.tsv", capsys.readouterr().out) == texts
    assert read(tmp_path, "a.tsv", "text\n'- rain\n") == ["'- rain"]


def test_sentence_markers_are_no_words(tmp_path):
    (tmp_path / "nbest").write_text("u\t1\t0\t<|en|><s> rain<|0.5|> <unk> </s><pad>\n")
    (tmp_path / "ref").write_text("u <S> rain </S>\n")
    assert lm.read_nbest(tmp_path / "nbest")[0].text == "rain <unk>"
    assert lm.read_references(tmp_path / "ref") == {"u": "rain"}


def test_references_between_spaces_are_quoted_as_between_tabs(tmp_path):
    (tmp_path / "ref").write_text('"a" "rain, snow"\nb hail\nc\n')
    assert lm.read_references(tmp_path / "ref") == {"a": "rain, snow", "b": "hail", "c": ""}
    (tmp_path / "ref").write_text('a "rain"\nb say "hail"\n')
    assert lm.read_references(tmp_path / "ref") == {"a": '"rain"', "b": 'say "hail"'}


def test_sclites_references(tmp_path):
    (tmp_path / "a.trn").write_text("rain snow (u-1)\n(u-2)\n")
    assert lm.read_references(tmp_path / "a.trn") == {"u-1": "rain snow", "u-2": ""}
    (tmp_path / "a.trn").write_text("rain (um) snow (u-1)\n")
    with pytest.raises(ValueError, match="markup"):
        lm.read_references(tmp_path / "a.trn")
    (tmp_path / "sphinx").write_text("<s> rain </s> (u-1)\n")
    assert lm.read_references(tmp_path / "sphinx") == {"u-1": "rain"}
    (tmp_path / "a.stm").write_text("u 1 ann 0.00 3.20 rain\n")
    with pytest.raises(ValueError, match="has times"):
        lm.read_references(tmp_path / "a.stm")


def test_windows_marks_are_not_read_as_control_codes(tmp_path):
    with pytest.raises(ValueError, match=r"line 2 .* cp1252"):
        read(tmp_path, "a.txt", "rain\n“snow”".encode("cp1252"), encoding="latin-1")


def test_probabilities_are_no_log_scores(tmp_path):
    (tmp_path / "nbest").write_text("u\t1\t0.7\train\nu\t2\t0.3\tsnow\n")
    with pytest.raises(ValueError, match="probabilities"):
        lm.read_nbest(tmp_path / "nbest")


def test_a_folders_notes_are_no_data(tmp_path):
    (tmp_path / "part").mkdir()
    texts = ["Notice.txt", "licence-to-kill.txt", "part/README.md"]
    for name in ["README.md", "LICENSE-MIT", "config.json", "a.txt~", *texts]:
        (tmp_path / name).write_text(name)
    with pytest.warns(match="Left out .*LICENSE-MIT, .*README"):
        assert list(lm.read_lines(tmp_path)) == texts
    assert list(lm.read_lines([tmp_path / "README.md", tmp_path / "part"])) == ["README.md", texts[2]]


def test_a_table_reads_the_same_beside_others(tmp_path):
    files = {
        "a.csv": "body\nrain",
        "b.txt": "id\tbody\n1\tsnow",
        "c.txt": '{"body": "hail"}',
        "d.txt": "a, b",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert list(lm.read_lines(tmp_path, column="body")) == ["rain", "snow", "hail", "a, b"]


def test_a_stray_control_character_is_still_text(tmp_path):
    assert read(tmp_path, "a.txt", "rain\0\n\x1b[1msnow\x1b[0m\n") == ["rain\0", "\x1b[1msnow\x1b[0m"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,rain\n", r"a\.csv needs .* 'text', but its columns are 'id', 'body'.*--column"),
        ("a.csv", "rain\nsnow\n", "columns are 'rain'"),
        ("a.csv", "1,rain\n2,text\n3,snow\n", "columns are '1', 'rain'"),
        ("a.csv", "id,text\n1,rain\nsnow\n", "line 3 is no row of the table"),
        ("a.tsv", "id\ttext\n1\tline one\nline two\n", "line 3 is no row"),
        ("a.tsv", "id\ttext\tlabel\n1\tline one\nline two\tpos\n", "line 2 is no row"),
        ("a.csv", "id,text,label\n1,line one\nline two,pos\n", "line 2 is no row"),
        ("a.csv", "id,text,,\n1,hello, world,\n", "line 2 has more columns"),
        ("a.txt", b"rain\n" * 2000 + "snow\n".encode("utf-16-le"), "line 2001 is UTF-16"),
        ("a.tsv", 'id\ttext\n1\t"open\n\n2\tclose"\n', "line 2: the quotation mark may be text"),
        ("a.tsv", 'text\nrain\n"I went out.\nI came home."\n', "line 3: the quotation mark may be text"),
        ("a.tsv", 'text\tl\n"a\tb\nc"\t1\n', "line 2: the quotation mark may be text"),
        ("a.csv", "Exported columns: id, text\nid,text\n1,a\n", "line 2 looks like the header"),
        ("a.csv", "Type:,Text,\n,id,text\n,1,a\n", "line 2 looks like the header"),
        ("a.txt", " id | text\n----+-----\n 1 | a\n", "line 2 is a rule"),
        ("a.csv", "id,text\n--,----\n1,a\n", "line 2 is a rule"),
        ("a.csv", "  text\n-------\n a\n(1 row)\n", "line 2 is a rule"),
        ("a.csv", "text\na\n(1 row)\n", "line 3 looks like a row of totals"),
        ("a.csv", "text\n1,a\n2,b\n", "a row name"),
        ("a.tsv", "text\n1\ta\n", "row.names=FALSE"),
        ("a.txt", "id, text\n1, rain\n", "may be a table"),
        ("a.txt", "Stimuli\n\nid\ttext\n1\train\n", "may be a table"),
        ("a.csv", "text,count\nrain,2\nTotal,2\n", "line 3 looks like a row of totals"),
        ("a.csv", "id,text,a\n1,rain,x\ntext,id,b\n", "line 3 looks like the header"),
        ("a.txt", "rain\r\n".encode("utf-16") + b"snow\r\n", "is UTF-16, but line 2 is not"),
        ("a.txt", "rain\n".encode("utf-16") + b"more snow\n", "is UTF-16, but line 2 is not"),
        ("a.csv", "Text,\n,\n" + CSV, "line 3 looks like the header"),
        ("a.csv", "rain\nsnow\nSend a photo, text\nthanks, bye\n", "columns are 'rain'"),
        ("a.csv", "Stimuli,\n" * 5 + CSV, "If line 6 is the header, remove the rows above it"),
        ("a.csv", "no,text\n1,rain\ntext,label\nsnow,pos\n", "line 3 looks like the header"),
        ("a.csv", "text,label\nsnow,pos\nid,text\n1,rain\n", "line 3 looks like the header"),
        ("a.txt", '"id" "text"\n"1" 1 "rain"\n', "write.table"),
        ("a.csv", "type,text\ntext,hello\ntext,type\nimage,bye\n", "line 3 .* another order"),
        ("a.csv", "id,text\n1,rain\nText,ID\nsnow,2\n", "line 3 .* another order"),
        (
            "a.csv",
            ",text,label\n,first,count\nid,,\n0,a b,1\n1,c d,1\n",
            "line 2 .* second row of the header",
        ),
        ("a.tsv", "\ttext\n\tfirst\n\tof\nu\ta b\n", "second row of the header"),
        ("a.csv", "id,text,time\n,,ms\nu,a b,1\n", "second row of the header"),
        ("a.csv", ",text,label\nlang,en,en\nid,,\n0,a b,1\n", "second row of the header"),
        ("a.json", '{"0": {"text": "a"}, "1": {"text": "b"}}', 'orient="index"'),
        ("a.json", '{"columns": ["text"], "index": [0], "data": [["a"]]}', 'orient="split"'),
        ("a.json", '{"schema": {}, "data": [{"text": "a"}]}', 'orient="table"'),
        ("a.json", '{"0": "a", "1": "b"}', 'orient="index"'),
        ("a.json", '[["a", 1]]', 'orient="values"'),
        ("a.txt", '{"version": 1, "data": [{"text": "a"}]}', "nested under 'data'"),
        ("a.tgz", gzip.compress(b"", mtime=0), "is an archive"),
        ("a.gz", gzip.compress(tarfile.TarInfo("a" * 100).tobuf(), mtime=0), "is an archive"),
        ("a.txt", tarfile.TarInfo("a").tobuf(tarfile.GNU_FORMAT), "is an archive"),
        ("a.txt", "春風".encode("iso2022_jp"), "--encoding iso2022_jp"),
        ("a.txt", "rain".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt", "你好世界".encode("utf-16-le"), "not plain text"),
        ("a.csv", '"id" "text"\n"1" 1 "rain"\n', "write.table"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c", "is an archive"),
        ("a.zst", b"\x28\xb5\x2f\xfd", "Zstandard"),
        ("a.parquet", b"PAR1\x15\4", "binary table"),
        ("a.zip", b"PK\3\4", "is an archive"),
        ("a.csv", ",type,body\na,text,hello\n", "columns are 'type', 'body'"),
        ("a.csv", "# id,type,body\na,text,hello\n", "columns are '# id'"),
        ("a.csv", "type,\ntext,1\n", "columns are 'type'"),
        ("a.csv", "text,text\na,b\n", "exactly one column"),
        ("a.csv", "Text,TEXT\na,b\n", "exactly one column"),
        ("a.csv", "id,text\n1,rain\n2,rain, again\n", "line 3 has more columns"),
        ("a.csv", 'id,text\n1,"rain\n2,snow\n', "line 2 has a stray quotation mark"),
        ("a.jsonl", '{"text": "rain"}\n{"body": "snow"}\n', "line 2 needs exactly one column"),
        ("a.jsonl", '{"text": "rain"}\n\n{"text": "sn\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": ["rain"]}\n', "should be a string"),
        ("a.jsonl", '"rain"\n7\n', "line 2 should be a JSON object"),
        ("a.jsonl", '["a", "b"]\n["c"]\n', "lists or columns"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "half a character"),
    ],
    ids=lambda value: "" if len(value) > 20 else None,
)
def test_a_table_that_cannot_be_told_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bar.csv", "| id | text |\n|---|---|\n| 1 | a \\| b |\n", "escaped bar"),
        ("late.tsv", 'id\ttext\n1\t"Hi"\n' + "2\ta\n" * 10_001 + '3\the said "go"\n', "far above"),
        ("twice.csv", "id;text;note (title, text, image)\n1;a b;x, y, z\n", "split at"),
        ("spark.tsv", 'id\ttext\n1\t"a \\"b\\" c"\n', "may or may not be text"),
        ("escaped.tsv", 'id\ttext\n1\tsay \\"no\\" now\n', "a backslash"),
        ("escaped.csv", 'id,text\n1,say \\"no\\" now\n', "a backslash"),
        ("lone.txt", 'text\n"a, b"\nc\n', "may be a table"),
    ],
    ids=lambda value: value[:9],
)
def test_a_table_with_two_readings_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        list(lm.read_lines(tmp_path / name))


@pytest.mark.parametrize("title", ["Report,\n,\n", "# Exported: 2024\n# From: a, b\n", "Who,,What,\n"])
def test_a_short_title_is_skipped(tmp_path, title):
    (tmp_path / "t.csv").write_text(title + "id,age,text,n\n1,2,rain,3\n")
    assert list(lm.read_lines(tmp_path / "t.csv")) == ["rain"]
