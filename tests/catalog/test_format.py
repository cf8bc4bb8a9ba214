import copy
import json
import shutil

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiles import catalog_of, profile
from support.harness import cli, cli_json

from inferenceos.catalog import codec
from inferenceos.catalog.benchmark import read_benchmark
from inferenceos.catalog.check import check, refresh
from inferenceos.catalog.documents import Companion, write_assessment
from inferenceos.catalog.format import PACKAGED, decode, json_schema, load
from inferenceos.catalog.migrate import Defaults, migrate
from inferenceos.catalog.select import Overrides
from inferenceos.errors import BadInput

OURS = catalog_of(profile("a"), profile("b"))
TEXT = codec.file_form(OURS)
DEFAULTS = json.loads((PACKAGED.parents[4] / "examples/migration-defaults.json").read_text())


def leaves(value, at=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*at, key))
    else:
        yield at, value


def with_value(document, at, value):
    inner = document = copy.deepcopy(document)
    for key in at[:-1]:
        inner = inner[key]
    inner[at[-1]] = value
    return json.dumps(document).encode()


def test_all_five_published_catalogs_load_and_are_reproduced_byte_for_byte(published):
    paths = sorted(published.glob("catalogs/*.json"))
    theirs = json.loads((published / "schemas/provider-runtime-profiles.schema.json").read_text())
    assert len(paths) == 5
    for path in paths:
        assert decode(path.read_bytes(), path, ignore_digests=True) == load(path)
        assert codec.file_form(load(path)).encode() == path.read_bytes()
        jsonschema.validate(json.loads(path.read_bytes()), json_schema())
    jsonschema.validate(json.loads(PACKAGED.read_bytes()), theirs)


def test_the_one_with_a_checksum_typo_fails_the_manifest(published):
    manifest = published / "manifests/provider-host-dependencies.json"
    check(published / "catalogs/catalog-v3.golden.b3b7199.json", manifest)
    with pytest.raises(BadInput, match=r"windows.*runtime_artifact_digest"):
        check(published / "catalogs/catalog-v3.golden.c48dfc3.json", manifest)


def test_the_published_examples_are_read_or_refused_as_diagnostic(published):
    assert codec.read(Overrides, published / "examples/runtime-profile-overrides.json").batch_size
    with pytest.raises(BadInput, match="only diagnostic"):
        read_benchmark(next(published.glob("examples/*.result.json")))


def test_version_2_migrates_only_with_every_default(published, tmp_path):
    old = published / "examples/legacy-v2.json"
    (defaults := tmp_path / "defaults.json").write_text(json.dumps(DEFAULTS))
    cli("catalog", "migrate", old, "--defaults", defaults, "--output", "new.json")
    new = load(tmp_path / "new.json")
    assert new == migrate(old, Defaults(**DEFAULTS))
    assert new.provenance.source_digest == codec.digest_of_bytes(old.read_bytes())
    assert new.provenance.migrated_from.endswith("v2")
    entry = json.loads(old.read_bytes())["runtime"]["provenance"][0]
    assert new.profiles[0].runtime.runtime_artifact_digest == codec.digest(entry)
    for name in DEFAULTS:
        with pytest.raises(BadInput, match=f"{name}: Field required"):
            codec.validate(Defaults, {k: v for k, v in DEFAULTS.items() if k != name}, "defaults")


def test_our_own_catalog_and_examples_are_sound():
    assert cli_json("catalog check")["profiles"]
    assert codec.read(Overrides, PACKAGED.parents[4] / "examples/overrides.json").context_tokens
    jsonschema.Draft202012Validator.check_schema(cli_json("catalog schema"))


def test_any_single_changed_field_is_refused_by_the_profiles_name():
    document = json.loads(TEXT)
    for at, value in leaves(document):
        other = (
            not value
            if isinstance(value, bool)
            else value + 1
            if isinstance(value, int)
            else value[:-1] + "01"[value[-1] == "0"]
        )
        with pytest.raises(BadInput, match="profile " if at[0] == "profiles" else "x: "):
            decode(with_value(document, at, other), "x")


