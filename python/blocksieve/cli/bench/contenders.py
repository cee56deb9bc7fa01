"""Checked calls on one workload's tensors, ready to be timed."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import Callable

import numpy as np
from numpy.typing import NDArray

import blocksieve
from blocksieve.arrays import Array
from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.bench.entries import Entry, Prepared, Watch
from blocksieve.cli.bench.masks import Pattern, make_blocks, real_density
from blocksieve.cli.bench.platform import Platform
from blocksieve.cli.bench.video_contenders import VideoBench
from blocksieve.cli.common.reference import Factors, GradientReference, Reference, no_dropout
from blocksieve.cli.common.timing import Contender
from blocksieve.cli.common.workloads import Workload

# Few enough that the GPU's queue of launches does not fill and hold the host back.
_HOST_REPEATS = 100
# Selection is a small part of a call, and does not need a whole burst.
_SELECT_REPEATS = 20
_DROPOUT = blocksieve.Dropout(0.1, seed=0)


class Bench:
    """A workload's tensors on a device."""

    def __init__(self, workload: Workload, platform: Platform) -> None:
        self.workload = workload
        self.platform = platform
        self.device = platform.device
        self.inputs = workload.inputs(self.device)
        self.reference = Reference(self.device, *self.inputs, causal=workload.causal)
        if workload.backward:
            self._gradients = GradientReference(self.reference, workload)
            self._d_out = self.device.normal(workload.q_shape, workload.dtype, seed=len(self.inputs))
            for tensor in self.inputs:
                tensor.requires_grad_()
        self._blocks: dict[Pattern, NDArray[np.bool_]] = {}
        self._video = VideoBench(workload, platform, self.inputs, self.reference)

    def blocks(self, pattern: Pattern) -> NDArray[np.bool_]:
        if pattern not in self._blocks:
            self._blocks[pattern] = make_blocks(self.workload, pattern)
        return self._blocks[pattern]

    def prepare(self, entry: Entry) -> Prepared:
        """Raises WrongResultError or UnavailableError."""
        prepared = self._checked(entry)
        return replace(prepared, contender=self._watched(prepared.contender, entry.watch))

    def _checked(self, entry: Entry) -> Prepared:
        pattern = entry.pattern
        if pattern and entry.stage:
            return self._video.stage(pattern.density, entry.stage)
        if pattern and entry.kernel.is_our_video:
            if not self.workload.backward:
                return self._video.whole_call(pattern.density, entry.kernel)
            prepared = self._video.whole_call(pattern.density, entry.kernel, self._gradients)
            return replace(prepared, contender=self.platform.both_passes(prepared.contender, self.inputs, self._d_out))
        if pattern and entry.kernel is Kernel.SOL_ATTN:
            return self._video.sol_attn(pattern)
        if pattern and entry.kernel is Kernel.SELECT:
            select = partial(blocksieve.select, *self.inputs[:2], pattern.density, pattern.block, self.workload.causal)
            density = real_density(self.workload, pattern, self.device.download(select().to_dense()))
            return Prepared(Contender(select, self.device.seconds, repeats=_SELECT_REPEATS), density, None)
        mask = None if pattern is None else (self.blocks(pattern), pattern.block)
        density = 1.0 if pattern is None else real_density(self.workload, pattern, self.blocks(pattern))
        factors: Factors = no_dropout
        if entry.kernel is Kernel.DROPOUT:
            factors = self.platform.dropout_factors(_DROPOUT, self.reference.rows, self.workload.kv_tokens)
        contender = self._attention(entry)
        out = contender.result()
        error = self.reference.check(out, mask, entry.kernel.precision, factors)
        if self.workload.backward:
            gradients = self.platform.backward(out, self.inputs, self._gradients.d_out).result()
            error = self._gradients.check(gradients, mask, factors)
            if self.workload.video:
                contender = self.platform.both_passes(contender, self.inputs, self._d_out)
            else:
                contender = self.platform.backward(out, self.inputs, self._d_out)
        return Prepared(contender, density, error)

    def _attention(self, entry: Entry) -> Contender:
        blocks = None if entry.pattern is None else self.device.upload(self.blocks(entry.pattern))
        if not entry.kernel.is_our_attention:
            mask = None if entry.pattern is None else (blocks, entry.pattern.block)
            return self.platform.peer(entry.kernel, self.inputs, self.workload.causal, mask)
        attend = partial(
            blocksieve.attention,
            *self.inputs,
            causal=self.workload.causal,
            precision=entry.kernel.precision,
            backend=entry.kernel.backend,
            deterministic=entry.kernel is Kernel.DETERMINISTIC,
            dropout=_DROPOUT if entry.kernel is Kernel.DROPOUT else 0.0,
        )
        if entry.pattern is None:
            return Contender(attend, self.device.seconds)
        make_mask = partial(blocksieve.BlockMask.from_dense, blocks, entry.pattern.block)
        if entry.watch is Watch.WALL:
            return Contender(lambda: attend(make_mask()), self.device.seconds)
        return Contender(partial(attend, make_mask()), self.device.seconds)

    def _watched(self, contender: Contender, watch: Watch) -> Contender:
        def call_and_wait() -> Array:
            out = contender.call()
            self.device.wait()
            return out

        if watch is Watch.WALL:
            return replace(contender, call=call_and_wait, clock=self._host_seconds)
        if watch is Watch.HOST:
            return replace(contender, clock=self._host_seconds, repeats=_HOST_REPEATS)
        return contender

    def _host_seconds(self, work: Callable[[], object]) -> float:
        self.device.wait()
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        self.device.wait()
        return seconds
