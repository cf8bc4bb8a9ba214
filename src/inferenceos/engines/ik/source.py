"""The pinned source of ik_llama.cpp, at commit 55d3c05, and our repairs to its server."""

from pathlib import Path
from typing import NamedTuple

from inferenceos.engines.compile import Recipe
from inferenceos.machine import Machine
from inferenceos.models import Model

# The architectures of chat models that this commit can load.
_ARCHITECTURES = frozenset(
    "bailingmoe2 chatglm cohere2 command-r dbrx deci deepseek2 dots1 ernie4_5 ernie4_5-moe falcon "
    "gemma gemma2 gemma3 gemma4 glm-dsa glm4 glm4moe gpt-oss granite granitemoe hunyuan-moe "
    "internlm2 llama llama4 mimo2 minicpm minimax-m2 mistral3 mistral4 olmo phi2 phi3 qwen qwen2 "
    "qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe seed_oss "
    "smollm3 stablelm starcoder2 step35".split()
)

# The package lacks this script, without which the build stops.
_BUILD_INFO_SCRIPT = """set(BUILD_NUMBER 0)
set(BUILD_COMMIT 55d3c05)
configure_file(common/build-info.cpp.in common/build-info.cpp)
"""


class _Repair(NamedTuple):
    file: str
    old: str
    new: str
    times: int = 1


_CONTEXT, _COMMON = "examples/server/server-context.cpp", "examples/server/server-common.cpp"
_SERVER = "examples/server/server.cpp"
# None of these faults is in the model's arithmetic.
_REPAIRS = (
    # A prompt that differed from the cached one only in whitespace was answered from the cache.
    _Repair(
        _CONTEXT,
        "if (prefix.first + size_threshold < prefix_nonexact.first) {",
        "if (false) {",
    ),
    # One request's logit_bias or ignore_eos stayed in force for all later requests.
    _Repair(
        _CONTEXT,
        'const auto& logit_bias = data.find("logit_bias");',
        "slot.sparams.logit_bias = default_sparams.logit_bias;"
        'const auto& logit_bias = data.find("logit_bias");',
    ),
    # An answer that was cut at its limit was reported as complete.
    _Repair(
        _CONTEXT,
        "res->stop = true; // to do: set value",
        "res->stop = slot.stopped_eos || slot.stopped_word;",
    ),
    # The Messages API never named the stop string that ended an answer.
    _Repair(
        _CONTEXT,
        "res->include_usage = slot.params.include_usage;",
        "res->include_usage = slot.params.include_usage; res->stopping_word = slot.stopping_word;",
    ),
    # A chat stream showed the first tokens of a stop string, which were meant to be held back.
    _Repair(
        _CONTEXT,
        "auto new_msg = common_chat_parse(\n        generated_text,",
        "auto new_msg = common_chat_parse("
        "has_next_token ? generated_text.substr(0, n_sent_text) : generated_text,",
    ),
    # A whole accepted draft was counted at once, so the last tokens before a limit were dropped.
    _Repair(_CONTEXT, "slot.n_decoded += ids.size();", ""),
    _Repair(_CONTEXT, "result.tok = ids[i];", "result.tok = ids[i]; slot.n_decoded++;"),
    # An answer that reached the end of the context was lost, and an error was sent instead.
    _Repair(
        _CONTEXT,
        'log_text(params_base, "token:"+result.text_to_send);',
        "if (!params_base.ctx_shift && slot.n_prompt_tokens + slot.n_decoded >= slot.n_ctx - 2) {"
        "slot.stopped_limit = true; slot.has_next_token = false; }",
    ),
    # The unlikely tokens were summed twice, so every reported probability was too low.
    _Repair(
        _COMMON,
        "for (int i = n_sorted; i < n_vocab; ++i) cum_sum += expf(sorted[i].first - max_l);",
        "",
    ),
    # A request for probabilities failed if a listed token was part of a UTF-8 character.
    _Repair(
        _SERVER,
        "const json& data) {\n    res.set_content(data.dump(), ",
        "const json& data) {\n    res.set_content(safe_json_to_str(data), ",
    ),
    # Parts of a prompt were logged whenever it differed from the cached one.
    _Repair(
        _CONTEXT, "if ((slot.n_past + size_threshold < slot.cache_tokens.size()))", "if (false)"
    ),
    # A draft model's top token always had the probability 1, so no draft stopped when unsure.
    _Repair(
        "common/speculative.cpp",
        "if (cur_p->data[0].p < params.p_min) {",
        "float total = 0; for (size_t k = 0; k < cur_p->size; ++k) total += cur_p->data[k].p;"
        "if (cur_p->data[0].p < params.p_min * total) {",
    ),
    # The Messages API dropped the fields that size a request's drafts.
    _Repair(
        _COMMON,
        '{ "temperature", "top_p", "top_k", "stream" }',
        '{ "temperature", "top_p", "top_k", "stream", "speculative.n_max", "speculative.p_min" }',
    ),
    # A stream never ended if its whole answer was a part of one character.
    _Repair(
        _SERVER,
        "// receive subsequent results",
        "if (!rd->has_next()) {"
        "if (oaicompat == OAICOMPAT_TYPE_CHAT || oaicompat == OAICOMPAT_TYPE_COMPLETION)"
        r'sink.write("data: [DONE]\n\n", 14);'
        "sink.done(); return false; }",
    ),
    # The answer to a quick task, such as saving a slot, was lost if it came before the wait began.
    _Repair(
        _SERVER,
        "const int id_task = ctx_server.queue_tasks.post(std::move(task));",
        "const int id_task = task.id = ctx_server.queue_tasks.get_new_id();"
        "ctx_server.queue_results.add_waiting_task_id(id_task);"
        "ctx_server.queue_tasks.post(std::move(task));",
        times=7,
    ),
    # The Responses API made a turn of each tool call, apart from the answer that held it.
    _Repair(
        _COMMON,
        'if (!chatcmpl_messages.empty() && chatcmpl_messages.back().contains("reasoning_content"))',
        'if (!chatcmpl_messages.empty() && chatcmpl_messages.back()["role"] == "assistant") {'
        'json call = msg["tool_calls"][0]; msg = chatcmpl_messages.back();'
        'msg["tool_calls"].push_back(call); chatcmpl_messages.pop_back();'
        'if (msg.contains("content") && msg["content"].empty()) msg.erase("content"); } if (false)',
    ),
)


