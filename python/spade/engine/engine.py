"""The table of schemes, and the engine that a model calls in place of self-attention."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve._api import stages
from spade._attending import attend_blocks, attend_dense, unblock
from spade._batches import form_batches
from spade._blocking import block_tokens
from spade._budget import checked_budget
from spade._groups import Group, Scheme, check_inputs, check_real_tokens, checked_scheme
from spade._masks import choose_blocks
from spade._records import Records
from spade._similarity import choose_schemes
from spade._uploads import upload
from spade.core import SparseHeadConfig, compile


class SparseExecutorTable:
    """Slot 0 is dense attention, and each registered config takes the next."""

    def __init__(self) -> None:
        self.sparse_configs: list[SparseHeadConfig] = []
        self.sparse_executors: list[Callable[..., Tensor]] = [attend_dense]
        self.attn_dtype: torch.dtype | None = None

    def register_config(self, config: SparseHeadConfig) -> int:
        if not isinstance(config, SparseHeadConfig):
            raise TypeError(f"Only SparseHeadConfig objects can be registered, and config is {config!r}")
        if self.sparse_configs and config.attn_dtype != self.attn_dtype:
            raise TypeError(f"attn_dtype is {config.attn_dtype}, expected {self.attn_dtype} like the first config's")
        self.attn_dtype = config.attn_dtype
        self.sparse_configs.append(config)
        return len(self.sparse_configs)

    def compile(self, backend: str, layout: str) -> None:
        self.sparse_executors += [compile(config, backend, layout) for config in self.sparse_configs]

    def get_config(self, index: int) -> SparseHeadConfig | None:
        return self.sparse_configs[index - 1] if 0 < index < len(self) else None

    def __getitem__(self, index: int) -> Callable[..., Tensor]:
        if not 0 <= index < len(self.sparse_executors):
            raise IndexError(f"index is {index}, expected 0 to {len(self.sparse_executors) - 1}")
        return self.sparse_executors[index]

    def __len__(self) -> int:
        return len(self.sparse_configs) + 1

    def __str__(self) -> str:
        return f"SparseExecutorTable({len(self)} sparse configs)"

    def _log(self) -> None:
        for slot, config in enumerate(self.sparse_configs, 1):
            print(f"{slot}: {config}")


class SparseAttnEngine:
    """Self-attention that learns its layer, guidance pass and timestep by counting its calls.

    Args:
        dync_policy_func: called for each group of heads that share a scheme, with the keywords `sim_val`, `timestep`,
            `pipeline` and `layer`. Returns (inter_top_val, intra_top_val, diag_width).
        sparse_start_timestep: the first sparse timestep, or all of them.
        sparse_start_layer: the layers before it are always dense.
        is_record_sparse_rate: keep `sparse_rate`, `sparse_pattern` and `record_sim`.
    """

    def __init__(
        self,
        exec_table: SparseExecutorTable,
        dync_policy_func: Callable[..., Any],
        timesteps: int,
        num_pipelines: int,
        num_layers: int,
        num_heads: int,
        seqlen3d: Sequence[int],
        layout: str = "bnsh",
        sparse_start_timestep: int | Iterable[int] = 0,
        sparse_start_layer: int = 0,
        context_length: int | None = None,
        backend: str = "torch",
        is_record_sparse_rate: bool = False,
    ) -> None:
        self.exec_table, self.dync_policy_func = exec_table, dync_policy_func
        self.timesteps, self.num_pipelines, self.num_layers = timesteps, num_pipelines, num_layers
        self.num_heads, self.seqlen3d, self.context_length = num_heads, seqlen3d, context_length
        self.layout, self.backend = layout, backend
        start: Any = sparse_start_timestep
        self.sparse_timestep = list(range(start, timesteps) if isinstance(start, numbers.Integral) else start)
        self.sparse_start_layer = sparse_start_layer
        self.record_sparse_rate = is_record_sparse_rate
        self._records = Records((timesteps, num_pipelines, num_layers, num_heads)) if is_record_sparse_rate else None
        self.now_timestep = self.now_pipeline = self.now_layer = 0
        exec_table.compile(backend, layout)
        for config in self._configs():
            if config.context_length != context_length:
                raise AssertionError(f"a config's context_length is {config.context_length}, expected {context_length}")

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
    ) -> Tensor:
        """On [1, video and text tokens, heads, dim]. `cu_seqlens_q[1]` ends the real prompt; the rest is ignored."""
        # torch.compile can follow neither the count of calls nor the stages.
        compiler: Any = torch.compiler
        attend = compiler.disable(self._attend) if compiler.is_compiling() else self._attend
        out: Tensor = attend(q, k, v, cu_seqlens_q)
        return out

    def reset(self) -> None:
        self.now_timestep = self.now_pipeline = self.now_layer = 0
        if self._records is not None:
            self._records.clear()

    @property
    def sparse_rate(self) -> Tensor:
        """float16: the share of blocks that each head's group skipped. Waits for the device."""
        return self._kept_records().sparsities

    @property
    def sparse_pattern(self) -> Tensor:
        """int8: each head's slot in the table."""
        return self._kept_records().patterns

    @property
    def record_sim(self) -> Tensor:
        """float16: the similarity that won each head its slot."""
        return self._kept_records().similarities

    def _kept_records(self) -> Records:
        if self._records is None:
            raise AttributeError("there are no records, as is_record_sparse_rate was False")
        return self._records

    def _configs(self) -> list[SparseHeadConfig]:
        return [config for slot in range(1, len(self.exec_table)) if (config := self.exec_table.get_config(slot))]

    def _advance_step(self) -> None:
        passes, self.now_layer = divmod(self.now_layer + 1, self.num_layers)
        steps, self.now_pipeline = divmod(self.now_pipeline + passes, self.num_pipelines)
        self.now_timestep += steps

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
        for tensor, name in (q, "q"), (k, "k"), (v, "v"):
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                seen = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise TypeError(f"{name} is {seen}, expected a torch tensor of a floating-point dtype")
        dtype = self.exec_table.attn_dtype or q.dtype
        lengths = _real_lengths(cu_seqlens_q, q) if self.context_length else None
        if self.now_timestep in self.sparse_timestep and self.now_layer >= self.sparse_start_layer:
            out = self._attend_sparse(q, k, v, dtype, lengths)
        else:
            self._warn_if_past_the_end()
            out = attend_dense(q.to(dtype), k.to(dtype), v.to(dtype), lengths)
        self._advance_step()
        return out.to(q.dtype)

    def _warn_if_past_the_end(self) -> None:
        end = max(self.timesteps, max(self.sparse_timestep, default=0) + 1)
        if self.sparse_timestep and (self.now_timestep, self.now_pipeline, self.now_layer) == (end, 0, 0):
            message = f"the engine has run its {end} timesteps, so every call is now dense: reset() it for each video"
            warnings.warn(message, stacklevel=4)

    def _attend_sparse(self, q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, lengths: Tensor | None) -> Tensor:
        check_inputs(q=q, k=k, v=v)
        _, tokens, heads, _ = q.shape
        if heads != self.num_heads:
            raise ValueError(f"q has {heads} heads, expected num_heads, which is {self.num_heads}")
        schemes = [checked_scheme(config, tokens) for config in self._configs()]
        if not schemes:
            raise ValueError("exec_table has no config, expected at least one for a sparse call")
        tilings = [scheme.queries.tiling for scheme in schemes]
        q = q.to(dtype)
        winners, similarities, real_tokens = choose_schemes(q.transpose(1, 2), tilings, lengths)
        check_real_tokens(real_tokens, "cu_seqlens_q[1]", tilings[0])
        k, v = k.to(dtype), v.to(dtype)  # Only now, so that the device has work while the policy runs.
        groups = self._form_groups(schemes, winners, similarities, q.device)

        blocked = block_tokens(q, k, v, groups, real_tokens)
        del q, k, v  # Any cast copies make room for the result.
        batches = form_batches(groups, blocked.place.device)
        masks = [choose_blocks(blocked, batch, real_tokens) for batch in batches]
        slots, order = attend_blocks(blocked, batches, masks), blocked.q_order
        del blocked
        if self.record_sparse_rate:
            step = self.now_timestep, self.now_pipeline, self.now_layer
            kept = zip(batches, map(stages.kept_blocks, masks))
            self._kept_records().add(step, [winner + 1 for winner in winners], similarities, kept)
        return unblock(slots, order, tokens)

    def _form_groups(
        self, schemes: Sequence[Scheme], winners: Sequence[int], similarities: Tensor, device: torch.device
    ) -> list[Group]:
        """For each scheme that won a head, in the order of its lowest head."""
        members: dict[int, list[int]] = {}
        for head, winner in enumerate(winners):
            members.setdefault(winner, []).append(head)
        values = similarities.tolist()
        by_group = similarities.new_tensor([values[head] for heads in members.values() for head in heads])
        parts = upload(by_group, device).split_with_sizes([len(heads) for heads in members.values()])
        groups = []
        for (winner, heads), sim_val in zip(members.items(), parts):
            policy = self.dync_policy_func(
                sim_val=sim_val, timestep=self.now_timestep, pipeline=self.now_pipeline, layer=self.now_layer
            )
            if not isinstance(policy, (tuple, list)) or len(policy) != 3:
                wanted = "(inter_top_val, intra_top_val, diag_width)"
                raise TypeError(f"dync_policy_func returned {policy!r}, expected {wanted}")
            budget = checked_budget(schemes[winner].config, len(heads), device, *policy)
            groups.append(Group(schemes[winner], heads, budget))
        return groups


def _real_lengths(cu_seqlens_q: Tensor | None, q: Tensor) -> Tensor:
    """int32 [batch], on q's device. HunyuanVideo lists two sequences for each entry: the real tokens, and the rest."""
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q is None, expected the end of the real prompt at index 1, as there is text")
    starts, entries = torch.as_tensor(cu_seqlens_q), 2 * len(q)
    if starts.dim() != 1 or len(starts) < entries:
        raise ValueError(f"cu_seqlens_q has shape {list(starts.shape)}, expected at least [{entries}]")
    return upload(starts[1:entries:2] - starts[:entries:2], q.device, torch.int32)
