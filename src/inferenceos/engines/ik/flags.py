"""Learns ik_llama.cpp's flags from its `--help`, and adds what that leaves out."""

import re

from inferenceos.engines.llamacpp import flags
from inferenceos.engines.llamacpp.flags import Flag

# These take one value, although the help shows none or several. Some are not listed at all.
_TAKE_ONE_VALUE = (
    "-mla --mla-use", "-amb --attention-max-batch", "-ser --smart-expert-reduction",
    "-grt --graph-reduce-type", "-mea --max-extra-alloc", "-cuda --cuda-params",
    "-draft --draft-params", "--spec-type", "-ncmoe --n-cpu-moe", "-a --alias", "-dev --device",
    "-ngl --gpu-layers --n-gpu-layers", "-ngld --gpu-layers-draft --n-gpu-layers-draft",
    "-devd --device-draft", "-mg --main-gpu", "-sm --split-mode", "-ts --tensor-split",
    "-ot --override-tensor", "-op --offload-policy", "--max-gpu", "-n --predict --n-predict",
    "--dry-multiplier", "--dry-base", "--dry-allowed-length", "--dry-penalty-last-n",
    "--dry-sequence-breaker", "--adaptive-target", "--adaptive-decay", "--banned-string-file",
    "--banned-n", "-cram-n-min --cache-ram-n-min",
)  # fmt: skip
_TAKE_NO_VALUE = (
    "-rtr --run-time-repack", "-cmoe --cpu-moe", "-thp --transparent-huge-pages",
    "--embedding --embeddings", "--no-mmproj-offload", "-rcache --rope-cache", "-wb --warmup-batch",
    "-no-ooae --no-offload-only-active-experts",
)  # fmt: skip


def parse_usage(text: str) -> dict[str, Flag]:
    # Rewrite the help in llama-server's layout: no indent, and no comma after the last spelling.
    text = re.sub(r"(?m)^ {1,9}(?=-)", "", text).replace(" - ", "-")
    known = flags.parse_usage(re.sub(r"(?m)^(-.*?--[\w-]+),(?! +-)", r"\1", text))
    for count, groups in enumerate((_TAKE_NO_VALUE, _TAKE_ONE_VALUE)):
        for spellings in map(str.split, groups):
            help_text = next((known[each].help for each in spellings if each in known), None)
            known |= dict.fromkeys(spellings, Flag(count, help_text or spellings[-1]))
    return known
