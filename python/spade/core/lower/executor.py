"""E2EExecutor: sparse attention under one scheme, for the heads that the caller names."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve._api import stages
from spade._attending import unblock
from spade._batches import Batch
from spade._budget import checked_budget
from spade._groups import Group, check_inputs, check_real_tokens, checked_scheme
from spade._records import block_total, sparsity
from spade._reordering import checked_heads
from spade.core.lower.config import SparseHeadConfig

Watch = Callable[[str, Callable[[], Any]], Any]  # runs a named stage, and gives its result


class E2EExecutor:
    """Made by `spade.core.compile`, which gives it the stages that an engine runs."""

    def __init__(
        self,
        sparse_config: SparseHeadConfig,
        summarizer_exe: Callable[..., Any],
        estimator_exe: Callable[..., Any],
        attention_exe: Callable[..., Any],
    ) -> None:
        self.sparse_config = sparse_config
        self.summarizer_exe = summarizer_exe
        self.estimator_exe = estimator_exe
        self.attention_exe = attention_exe

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        res_o: Tensor,
        head_ids: Sequence[int] | Tensor,
        inter_top_val: float | Tensor,
        intra_top_val: float,
        diag_width: int | Tensor,
        realSeqlen: int | None,
    ) -> Tensor:
        """Writes these heads of `res_o`, and gives the share of their blocks that were skipped."""
        policy = inter_top_val, intra_top_val, diag_width
        return self._run(q, k, v, res_o, head_ids, policy, realSeqlen, lambda _, stage: stage())

    def time_item(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        res_o: Tensor,
        head_ids: Sequence[int] | Tensor,
        inter_top_val: float | Tensor,
        intra_top_val: float,
        diag_width: int | Tensor,
        realSeqlen: int | None,
        warmup: int = 5,
        repeat: int = 10,
    ) -> dict[str, float]:
        """The mean milliseconds of each stage of a call."""
        if repeat < 1:
            raise ValueError(f"repeat is {repeat}, expected 1 or more")
        times: dict[str, float] = {}

        def seconds_of(stage: Callable[[], Any], calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                stage()
            if not q.is_cpu:
                res_o[0, 0, 0, 0].item()  # waits, on any kind of device
            return time.perf_counter() - start

        def watch(name: str, stage: Callable[[], Any]) -> Any:
            seconds_of(stage, warmup)
            times[name] = 1000 * seconds_of(stage, repeat) / repeat
            return stage()

        self._run(q, k, v, res_o, head_ids, (inter_top_val, intra_top_val, diag_width), realSeqlen, watch)
        return times

    def _run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        res_o: Tensor,
        head_ids: Sequence[int] | Tensor,
        policy: tuple[Any, Any, Any],
        real_tokens: int | None,
        watch: Watch,
    ) -> Tensor:
        config = self.sparse_config
        if (real_tokens is None) != (config.context_length is None):
            raise AssertionError(f"realSeqlen is {real_tokens}, expected None exactly if context_length is None")
        check_inputs(q=q, k=k, v=v, res_o=res_o)
        tokens = q.shape[1]
        scheme, real = checked_scheme(config, tokens), tokens if real_tokens is None else int(real_tokens)
        check_real_tokens(real, "realSeqlen", scheme.queries.tiling)
        heads = checked_heads(head_ids, "head_ids", q)
        budget = checked_budget(config, len(heads), q.device, *policy)
        group = Group(scheme, range(len(heads)), budget)
        batch = Batch([group], torch.arange(len(heads), device=q.device))
        inputs = [tensor.index_select(2, heads).to(config.attn_dtype or q.dtype) for tensor in (q, k, v)]

        blocked = watch("summarizer_ms", lambda: self.summarizer_exe(*inputs, [group], real))
        blocks = watch("estimator_ms", lambda: self.estimator_exe(blocked, batch, real))
        slots = watch("bsa_ms", lambda: self.attention_exe(blocked, [batch], [blocks]))
        out = watch("reorder_ms", lambda: unblock(slots, blocked.q_order, tokens))
        res_o[:, :, heads] = out.to(res_o.dtype)
        return sparsity(stages.kept_blocks(blocks), block_total(group))
