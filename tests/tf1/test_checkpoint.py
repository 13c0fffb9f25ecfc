import contextlib
import hashlib
import json
import random
import re
import tracemalloc

import cramjam
import numpy as np
import pytest

from cellfuse.tf1 import read_checkpoint
from cellfuse.tf1.messages import parse
from cellfuse.tf1.table import MAGIC, checksum, read_table

INDEX, DATA = "model.ckpt.index", "model.ckpt.data-00000-of-00001"


def digest(value):
    return hashlib.sha256(b"|".join(value.flat) if value.dtype == object else value.tobytes()).hexdigest()


def digests(path):
    return {name: [list(value.shape), digest(value)] for name, value in read_checkpoint(path).items()}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def write_table(path, records, pack=None):
    """A table with right checksums around whatever it is given, a record to a block."""
    file = bytearray()

    def block(entries):
        data = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in entries)
        data += bytes(4) + b"\1\0\0\0"
        data = bytes(pack(data)) + b"\1" if pack else data + b"\0"
        handle = varint(len(file)) + varint(len(data) - 1)
        file.extend(data + checksum(data).to_bytes(4, "little"))
        return handle

    index = block([(key, block([(key, bytes(value))])) for key, value in records.items()])
    path.write_bytes(file + (b"\0\0" + index).ljust(40, b"\0") + MAGIC)


def test_values_are_tensorflows(saved, expected):
    for name, facts in expected.items():
        assert digests(saved / name).items() >= facts["hashes"].items()


@pytest.mark.parametrize("name", ["types_v1", "types_v2"])
def test_types_and_partitions(saved, name):
    variables = read_checkpoint(saved / name)
    assert variables.pop("columns").tolist() == np.arange(400).reshape(2, 200).tolist()
    assert variables.pop("strings").tolist() == [b"a", b"", b"x" * 300]
    assert variables.pop("empty").shape == (0, 3)
    assert len(variables) == 11
    assert all(value.dtype == dtype and value.flags.writeable for dtype, value in variables.items())


@pytest.mark.parametrize("name", ["basic", "block", "legacy_names", "adam", "sharded", "v1"])
def test_the_tutorials_checkpoints(shared, name):
    folder = shared / "reference" / "ptb"
    listed = json.loads((folder / "index.json").read_text())["checkpoints"][name]["tensors"]
    want = {key: [tensor["shape"], tensor["sha256"]] for key, tensor in listed.items()}
    assert digests(folder / "checkpoints" / name) == want


@pytest.mark.parametrize("name", ["gru", "no_graph", "block", "partitioned", "partitioned_v1"])
def test_any_part_names_the_checkpoint(saved, name):
    want = digests(saved / name)
    prefix = saved / name / ("variables/variables" if name == "block" else "model.ckpt")
    for path in [prefix, *(saved / name).rglob("*")]:
        assert digests(str(path)) == want


def test_the_latest_is_found_after_a_move(copy_of, saved):
    folder = copy_of("gru")
    for file in (saved / "tied").glob("model.ckpt.*"):
        (folder / file.name.replace("model.ckpt", "模型[1]")).write_bytes(file.read_bytes())
    escaped = "".join(f"\\{byte:o}" for byte in "模型".encode())
    for path in (f"/gone/{escaped}[1]", r"C:\\runs\\模型[1]"):
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{path}"\r\n', "utf-8-sig")
        assert digests(folder) == digests(saved / "tied")
    (folder / "checkpoint").unlink()
    with pytest.raises(ValueError, match=r"Name one: model\.ckpt, 模型"):
        read_checkpoint(folder)


@pytest.mark.parametrize(("name", "file"), [("types_v1", "model.ckpt"), ("types_v2", INDEX)])
def test_snappy_blocks(copy_of, name, file):
    path = copy_of(name) / file
    want, records = digests(path), dict(read_table(path))
    write_table(path, records, cramjam.snappy.compress_raw)
    assert digests(path) == want
    write_table(path, records, lambda data: varint(1 << 31) + data)
    with pytest.raises(ValueError, match="not Snappy data"):
        read_checkpoint(path)


def test_bfloat16_is_widened(copy_of):
    index = copy_of("types_v2") / INDEX
    bits, records = read_checkpoint(index)["i2"], dict(read_table(index))
    entry = parse("BundleEntry", records[b"i2"])
    entry.dtype = 14
    write_table(index, records | {b"i2": entry.SerializeToString()})
    value = read_checkpoint(index)["i2"]
    assert value.dtype == np.float32 and np.array_equal(value.view("<i2")[:, 1::2], bits)


def test_missing_files_are_named(copy_of, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no TensorFlow checkpoint"):
        read_checkpoint(tmp_path)
    for name, file in [("gru", INDEX), ("tied", DATA)]:
        folder = copy_of(name)
        (folder / file).unlink()
        with pytest.raises(FileNotFoundError, match=re.escape(f"{file} is missing")):
            read_checkpoint(folder)
    with pytest.raises(FileNotFoundError, match=r"Its folder has model\.ckpt"):
        read_checkpoint(folder / "model.ckpt-5")
    (folder / INDEX).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        read_checkpoint(folder)


@pytest.mark.parametrize("size", [4 << 40, 24])
def test_a_huge_shape_is_refused_before_allocating(copy_of, size):
    index = copy_of("types_v2") / INDEX
    records = dict(read_table(index))
    entry = parse("BundleEntry", records[b"f4"])
    entry.shape.dim[0].size = entry.shape.dim[1].size = 1 << 20
    entry.size = size
    write_table(index, {b"": records[b""], b"f4": entry.SerializeToString()})
    with pytest.raises(ValueError, match=r"has [\d,]+ bytes"):
        read_checkpoint(index)


def mutated(data, draw):
    at, kind = draw.randrange(len(data)), draw.randrange(4)
    if kind == 0:
        return data[:at]
    flipped = bytes([data[at] ^ 1 << draw.randrange(8)])
    return data[:at] + [flipped, draw.randbytes(3), b"\xff" * 8 + b"\x7f"][kind - 1] + data[at + 1 :]


@pytest.mark.parametrize(
    ("name", "file"), [("types_v1", "model.ckpt"), ("types_v2", INDEX), ("types_v2", DATA)]
)
def test_damage_is_named_or_harmless(copy_of, name, file):
    path, draw, refused = copy_of(name) / file, random.Random(0), 0
    want, data = digests(path), path.read_bytes()
    for _ in range(300):
        path.write_bytes(mutated(data, draw))
        try:
            assert digests(path) == want
        except ValueError as error:
            assert f"{path} is damaged" in str(error)
            refused += 1
    assert refused > 250


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize(("name", "file"), [("types_v1", "model.ckpt"), ("types_v2", INDEX)])
def test_wrong_records_with_right_checksums(copy_of, name, file):
    path, draw = copy_of(name) / file, random.Random(0)
    records = {key: bytes(value) for key, value in read_table(path)}
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        for key in draw.choices(list(records), k=300):
            write_table(path, records | {key: mutated(records[key], draw)})
            try:
                read_checkpoint(path)
            except (ValueError, FileNotFoundError) as error:
                assert str(path.parent) in str(error)
        assert tracemalloc.get_traced_memory()[1] < 10**7
