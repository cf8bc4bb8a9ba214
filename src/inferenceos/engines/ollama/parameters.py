"""Converts a launch to the PARAMETER values of a Modelfile."""

from inferenceos.engines.protocol import Launch


def parameters(launch: Launch) -> dict[str, int | bool]:
    words = {"on": True, "off": False}
    chosen = {k: words[v] if v in words else int(v or 0) for k, v in launch.options.items()}
    return {"num_ctx": launch.context, **chosen}
