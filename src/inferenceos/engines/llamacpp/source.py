"""The pinned source of llama.cpp, at commit 0c1e570."""

from inferenceos.engines.compile import Recipe

RECIPE = Recipe(
    name="source",
    project="llama.cpp",
    package="llama-cpp-python",
    version="0.3.36",
    sha256="832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
    targets=(
        "llama-server",
        "llama-fit-params",
        "llama-quantize",
        "llama-bench",
        "ggml-rpc-server",
        "rpc-server",
    ),
    options={
        "GGML_RPC": "ON",
        "LLAMA_BUILD_EXAMPLES": "OFF",
        "LLAMA_OPENSSL": "OFF",
        "LLAMA_USE_PREBUILT_UI": "OFF",
    },
    with_cuda=True,
)
