"""Tiny random models in each cache layout, which the real engine loads."""

import gguf
import numpy as np

WIDTH, FF, HEADS, VOCABULARY = 128, 64, 4, 259


def write_model(path, architecture, keys, tensors, **writer_options):
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    common = {
        "context_length": 16384,
        "embedding_length": WIDTH,
        "feed_forward_length": FF,
        "attention.head_count": HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    for key, value in {**common, **keys}.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)  # So that a letter is one token, as in a real vocabulary.
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3] + [6] * 256)
    rng = np.random.default_rng(0)
    for name, shape in {"token_embd": (WIDTH, VOCABULARY), **tensors}.items():
        # At these scales the whole prompt affects the answer, and a recurrent state decays.
        values = rng.normal("norm" in name, 0.08, shape[::-1]).astype(np.float32)
        values = -abs(values) if name.endswith("ssm_a") else values
        writer.add_tensor(
            name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight", values
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(count, layer, norm="output_norm"):
    tensors = {f"blk.{i}.{name}": shape for i in range(count) for name, shape in layer(i).items()}
    return {norm: (WIDTH,), **tensors}


def norms(*names):
    return dict.fromkeys(names, (WIDTH,))


def attention(kv_heads, size, gated=False):
    return {
        "attn_q": (WIDTH, HEADS * size * (1 + gated)),
        "attn_k": (WIDTH, kv_heads * size),
        "attn_v": (WIDTH, kv_heads * size),
        "attn_output": (HEADS * size, WIDTH),
    }


def head_norms(size):
    return {"attn_q_norm": (size,), "attn_k_norm": (size,)}


def head_size(size):
    return {"attention.key_length": size, "attention.value_length": size}


FEED_FORWARD = {"ffn_gate": (WIDTH, FF), "ffn_up": (WIDTH, FF), "ffn_down": (FF, WIDTH)}
PLAIN = {**norms("attn_norm", "ffn_norm"), **FEED_FORWARD}
GEMMA = {**PLAIN, **norms("post_attention_norm", "post_ffw_norm")}


def llama():
    keys = {"block_count": 4, "attention.head_count_kv": 2}
    return "llama", keys, blocks(4, lambda _: PLAIN | attention(2, 32))


def wide_heads():
    keys = {"block_count": 4, "attention.head_count_kv": 2, **head_size(128)}
    return "qwen3", keys, blocks(4, lambda _: PLAIN | attention(2, 128) | head_norms(128))


def per_layer_heads():
    """More layers than some readers keep, and a first layer with no attention."""
    heads = [0] + [1, 2, 4] * 23
    keys = {
        "block_count": 70,
        "attention.head_count_kv": heads,
        "attention.head_count": [HEADS] * 70,
    }

    def layer(i):
        return PLAIN | (attention(heads[i], 32) if heads[i] else {"attn_output": (WIDTH, WIDTH)})

    return "deci", keys, blocks(70, layer)


def windowed():
    keys = {"block_count": 12, "attention.head_count_kv": 2, "attention.sliding_window": 128}
    return "gemma3", keys, blocks(12, lambda _: GEMMA | attention(2, 32) | head_norms(32))


def ignored_window():
    keys = {"block_count": 4, "attention.head_count_kv": 4, "attention.sliding_window": 128}
    layer = PLAIN | {"attn_qkv": (WIDTH, 3 * WIDTH), "attn_output": (WIDTH, WIDTH)}
    layer = {**layer, "ffn_up": (WIDTH, 2 * FF)}
    del layer["ffn_gate"]
    return "phi3", keys, blocks(4, lambda _: layer)


def shared_layers():
    pattern = [True, True, False] * 3
    keys = {
        "block_count": 9,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 128,
        "attention.sliding_window_pattern": pattern,
        "attention.shared_kv_layers": 3,
        "attention.key_length_swa": 32,
        "attention.value_length_swa": 32,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count": 64,
        "rope.dimension_count_swa": 32,
        **head_size(64),
    }

    def layer(i):
        size = 32 if pattern[i] else 64
        return GEMMA | attention(2, size) | head_norms(size)

    return "gemma4", keys, {**blocks(9, layer), "rope_freqs": (32,)}


def mla():
    rank, rope, rest = 64, 32, 32
    keys = {
        "block_count": 4,
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rope,
        "attention.value_length": rank,
        "attention.key_length_mla": rope + rest,
        "attention.value_length_mla": 32,
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": 0,
        "rope.dimension_count": rope,
        "leading_dense_block_count": 4,
        "expert_feed_forward_length": FF,
        "expert_shared_count": 0,
    }
    layer = PLAIN | {
        "attn_q": (WIDTH, HEADS * (rope + rest)),
        "attn_kv_a_norm": (rank,),
        "attn_kv_a_mqa": (WIDTH, rank + rope),
        "attn_k_b": (rest, rank, HEADS),
        "attn_v_b": (rank, 32, HEADS),
        "attn_output": (HEADS * 32, WIDTH),
    }
    return "deepseek2", keys, blocks(4, lambda _: layer)


def convolution_hybrid():
    heads = [0, 0, 2, 0, 2, 0]
    keys = {"block_count": 6, "attention.head_count_kv": heads, "shortconv.l_cache": 3}
    convolution = {
        "shortconv.conv": (3, WIDTH),
        "shortconv.in_proj": (WIDTH, 3 * WIDTH),
        "shortconv.out_proj": (WIDTH, WIDTH),
    }

    def layer(i):
        return PLAIN | (attention(2, 32) | head_norms(32) if heads[i] else convolution)

    return "lfm2", keys, blocks(6, layer, norm="token_embd_norm")


def interval_hybrid(heads_for_drafts=1):
    """With one multi-token head, which holds no main cache."""
    state, groups, heads = 128, 2, 4
    inner, mixed = state * heads, state * (2 * groups + heads)
    keys = {
        "block_count": 8 + heads_for_drafts,
        "nextn_predict_layers": heads_for_drafts,
        "attention.head_count_kv": 2,
        "rope.dimension_sections": [6, 5, 5, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": heads,
        "ssm.group_count": groups,
    }
    recurrent = {
        "attn_qkv": (WIDTH, mixed),
        "attn_gate": (WIDTH, inner),
        "ssm_conv1d": (4, mixed),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta": (WIDTH, heads),
        "ssm_alpha": (WIDTH, heads),
        "ssm_norm": (state,),
        "ssm_out": (inner, WIDTH),
    }
    head = {"nextn.eh_proj": (2 * WIDTH, WIDTH), **norms("nextn.enorm", "nextn.hnorm")}

    def layer(i):
        mixer = attention(2, 32, gated=True) | head_norms(32) if i in (3, 7, 8) else recurrent
        return (
            norms("attn_norm", "post_attention_norm")
            | FEED_FORWARD
            | mixer
            | (head if i == 8 else {})
        )

    return "qwen35", keys, blocks(8 + heads_for_drafts, layer)


def recurrent():
    inner, state, rank = 2 * WIDTH, 64, 8
    keys = {
        "block_count": 8,
        "attention.head_count": 0,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }
    layer = norms("attn_norm") | {
        "ssm_in": (WIDTH, 2 * inner),
        "ssm_conv1d": (4, inner),
        "ssm_conv1d.bias": (inner,),
        "ssm_x": (inner, rank + 2 * state),
        "ssm_dt": (rank, inner),
        "ssm_dt.bias": (inner,),
        "ssm_a": (state, inner),
        "ssm_d": (inner,),
        "ssm_out": (inner, WIDTH),
    }
    return "mamba", keys, blocks(8, lambda _: layer)


LAYOUTS = (
    llama, wide_heads, per_layer_heads, windowed, ignored_window, shared_layers, mla,
    convolution_hybrid, interval_hybrid, recurrent,
)  # fmt: skip
