"""What real Atari steps take in memory, and how fast they are sampled.

    python scripts/bench/pixels.py                     # everything; needs 10 GB of free memory
    python scripts/bench/pixels.py --parts games       # without the million steps

The first run plays the games, for about ten minutes, and keeps their frames under out/atari.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import atari
from launch import OUT, Run, python_of
from report import listing, values_of
from targets import Target, table
from timing import machine

GAMES = ("pong", "ms_pacman")
MILLION = {"frames": None, "lz4": None, "cpprb": "peers", "sb3": "peers"}  # and its environment


def targets():
    for game in GAMES:
        for mode, most_bytes, most_time in (("frames", 7500, 1), ("lz4", 2500, 3)):
            if mode == "lz4" and game != "ms_pacman":
                continue
            ours, plain = f"games/{game}/{mode}", f"games/{game}/plain"
            for how in ("stats", "system"):
                title = f"{game}, {mode}: bytes a step, by {how}"
                yield Target(title, f"{ours}/{how}", None, most_bytes)
            for way in ("in-process", "served"):
                title = f"{game}, {mode}: sampling 32 {way}, against plain storage"
                yield Target(title, f"{ours}/sample-{way}", f"{plain}/sample-{way}", most_time)


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = ("games", *MILLION)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=50_000, help="of each game")
    parser.add_argument("--million", type=int, default=1_000_000, help="steps of Ms. Pac-Man")
    parser.add_argument("--out", type=Path, default=OUT / "pixels.json")
    given = parser.parse_args()
    if min(given.steps, given.million) < 1000:
        parser.error("--steps and --million must be at least 1000")
    return given


def play(game, steps):
    if not all(path.exists() for path in atari.files(game, steps)):
        subprocess.run([python_of("peers"), atari.__file__, game, str(steps)], check=True)


def main():
    given, hardware, run = arguments(), machine(), Run(seconds=0.3)
    for game in GAMES if "games" in given.parts else ():
        play(game, given.steps)
        run.job(game, "groups.pixels:compare", game=game, steps=given.steps)
    for name, environment in MILLION.items():
        if name in given.parts:
            play("ms_pacman", given.million)
            run.job(name, "groups.pixels:hold_many", environment, holder=name, steps=given.million)
    steps = {"games": given.steps, "million": given.million}
    run.save(given.out, machine=hardware, steps=steps, frame_skip=atari.FRAME_SKIP)
    sections = {
        f"{given.steps:,} steps of each game": listing(run.figures, "games"),
        f"{given.million:,} steps of Ms. Pac-Man, in process": listing(run.figures, "million"),
        "Targets": table(targets(), values_of(run.figures)),
    }
    text = "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text)
    given.out.with_suffix(".md").write_text(text + "\n")
    print(f"{text}\n\nWrote {given.out}.")
    if run.failures:
        sys.exit(f"Failed: {'; '.join(run.failures)}.")


if __name__ == "__main__":
    main()