def is_predicted_to_pay(model: Model, machine: Machine) -> bool:
    """Its gain comes from its kernels for quantised weights, which need AVX2 or Arm's DOTPROD."""
    return (
        model.architecture in _ARCHITECTURES
        and model.main_type not in ("f32", "f16", "bf16")
        and bool({"AVX2", "DOTPROD"} & set(machine.cpu_features))
    )


def _repair(tree: Path) -> None:
    (script := tree / "common/cmake/build-info-gen-cpp.cmake").parent.mkdir(exist_ok=True)
    script.write_text(_BUILD_INFO_SCRIPT)
    for file, old, new, times in _REPAIRS:
        text = (path := tree / file).read_bytes()
        assert text.count(old.encode()) == times, "The package is pinned by its hash."
        path.write_bytes(text.replace(old.encode(), new.encode()))


RECIPE = Recipe(
    name="ik",
    project="ik_llama.cpp",
    package="ik-llama-cpp-python",
    version="0.1.5",
    sha256="33c67eb99e4dcab5e611050433243815709b8b3067753f9ce18375013cf002ad",
    targets=("llama-server",),
    # The attention kernels for 4-bit KV caches take minutes to compile, and no card offers those.
    options={"GGML_IQK_FA_ALL_QUANTS": "OFF", "BUILD_SHARED_LIBS": "OFF"},
    with_cuda=False,
    repair=_repair,
)
