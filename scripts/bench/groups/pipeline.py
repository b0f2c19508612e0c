"""The round of `scripts/bench/pipeline.py`. `--only` chooses among the cases.

- round: 32 groups of 200 to 4,000 tokens, in turns with TransferQueue.
- long: the same with 32,000 tokens in every row.
- growth: a group's cost in a round of 320 groups, in turns with a round of 32.
- scattered-growth: the same, when all of a round's groups are incomplete at once.
"""

import dataclasses
from contextlib import ExitStack, closing
from functools import partial

import pipeline
from contestants import consumers, served
from pipeline import Round
from rival import Rival

AGAINST_RIVALS = {"round": Round(), "long": Round(shortest=32_000, longest=32_000)}
GROWING = {"growth": Round(), "scattered-growth": Round(scattered=True)}


def measure(job):
    served.start_ray()
    actors = pipeline.start_actors()
    with ExitStack() as stack:
        rivals = {
            name: stack.enter_context(closing(Rival(name, python)))
            for name, python in job.arguments["rivals"].items()
        }
        for cases, sides_of in ((AGAINST_RIVALS, partial(_beside, rivals)), (GROWING, _growing)):
            for name, case in cases.items():
                if job.arguments["only"] in name:
                    with ExitStack() as held:
                        sides = sides_of(job, actors, case.scaled(job.scale), held)
                        job.compare(f"pipeline/{name}", sides)


def _beside(rivals, job, actors, case, stack):
    sides = {"raybuffer": job.side(stack.enter_context(consumers.rounds(actors, case)))}
    return sides | {name: stack.enter_context(r.side(job, case)) for name, r in rivals.items()}


def _growing(job, actors, case, stack):
    def for_a_group(case):
        window = job.side(stack.enter_context(consumers.rounds(actors, case)))
        return lambda: {"time": window()["time"] / case.groups}

    tenfold = dataclasses.replace(case, groups=10 * case.groups)
    return {"10x": for_a_group(tenfold), "1x": for_a_group(case)}
