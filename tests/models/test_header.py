import struct

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import synthetic
from support.harness import cli, cli_json

from inferenceos.errors import BadInput
from inferenceos.models import open_model
from inferenceos.models.header import TENSOR_TYPES
from inferenceos.models.info import describe_model


def split_model(folder, **options):
    synthetic.write_model(
        folder / "split.gguf", *synthetic.llama(), split_max_tensors=15, **options
    )
    return sorted(folder.glob("split-*.gguf"))


def test_the_reader_agrees_with_the_gguf_library_on_a_real_model(starter):
    theirs = gguf.GGUFReader(starter.path)
    assert {t.name: t.size_bytes for t in starter.tensors} == {
        t.name: t.n_bytes for t in theirs.tensors
    }
    assert (starter.layer_count, starter.vocabulary.length, starter.main_type) == (
        30,
        49152,
        "q8_0",
    )


def test_block_sizes_agree_with_the_gguf_library():
    theirs = {int(kind): (kind.name.lower(), *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    assert {key: theirs[key] for key in TENSOR_TYPES} == TENSOR_TYPES


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole_model(tmp_path, tiny, small_first_shard):
    shards = split_model(tmp_path, small_first_shard=small_first_shard)
    for shard in shards:
        model = open_model(shard)
        assert (model.path, model.weight_bytes) == (shards[0], open_model(tiny).weight_bytes)


def test_a_tensor_of_an_unknown_type_is_sized_by_the_gap_to_the_next(tiny):
    before, data = open_model(tiny).weight_bytes, tiny.read_bytes()
    at = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 16
    tiny.write_bytes(data[:at] + struct.pack("<I", 199) + data[at + 4 :])
    model = open_model(tiny)
    assert model.weight_bytes == before
    assert model.bytes_by_type["type 199"] == 128 * 64 * 4


BAD_FILES = {
    "git lfs pull": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n",
    "web page": lambda _: b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>",
    "is empty": lambda _: b"",
    "old GGML": lambda _: b"tjgg" + bytes(100),
    "not a GGUF": lambda _: b"PK\x03\x04" + bytes(100),
    "byte order": lambda data: b"GGUF\0\0\0\3" + data[8:],
    "version 9": lambda data: b"GGUF\x09\0\0\0" + data[8:],
    "incomplete: it has": lambda data: data[:-100],
    "inside its header": lambda data: data[:900],
    "tensors, and the limit": lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:],
    "metadata keys": lambda data: data[:16] + struct.pack("<Q", 1 << 40) + data[24:],
    "bytes in one string": lambda data: data[:24] + struct.pack("<Q", 1 << 50) + data[32:],
    "same name": lambda data: data.replace(b"blk.1.ffn_up", b"blk.2.ffn_up"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_its_cause(tiny, cause):
    tiny.write_bytes(BAD_FILES[cause](tiny.read_bytes()))
    with pytest.raises(BadInput, match=cause):
        open_model(tiny)


@pytest.mark.parametrize("command", ["model-info", "tune", "start"])
def test_a_bad_model_is_one_message_and_installs_nothing(tmp_path, home, command, monkeypatch):
    monkeypatch.setenv("INFERENCEOS_PORT", "0")
    shards = split_model(tmp_path)
    shards[1].unlink()
    projector = synthetic.write_model(tmp_path / "p.gguf", "clip", {}, {})
    cases = {
        shards[0]: shards[1].name,
        projector: "projector",
        tmp_path: "folder",
        "no.gguf": "no model",
    }
    for path, cause in cases.items():
        (line,) = cli(command, "--model", path, status=2).stderr.splitlines()
        assert cause in line
    assert not (home / "cache/engines").exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 7000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused_but_never_crashes(tiny, damage):
    data = np.fromfile(tiny, np.uint8)
    for at, byte in damage:
        data[at] = byte
    data.tofile(damaged := tiny.with_name("damaged.gguf"))
    try:
        assert describe_model(open_model(damaged), None, "f16").kv_cache_bytes >= 0
    except BadInput as error:
        assert str(error).endswith(".")


def test_a_name_from_the_file_cannot_command_the_terminal(tmp_path):
    path = synthetic.write_model(tmp_path / "modèle \x1b[31m [bold]模型.gguf", *synthetic.llama())
    shown = cli("model-info", "--model", path).stdout
    assert "\x1b" not in shown
    assert "[bold]模型" in shown
    assert cli_json("model-info", "--model", path)["files"] == [str(path)]
