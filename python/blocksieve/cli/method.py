"""Whether a trial runs `video_attention` or `select`, from the options and the input."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

from blocksieve._video_options import BLOCK
from blocksieve.cli.grids import OFF, Grid, sizes_text
from blocksieve.cli.inputs import Inputs


@dataclass(frozen=True)
class Method:
    density: float
    block: tuple[int, int]
    causal: bool
    grid: Grid | None = None  # for video_attention; without one, select
    notes: tuple[str, ...] = ()  # for the report: why not video_attention


def choose(options: argparse.Namespace, inputs: Inputs, causal: bool) -> Method:
    """An option that asks for video_attention is obeyed or refused. A grid in the input only suggests it."""
    plain = options.density, options.block, causal
    if options.grid == OFF:
        if options.grid_start is not None:
            raise ValueError(f"--grid-start is {options.grid_start} and --grid is {OFF}, expected only one of them")
        return Method(*plain)
    sizes = options.grid or inputs.grid
    if sizes is None:
        if options.grid_start is not None:
            raise ValueError(f"--grid-start is {options.grid_start}, but no grid is known: pass --grid F,H,W too")
        unused = f"Used select: {inputs.unused_grid}. Pass --grid F,H,W for video_attention."
        return Method(*plain, notes=(unused,) if inputs.unused_grid else ())
    if objection := _objection(options.block, inputs, causal):
        if options.grid or options.grid_start is not None:
            raise ValueError(
                f"{'--grid' if options.grid else '--grid-start'} is for video_attention, which {objection}"
            )
        return Method(*plain, notes=(f"Used select and not video_attention, which {objection}.",))
    grid = Grid(sizes, inputs.grid_start if options.grid_start is None else options.grid_start)
    tokens = inputs.q.shape[2]
    if grid.end > tokens:
        origin = "the input's grid_start" if options.grid_start is None else "--grid-start"
        room = f"the {tokens:,} of q" + (f" less the {grid.start:,} of {origin}" if grid.start else "")
        name, advice = ("--grid", "") if options.grid else ("the input's grid", f"; pass --grid F,H,W or --grid {OFF}")
        raise ValueError(
            f"{name} {sizes_text(sizes)} has {grid.end - grid.start:,} tokens, expected at most {room}{advice}"
        )
    return Method(*plain, grid)


def _objection(block: tuple[int, int], inputs: Inputs, causal: bool) -> str | None:
    if causal:
        return "cannot be --causal"
    if block != BLOCK:
        return "has blocks of {}x{}, where --block is {}x{}".format(*BLOCK, *block)
    if inputs.q.shape[2] != inputs.k.shape[2]:
        return f"needs as many keys as queries, where k has {inputs.k.shape[2]:,} and q has {inputs.q.shape[2]:,}"
    return None
