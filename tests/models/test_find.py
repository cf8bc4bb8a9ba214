import json
import shutil

import huggingface_hub
import pytest
from support.harness import User

from inferenceos.errors import BadInput
from inferenceos.models.find import find_model, offer_model
from inferenceos.models.hub import STARTER, _download, pick_files
from inferenceos.models.library import drafts_for, local_models


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, target)


@pytest.fixture
def collection(tmp_path, tiny):
    manifest = tmp_path / "ollama_models/manifests/registry.ollama.ai/library/tiny/latest"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab12"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    manifest.with_name("broken").write_text("{")
    snapshot = tmp_path / "hf_hub_cache/models--acme--Tiny-GGUF/snapshots/0a1b"
    place(tiny, snapshot / "mmproj-Q8_0.gguf")
    return {
        "tiny:latest": place(tiny, tmp_path / "ollama_models/blobs/sha256-ab12"),
        "Tiny-Q8_0.gguf": place(tiny, snapshot / "Tiny-Q8_0.gguf"),
        "studio.GGUF": place(tiny, tmp_path / "user/.lmstudio/models/a/b/studio.GGUF"),
        "cached.gguf": place(tiny, tmp_path / "xdg_cache_home/llama.cpp/cached.gguf"),
    }


def test_models_are_found_in_the_usual_folders(home, collection):
    assert {each.name: each.path for each in local_models(home)} == collection


def test_ollama_names_and_cached_hub_references_need_no_network(home, collection):
    assert find_model("Tiny", home, User()).path == collection["tiny:latest"]
    assert find_model("acme/Tiny-GGUF:q8_0", home, User()).path == collection["Tiny-Q8_0.gguf"]
    with pytest.raises(BadInput, match=r"Ollama model \(tiny:latest\)"):
        find_model("tiny:7b", home, User())


def test_the_user_picks_among_their_models(home, collection):
    user = User()
    user.choose = lambda _, names: names.index("studio.GGUF")
    assert offer_model(home, user).path == collection["studio.GGUF"]


def test_a_quantization_is_matched_whole_and_brings_every_shard():
    names = ["m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf", "Q8_0/m-00001-of-00002.gguf"]
    assert pick_files(names, "q4_k") == ["m-Q4_K.gguf"]
    assert pick_files(names, "Q4_XS") == []
    assert pick_files(names, "Q8_0") == [f"Q8_0/m-0000{n}-of-00002.gguf" for n in (1, 2)]


def test_a_draft_must_be_far_smaller_and_share_the_tokenizer(tmp_path, home, tiny, starter):
    small = place(starter.path, tmp_path / "small.gguf")
    heavy = [t._replace(size_bytes=t.size_bytes * 5) for t in starter.tensors]
    large = type(starter)((tmp_path / "large.gguf",), starter.metadata, heavy)
    large.path.symlink_to(starter.path)
    assert [draft.path for draft in drafts_for(large, home)] == [small]
    assert list(drafts_for(starter, home)) == []


@pytest.mark.parametrize("timeout", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_download_works_with_a_timeout_of_many_years(monkeypatch, tmp_path, timeout):
    monkeypatch.setattr(f"huggingface_hub.constants.{timeout}", 1_500_000_000)
    # The overflow happens only while connecting, so no connection may be reused.
    monkeypatch.setitem(huggingface_hub.get_session().headers, "Connection", "close")
    folder = _download(STARTER, ["config.json"], tmp_path, User())
    assert json.loads((folder / "config.json").read_bytes())["model_type"] == "llama"
