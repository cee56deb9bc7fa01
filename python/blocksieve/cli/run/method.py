"""Whether a trial runs `video_attention` or `select`, from the options and the input."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from itertools import chain

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._arguments.defaults import DEFAULT_DENSITY, LEAST_SPARSE_KEYS
from blocksieve.cli.common.grids import ALL, OFF, Grid, Sizes, sizes_text
from blocksieve.cli.run import ranges
from blocksieve.cli.run.inputs import Inputs


@dataclass(frozen=True)
class Video:
    """What video_attention is told of the tokens."""

    grid: Sizes | None
    grid_start: int = 0
    exact: ranges.Ranges = ()


@dataclass(frozen=True)
class Method:
    density: float | None  # None: video_attention's default for few keys, which is dense attention
    block: tuple[int, int]
    causal: bool
    video: Video | None = None  # without one, select
    notes: tuple[str, ...] = ()  # for the report: what the input says and was not followed, and why nothing is skipped


def choose(options: argparse.Namespace, inputs: Inputs, causal: bool) -> Method:
    """An option that asks for video_attention is obeyed or refused. What the input says only suggests it."""
    video, notes = _video(options, inputs, causal)
    keys = inputs.k.shape[2]
    density = options.density[0] if options.density else inputs.call and inputs.call.density
    if video and density is None and keys < LEAST_SPARSE_KEYS:
        notes.append(
            f"Nothing was skipped: by default, fewer than {LEAST_SPARSE_KEYS:,} keys are attended exactly, "
            f"and k has {keys:,}. Pass --density D to skip blocks."
        )
        return Method(None, options.block, causal, video, tuple(notes))
    return Method(density or DEFAULT_DENSITY, options.block, causal, video, tuple(notes))


def _video(options: argparse.Namespace, inputs: Inputs, causal: bool) -> tuple[Video | None, list[str]]:
    asking = _asking_option(options)
    if options.grid == OFF:
        if asking:
            raise ValueError(f"{asking} is for video_attention and --grid is {OFF}, expected only one of them")
        return None, []
    takes_exact = options.exact is None
    notes = [f"Left out the file's `exact_ranges`: it {inputs.unused_exact}."] * bool(
        takes_exact and inputs.unused_exact
    )
    unused_grid = None if options.grid else inputs.unused_grid
    if not (asking or inputs.call or inputs.grid or (takes_exact and inputs.exact)):
        advice = f"Pass --grid F,H,W or --grid {ALL} for video_attention."
        return None, [f"Used select: {unused_grid}. {advice}"] * bool(unused_grid) + notes
    if objection := _objection(options.block, inputs, causal):
        if asking:
            raise ValueError(f"{asking} is for video_attention, which {objection}")
        return None, [f"Used select and not video_attention, which {objection}."]
    exact = inputs.exact if takes_exact else tuple(chain(*options.exact))
    if fault := ranges.fault(exact, inputs.k.shape[2]):
        raise ValueError(f"--exact {fault}")
    video = Video(*_checked_grid(options, inputs), ranges.joined(exact))
    return video, [f"Used no grid: {unused_grid}."] * bool(unused_grid) + notes


def _asking_option(options: argparse.Namespace) -> str | None:
    if options.grid not in (None, OFF):
        return "--grid"
    if options.grid_start is not None:
        return "--grid-start"
    return "--exact" if any(options.exact or ()) else None


def _objection(block: tuple[int, int], inputs: Inputs, causal: bool) -> str | None:
    if causal:
        return "cannot be --causal"
    if block != VIDEO_BLOCK:
        return "has blocks of {}x{}, where --block is {}x{}".format(*VIDEO_BLOCK, *block)
    queries, keys = inputs.q.shape[2], inputs.k.shape[2]
    if keys < queries:
        return f"needs at least as many keys as queries, where k has {keys:,} and q has {queries:,}"
    return None


def _checked_grid(options: argparse.Namespace, inputs: Inputs) -> tuple[Sizes | None, int]:
    sizes, keys = None if options.grid == ALL else options.grid or inputs.grid, inputs.k.shape[2]
    start = inputs.grid_start if options.grid_start is None else options.grid_start
    origin = "the input's grid_start" if options.grid_start is None else "--grid-start"
    if sizes is None and start > keys:
        raise ValueError(f"{origin} is {start:,}, expected at most the {keys:,} tokens of k")
    if sizes and (end := Grid(sizes, start).end) > keys:
        room = f"the {keys:,} of k" + (f" less the {start:,} of {origin}" if start else "")
        advice = "" if options.grid else f"; pass --grid F,H,W, --grid {ALL} or --grid {OFF}"
        name = "--grid" if options.grid else "the input's grid"
        raise ValueError(f"{name} {sizes_text(sizes)} has {end - start:,} tokens, expected at most {room}{advice}")
    return sizes, start
