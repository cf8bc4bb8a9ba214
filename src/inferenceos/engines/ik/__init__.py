"""The adapter for ik_llama.cpp, a fork of llama.cpp with its own CPU kernels."""
