"""Inference engines: one protocol, its adapters, and how they are installed and supervised."""

from inferenceos.engines.protocol import (
    Buffer,
    Build,
    Chat,
    Device,
    Estimate,
    Launch,
    Loaded,
    Message,
    Reply,
    Server,
)

__all__ = [
    "Buffer",
    "Build",
    "Chat",
    "Device",
    "Estimate",
    "Launch",
    "Loaded",
    "Message",
    "Reply",
    "Server",
]
