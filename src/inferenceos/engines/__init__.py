"""Inference engines: one protocol, its adapters, and how they are installed and supervised."""

from inferenceos.engines.protocol import (
    Buffer,
    Build,
    Chat,
    Device,
    Endpoint,
    Estimate,
    Launch,
    Loaded,
    Message,
    Reply,
    Server,
    Timing,
)

__all__ = [
    "Buffer",
    "Build",
    "Chat",
    "Device",
    "Endpoint",
    "Estimate",
    "Launch",
    "Loaded",
    "Message",
    "Reply",
    "Server",
    "Timing",
]
