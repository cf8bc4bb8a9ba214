"""What a draft model loses in acceptance, and gains in speed, at each quantization.

python benchmarks/drafts.py [--engine ik] [QUANT ...]

The 135M guesses each token of the 1.7B's greedy answers to the built-in chat and edit prompts.
"""

import argparse
from statistics import fmean

from models import smollm

from inferenceos.cards import launch_for, supported_part
from inferenceos.engines.installed import open_build
from inferenceos.measure.quality.probes import teacher_force
from inferenceos.measure.runner import batch_curve
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.models import open_model
from inferenceos.settings import Settings
from inferenceos.setup import Setup

CONTEXT, PROMPTS_PER_CLASS, ANSWER_TOKENS = 2048, 3, 64


def run(engine, quants):
    settings = Settings()
    build, quantizer = (open_build(name, settings.cache_dir) for name in (engine, "source"))
    repack = {"repack": True} if build.kind == "ik" else {}
    setup = supported_part(Setup(engine=build.program, context=CONTEXT).changed(repack), build)[0]

    def serve(size, quant):
        model = open_model(smollm(size, quant, quantizer))
        return build.serve(launch_for(setup, build, model, CONTEXT), settings.timeouts)

    answers = {"chat": [], "edit": []}
    with serve("1.7B", "Q4_K_M") as server:
        for name, pairs in answers.items():
            for each in BUILT_IN[name].classes:
                for index in range(PROMPTS_PER_CLASS):
                    prompt = server.prompt_tokens(each.task("search", index)[0])
                    pairs.append((prompt, server.generate(prompt, ANSWER_TOKENS)))
    for quant in quants:
        with serve("135M", quant) as server:
            shares = {name: agreement(server, pairs) for name, pairs in answers.items()}
            step_seconds = fmean(batch_curve(server, (1,))[1] for _ in range(5))
        guessed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        print(f"{quant}: guessed {guessed}; {1000 * step_seconds:.1f} ms a token", flush=True)


def agreement(server, pairs):
    return fmean(
        max(guess, key=guess.get) == token
        for prompt, answer in pairs
        for guess, token in zip(teacher_force(server, prompt, answer), answer, strict=True)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("quants", nargs="*", default=["Q8_0", "Q5_0", "Q4_0"])
    parser.add_argument("--engine", default="ik")
    arguments = parser.parse_args()
    run(arguments.engine, arguments.quants)
