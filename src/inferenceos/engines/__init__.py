"""Inference engines: one protocol, its adapters, and how they are installed and supervised."""

from inferenceos.engines.protocol import (
    Build,
    Capabilities,
    Endpoint,
    Launch,
    ParsedFlags,
    Server,
    SlotFiles,
    build_for,
)
from inferenceos.engines.records import (
    Buffer,
    Chat,
    Device,
    Estimate,
    Loaded,
    Message,
    Reply,
    Timing,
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
    "SlotFiles",
    "Timing",
    "build_for",
]
