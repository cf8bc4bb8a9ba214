"""Made-up profiles and requests, for timing the selector and for testing it."""

from inferenceos.catalog.format import assemble
from inferenceos.catalog.select import Request
from inferenceos.units import GIB

DIGEST, URL = "sha256:" + "a" * 64, "https://example.com/model"
HARDWARE = {
    "class": "cpu-avx2-4t",
    "os": "linux",
    "architecture": "amd64",
    "accelerator_kind": "cpu",
    "minimum_accelerator_memory_bytes": 8 * GIB,
    "unified_memory": True,
}
CAPABILITY = {
    "backend_id": "llama-cpp-managed",
    "contract_version": "provider-runtime-backend-v1",
    "artifact_digest": DIGEST,
    "formats": ["gguf"],
    "quantizations": ["q8_0"],
    "hardware_classes": [HARDWARE["class"]],
    "maximum_context_tokens": 8192,
    "maximum_batch_size": 4096,
    "maximum_parallelism": 4,
    "maximum_memory_bytes": 6 * GIB,
    "gpu_offload": False,
}


def profile(name, priority=100, **changes):
    parts = {
        "model": {
            "id": "hf:owner/model",
            "content_digest": DIGEST,
            "format": "gguf",
            "quantization": "q8_0",
            "artifact_bytes": GIB,
            "license": "MIT",
            "hosted_inference_allowed": True,
            "license_assessment_digest": DIGEST,
        },
        "hardware": HARDWARE,
        "runtime": {
            "backend_id": CAPABILITY["backend_id"],
            "contract_version": CAPABILITY["contract_version"],
            "adapter_version": "llama-cpp-adapter-v1",
            "runtime_artifact_digest": DIGEST,
        },
        "tuning": {
            "context_tokens": 4096,
            "batch_size": 512,
            "parallelism": 1,
            "gpu_offload_layers": 0,
            "estimated_memory_bytes": 2 * GIB,
            "reserve_memory_bytes": GIB,
        },
        "provenance": {
            "recommendation_source_url": URL,
            "recommendation_digest": DIGEST,
            "method": "reviewed-static",
            "license": "MIT",
        },
    }
    changed = {key: {**part, **changes.get(key, {})} for key, part in parts.items()}
    return {"id": name, "priority": priority, **changed}


def catalog_of(*profiles):
    return assemble(profiles, "MIT", {"source_url": URL, "source_digest": DIGEST}, "made up")


def request(**changes):
    usual = {
        "model_ids": ["hf:owner/model"],
        "content_digests": [DIGEST],
        "format": "gguf",
        "quantization": "q8_0",
        "required_context_tokens": 2048,
        "hardware": [HARDWARE],
        "available_memory_bytes": 8 * GIB,
        "capabilities": [CAPABILITY],
    }
    return Request.model_validate({**usual, **changes})
