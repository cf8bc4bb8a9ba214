"""The adapter for llama.cpp's llama-server."""
