"""Checked calls of video_attention, of its stages and of its peer, ready to be timed."""

from __future__ import annotations

from functools import partial

import blocksieve
from blocksieve._api.staged_video import Staged
from blocksieve.arrays import Array
from blocksieve.cli.bench import sol_attn_reference
from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.bench.entries import Prepared
from blocksieve.cli.bench.masks import Pattern, real_density
from blocksieve.cli.bench.platform import Platform
from blocksieve.cli.bench.video_reference import VideoReference
from blocksieve.cli.common.reference import GradientReference, Reference
from blocksieve.cli.common.timing import Contender
from blocksieve.cli.common.workloads import Workload

ATTENDING_STAGE = "attend"
# The other stages are small parts of a call, and do not need a whole burst.
_STAGE_REPEATS = 8


class VideoBench:
    def __init__(
        self, workload: Workload, platform: Platform, inputs: tuple[Array, Array, Array], reference: Reference
    ) -> None:
        self._workload, self._platform, self._inputs, self._reference = workload, platform, inputs, reference
        self._clock = platform.device.seconds
        self._video_reference = VideoReference(reference, workload.dtype)
        self._staged: dict[float, tuple[Staged, float, float]] = {}  # with its real density and its error

    def whole_call(self, density: float, kernel: Kernel, gradients: GradientReference | None = None) -> Prepared:
        """With `gradients`, the backward pass is checked too."""
        arguments = *self._inputs, self._workload.grid, density, self._workload.prefix_tokens
        attend = partial(blocksieve.video_attention, *arguments, precision=kernel.precision, backend=kernel.backend)
        out, choice = attend(return_choice=True)
        error = self._video_reference.check(out, choice, kernel.precision)
        if gradients is not None:
            found = self._platform.backward(out, self._inputs, gradients.d_out).result()
            error = self._video_reference.check_gradients(found, choice, gradients)
        return Prepared(Contender(attend, self._clock), choice.density(), error)

    def stage(self, density: float, stage: str) -> Prepared:
        if density not in self._staged:
            staged = Staged(*self._inputs, self._workload.grid, density, self._workload.prefix_tokens)
            error = self._video_reference.check(staged.out, staged.choice)
            self._staged[density] = staged, staged.choice.density(), error
        staged, kept_share, error = self._staged[density]
        repeats = None if stage == ATTENDING_STAGE else _STAGE_REPEATS
        return Prepared(Contender(partial(staged.run, stage), self._clock, repeats=repeats), kept_share, error)

    def sol_attn(self, pattern: Pattern) -> Prepared:
        contender, blocks = self._platform.sol_attn(self._inputs, pattern.density, self._workload.prefix_tokens)
        error = sol_attn_reference.check(self._reference, self._inputs[0], contender.result(), blocks)
        return Prepared(contender, real_density(self._workload, pattern, blocks), error)
