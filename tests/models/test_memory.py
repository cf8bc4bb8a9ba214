import pytest
from support import synthetic

from inferenceos.cards import launch_for
from inferenceos.errors import BadInput
from inferenceos.measure.trial import check_cache
from inferenceos.models import Model, open_model
from inferenceos.models.info import describe_model
from inferenceos.models.memory import CACHE_TYPES, CacheShape, cache_bytes
from inferenceos.options import Timeouts
from inferenceos.setup import Setup
from inferenceos.units import GIB, MIB


def load(engine, model, context=8192, **values):
    setup = Setup(engine=engine.program, context=context).changed(values)
    with engine.serve(launch_for(setup, engine, model, context), Timeouts(60, 60)) as server:
        return server.loaded


@pytest.mark.parametrize("layout", synthetic.LAYOUTS)
def test_model_info_matches_what_the_engine_allocates(tmp_path, engine, layout):
    model = open_model(synthetic.write_model(tmp_path / "a model é.gguf", *layout()))
    predicted = describe_model(model, 8192, "f16").kv_cache_bytes
    assert predicted == pytest.approx(load(engine, model).size_of("cache"), rel=0.01)


@pytest.mark.parametrize("kv_type", CACHE_TYPES)
def test_each_cache_type_matches(tiny, engine, kv_type):
    model = open_model(tiny)
    reported = load(engine, model, kv_type=kv_type).size_of("cache")
    assert describe_model(model, 8192, kv_type).kv_cache_bytes == pytest.approx(reported, rel=0.01)


@pytest.mark.parametrize(
    ("layout", "values"),
    [
        (synthetic.windowed, {"slots": 3, "context": 3000}),
        (synthetic.windowed, {"full_window": True}),
        (synthetic.windowed, {"micro_batch": 2048, "kv_type": "q8_0/f16"}),
        (synthetic.per_layer_heads, {"flash_attention": False}),
        (synthetic.interval_hybrid, {"slots": 1}),
    ],
)
def test_the_check_of_each_trial_follows_the_settings(tmp_path, engine, layout, values):
    model = open_model(synthetic.write_model(tmp_path / "m.gguf", *layout()))
    assert check_cache(model, load(engine, model, **values)).verdict == "match"


def test_a_figure_that_the_engine_did_not_report_is_never_a_pass(tiny, engine, starter):
    loaded = load(engine, open_model(tiny))
    assert check_cache(starter, loaded).verdict == "mismatch"
    assert check_cache(starter, loaded.model_copy(update={"buffers": ()})).verdict == "unavailable"


def described(architecture, **keys):
    named = {f"{architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
    return Model((), {"general.architecture": architecture, **named}, [])


def test_published_sizes_of_real_models():
    heads = {"attention__key_length": 64, "attention__value_length": 64}
    lfm2 = described("lfm2", block_count=16, attention__head_count_kv=[0, 0, 8] * 5 + [8], **heads)
    assert cache_bytes(lfm2, CacheShape(32768)) == 384 * MIB
    oss = described(
        "gpt-oss",
        block_count=24,
        attention__head_count_kv=8,
        attention__sliding_window=128,
        **heads,
    )
    assert cache_bytes(oss, CacheShape(131072)) == 3 * GIB + 24 * MIB


def test_a_quantised_cache_needs_whole_blocks():
    odd = described("llama", block_count=1, attention__head_count=2, embedding_length=160)
    with pytest.raises(BadInput, match="divisible by 32"):
        cache_bytes(odd, CacheShape(4096, "q8_0", "q8_0"))