def test_a_file_as_an_editor_saves_it_reads_the_same():
    saved = b"\xef\xbb\xbf" + json.dumps(json.loads(TEXT), sort_keys=True, indent=4).encode()
    assert decode(saved.replace(b"\n", b"\r\n") + b"\r\n\r\n", "x") == OURS


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            '"priority": 100',
            '"priority": 100, "\\u0070riority": 100',
            "profile a, priority: the key",
        ),
        ('"priority": 100', '"priority": 100, "command": "rm"', "profile a, command: Extra"),
        ('"priority": 100', '"priority": 1e2', "profile a, priority"),
        ('"priority": 100', '"priority": true', "profile a, priority"),
        ('"gpu_offload_layers": 0', '"gpu_offload_layers": -0', "tuning.gpu_offload_layers"),
        ('"class"', '"class_"', "hardware.class"),
        ('"id": "a"', '"id": "a\\n"', "pattern"),
        ('"id": "a"', '"id": "c"', "must sort after"),
        ('"reserve_memory_bytes": 1', '"reserve_memory_bytes": 99', "add up to more"),
        ("hf:owner", "hf:127.0.0.1", "cannot be an address"),
        ("example.com", "localhost", "local host"),
        ("example.com", "user@example.com", "no user"),
        ("example.com", "example.com:8443", "no port"),
        ("example.com", "example.com/\\ud800", "source_url"),
        ("]\n}", "]\n}{}", "not valid JSON"),
        ('"profiles": [', '"profiles": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_each_refusal_says_where_and_why(old, new, said):
    with pytest.raises(BadInput, match=said):
        decode(TEXT.replace(old, new, 1).encode(), "x", ignore_digests=True)


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from([at for at, _ in leaves(json.loads(TEXT))]), st.integers(1, 4), ANY)
def test_whatever_a_field_holds_the_answer_is_the_catalog_or_a_refusal(at, depth, value):
    try:
        assert decode(with_value(json.loads(TEXT), at[:depth], value), "x") == OURS
    except BadInput as error:
        assert str(error).startswith("x")


def test_the_encoding_escapes_as_the_format_says():
    expected = '{"u":"a\\u0026\\u003c\\u2028\\n\\u0001/\u00e9\x7f"}'.encode()
    assert codec.digest({"u": "a&<\u2028\n\x01/\u00e9\x7f"}) == codec.digest_of_bytes(expected)


def test_refresh_rewrites_the_catalog_and_its_copy_and_nothing_else(tmp_path):
    path, golden, other = (tmp_path / name for name in ("c.json", "golden.json", "evidence.json"))
    path.write_text(TEXT.replace('"priority": 100', '"priority": 7'))
    other.write_text("{}")
    with pytest.raises(BadInput):
        refresh(path, golden=other, force=True)
    assert "catalog refresh" in cli("catalog", "check", path, status=2).stderr
    cli("catalog", "refresh", path, "--golden", golden)
    assert check(path, golden=golden).catalog_digest != OURS.catalog_digest
    assert other.read_text() == "{}"


def test_refresh_replaces_a_copy_only_with_force_and_keeps_the_catalogs_mode(tmp_path):
    path, golden = tmp_path / "c.json", tmp_path / "golden.json"
    path.write_text(edited := TEXT.replace('"priority": 100', '"priority": 7'))
    path.chmod(0o600)
    mode = path.stat().st_mode
    golden.write_text(TEXT)
    assert "--force" in cli("catalog", "refresh", path, "--golden", golden, status=2).stderr
    assert (path.read_text(), golden.read_text()) == (edited, TEXT)
    cli("catalog", "refresh", path, "--golden", golden, "--force")
    assert check(path, golden=golden).catalog_digest != OURS.catalog_digest
    assert path.stat().st_mode == mode


def test_an_edited_assessment_is_not_replaced(tmp_path):
    for _ in range(2):
        write_assessment(tmp_path / "c.json", "It may be served.")
    (stored := next(tmp_path.glob("documents/*.md"))).write_text("My later notes.")
    with pytest.raises(BadInput, match="was edited"):
        write_assessment(tmp_path / "c.json", "It may be served.")
    assert stored.read_text() == "My later notes."


def test_an_edited_companion_is_an_inconsistent_reference(tmp_path):
    folder = shutil.copytree(PACKAGED.parent, tmp_path / "copy")
    for path in folder.glob("documents/*.json"):
        path.write_text(path.read_text().replace("true", "false"))
    with pytest.raises(BadInput, match="other content"):
        refresh(folder / "catalog.json")


@pytest.mark.parametrize(
    "cards",
    [
        {"engine": "/bin/sh"},
        {"draft": "/etc/passwd"},
        {"device": "CUDA0"},
        {"flags": "--lora x"},
        {"threads": "4 --lora x"},
        {"threads": True},
        {"ngram": "simple:3:7;rm"},
    ],
)
def test_a_companion_holds_only_typed_card_values(cards):
    document = {"schema_version": "inferenceos-cards-v1", "cards": cards, "shared_context": True}
    with pytest.raises(BadInput, match=f"cards.{next(iter(cards))}"):
        codec.validate(Companion, document, "x")
