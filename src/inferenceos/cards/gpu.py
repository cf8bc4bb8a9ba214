from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, Spelling, for_llama_servers
from inferenceos.engines import Build
from inferenceos.errors import Unsupported
from inferenceos.machine.gpus import nvidia_gpus
from inferenceos.setup import Value

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class _Spelling(Spelling):
    variables = (_VISIBLE,)
    inherits = True

    def write(self, value: Value, build: Build) -> Arguments:
        # CUDA and nvidia-smi number the devices differently; a UUID means the same to both.
        uuids = [gpu.uuid for gpu in nvidia_gpus() if gpu.uuid]
        if int(value) >= len(uuids):
            raise Unsupported(f"there is no NVIDIA GPU {value}; this machine has {len(uuids)}")
        return Arguments(environment={_VISIBLE: uuids[int(value)]})


class Gpu(Card):
    """Using one GPU keeps the others free for other work, but the model cannot use their memory.
    Only the user sets this card; the search never does.
    """

    id = "gpu"
    setting = "the one NVIDIA GPU that the engine may see, by its number in nvidia-smi"
    acts_on = Acts.GPU
    value_type = Annotated[int, Field(ge=0)]
    spellings = {**for_llama_servers(_Spelling()), "ollama": _Spelling()}
    requires = "you to choose a GPU with --gpu"
    quality_risk = Risk.ROUNDING

    def applies(self, situation: Situation) -> bool:
        return False

    def offers(self, situation: Situation) -> Iterable[Offer]:
        return ()
