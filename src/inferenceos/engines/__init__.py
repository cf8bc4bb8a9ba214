"""Inference engines: one protocol, its adapters, and how they are installed and supervised."""

from inferenceos.engines.protocol import (
    Buffer,
    Build,
    Capabilities,
    Chat,
    Device,
    Endpoint,
    Estimate,
    Launch,
    Loaded,
    Message,
    ParsedFlags,
    Reply,
    Server,
    Timing,
    build_for,
)

__all__ = [
    "Buffer",
    "Build",
    "Capabilities",
    "Chat",
    "Device",
    "Endpoint",
    "Estimate",
    "Launch",
    "Loaded",
    "Message",
    "ParsedFlags",
    "Reply",
    "Server",
    "Timing",
    "build_for",
]
