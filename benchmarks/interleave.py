"""One interleaved run of several contenders, on prompts that no search saw."""

from inferenceos.measure.statistics import interval, weighted_mean
from inferenceos.measure.trial import figures
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import ask, primers_of


def replay(server, task):
    for primer in primers_of(task):
        server.chat(primer)
    return list(map(server.chat, task))


def interleave(loaders, workload, blocks):
    """Each block loads every contender afresh, in an order that is reversed block by block."""
    replies = {name: [] for name in loaders}
    for block in range(blocks):
        for name in list(loaders)[:: -1 if block % 2 else 1]:
            with loaders[name]() as server:
                server.chat(ask(document("warm-up", 160), 3))
                tasks = {each.name: each.task("confirm", block) for each in workload.classes}
                replies[name].append({key: replay(server, task) for key, task in tasks.items()})
    counts = replies["defaults"]
    return {
        name: [
            {key: figures(got[key], count[key]) for key in got}
            for got, count in zip(each, counts, strict=True)
        ]
        for name, each in replies.items()
    }


def print_gains(results, references, groups):
    """Each figure is against whichever reference was faster at it."""
    metrics = {"generation": lambda each: each.token_seconds, "request": lambda each: each.seconds}
    for group, classes in groups.items():
        for metric, read in metrics.items():
            weights = dict.fromkeys(classes, 1)
            times = {
                name: [
                    weighted_mean({key: read(block[key]) for key in classes}, weights)
                    for block in blocks
                ]
                for name, blocks in results.items()
            }
            means = {name: interval(each).estimate for name, each in times.items()}
            rival = min((name for name in references if name in results), key=means.get)
            for name, each in times.items():
                gain = interval(
                    [theirs / ours for theirs, ours in zip(times[rival], each, strict=True)]
                )
                level = (
                    f"{1 / means[name]:.1f} tokens/s"
                    if metric == "generation"
                    else f"{means[name]:.2f} s"
                )
                print(
                    f"  {group:7} {metric:11}{name:10}{level:>16}  {gain.estimate:.2f}x "
                    f"({gain.low:.2f}-{gain.high:.2f}) of {rival}",
                    flush=True,
                )
