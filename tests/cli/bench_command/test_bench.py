"""The benchmark's masks, checks and arithmetic, on shrunken workloads. No test depends on a real time."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import blocksieve as bs
from blocksieve._abi.errors import UnsupportedError
from blocksieve.cli.bench import command as bench
from blocksieve.cli.bench import runner, targets, torch_platform
from blocksieve.cli.bench.cases import Case, Kernel, Measure
from blocksieve.cli.bench.masks import Pattern, make_blocks, real_density
from blocksieve.cli.common import pairs, timing, workloads
from blocksieve.cli.common.workloads import Workload
from cli.bench_command.tiny_cases import BACKWARD, CLIP, GRID, PLAIN_TORCH, SPEEDUP, TINY, VIDEO
from support.checkout import script


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_tokens", "kv_tokens"), [(300, 300), (70, 333), (333, 70)])
def test_pairs_are_counted_exactly(q_tokens, kv_tokens, causal):
    visible = np.tri(q_tokens, kv_tokens, kv_tokens - q_tokens if causal else kv_tokens, dtype=int)
    by_block = np.add.reduceat(np.add.reduceat(visible, range(0, q_tokens, 128)), range(0, kv_tokens, 64), axis=1)
    assert np.array_equal(pairs.block_pairs(q_tokens, kv_tokens, (128, 64), causal), by_block)
    assert pairs.dense_flops((2, 3, q_tokens, 16), kv_tokens, causal) == 2 * 3 * 4 * 16 * visible.sum()


@pytest.mark.parametrize(
    ("workload", "pattern"),
    [
        (workloads.WAN_480P, Pattern(0.1, (128, 128))),
        (workloads.WAN_480P, Pattern(0.2, kind="skewed")),
        (workloads.FLASHVSR, Pattern(0.125, (128, 128), "uneven")),
        (workloads.LLM_PREFILL, Pattern(0.2)),
    ],
)
def test_masks_have_their_density(workload, pattern):
    blocks = make_blocks(workload, pattern)
    assert real_density(workload, pattern, blocks) == pytest.approx(pattern.density, abs=0.004)
    assert blocks.any(-1).all()
    assert not np.array_equal(blocks[0, 0], blocks[0, 1])


def test_a_skewed_mask_has_full_rows_and_tenfold_heads():
    rows = make_blocks(workloads.WAN_480P, Pattern(0.2, kind="skewed"))[0].mean(-1)
    assert (rows == 1).mean() == pytest.approx(1 / 50, abs=1e-3)
    assert np.median(rows, -1).max() / np.median(rows, -1).min() == pytest.approx(10, rel=0.05)


def test_text_is_dense():
    blocks = make_blocks(replace(TINY, q_tokens=2048, kv_tokens=2048, text_tokens=128), Pattern(0.2))
    assert blocks[:, :, -1].all()
    assert blocks[..., -2:].all()


def test_a_prefix_is_dense():
    blocks = make_blocks(replace(TINY, q_tokens=4096, kv_tokens=4096, prefix_tokens=130), Pattern(0.2))
    assert np.flatnonzero(blocks.all((0, 1, 3))).tolist() == [0, 1]
    assert np.flatnonzero(blocks.all((0, 1, 2))).tolist() == [0, 1, 2]


def test_bursts_are_filled_and_taken_in_rounds():
    order = []

    def contender(name, seconds):
        def clock(burst):
            calls.clear()
            burst()
            order.append((name, len(calls)))
            return len(calls) * seconds

        calls = []
        return timing.Contender(lambda: calls.append(name), clock)

    timings = timing.time_bursts({"slow": contender("slow", 2), "fast": contender("fast", 1 / 64)}, 7, 1)
    assert {name: found.samples for name, found in timings.items()} == {"slow": (2,) * 7, "fast": (1 / 64,) * 7}
    assert [set(order[-14:][at : at + 2]) for at in range(0, 14, 2)] == [{("slow", 1), ("fast", 64)}] * 7


@pytest.mark.usefixtures("_fixed_times")
def test_figures_and_verdicts(command):
    chosen = [
        SPEEDUP,
        Case(TINY, Pattern(0.25), must=2, goal=3),
        Case(TINY, Pattern(0.25, kind="uneven"), Measure.AGAINST_UNIFORM, must=0.1, goal=0.2),
        Case(TINY, Pattern(0.25), Measure.HOST_MICROSECONDS, must=50, goal=20),
        Case(TINY, Pattern(0.25), Measure.SPEEDUP_WITH_SELECT, kernel=Kernel.SELECT),
    ]
    status, report, _ = command(chosen, "--json")
    dense, speedup, efficiency, uneven, host, selecting = report["workloads"][0]["cases"]
    assert (status, dense["kernel"]) == (0, "torch")
    assert dense["tflops"] == pytest.approx(2 * 500 * 500 * 4 * 64 / 4 / 1e12)
    assert (speedup["value"], speedup["must_met"], speedup["goal_met"]) == (4, True, False)
    assert efficiency["value"] == pytest.approx(4 * efficiency["density"])
    assert uneven["value"] == pytest.approx(uneven["density"] / speedup["density"] / 2)
    assert (host["value"], host["must_met"], selecting["value"]) == (1e6, False, 2)
    assert (report["summary"]["musts_met"], report["summary"]["musts_missed"]) == (2, 2)


def test_without_torch_no_target_against_torch_is_judged(command, tmp_path):
    status, table, _ = command([SPEEDUP], "--no-torch", "--out", str(tmp_path / "bench.json"))
    assert status == 0
    assert "Synthetic input. Musts: 0 met, 0 missed, 1 not judged." in table
    assert json.loads((tmp_path / "bench.json").read_text())["workloads"][0]["dense_kernel"] == "blocksieve"


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_result_is_not_timed(command, monkeypatch, factor):
    attention = bs.attention
    monkeypatch.setattr(bs, "attention", lambda *arguments, **options: attention(*arguments, **options) * factor)
    status, report, _ = command([SPEEDUP], "--json")
    row = report["workloads"][0]["cases"][-1]
    assert (status, row["wrong_result"], row["seconds"], row["must_met"]) == (1, True, None, False)


@pytest.mark.usefixtures("_fixed_times")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_backward_figures(command, causal, dtype):
    workload = replace(BACKWARD.workload, heads=4, kv_heads=2, causal=causal, dtype=dtype)
    status, report, _ = command([replace(BACKWARD, workload=workload)], "--json")
    (group,) = report["workloads"]
    dense, ours = group["cases"]
    assert (status, group["backward"], dense["kernel"]) == (0, True, "torch")
    assert dense["tflops"] == pytest.approx(2.5 * 4 * (500 * 501 / 2 if causal else 500 * 500) * 4 * 64 / 4 / 1e12)
    assert (ours["value"], ours["must_met"]) == (pytest.approx(4 * ours["density"]), True)
    assert min(dense["error"], ours["error"]) > 0


def test_only_the_backward_call_is_timed(command, monkeypatch):
    calls = []
    attention = bs.attention

    def attend(*arguments, **options):
        calls.append("forward")
        out = attention(*arguments, **options)
        out.register_hook(lambda d_out: calls.append("dense d_out" if d_out.all() else "sampled d_out"))
        return out

    monkeypatch.setattr(bs, "attention", attend)
    status, table, _ = command([BACKWARD])
    assert (status, calls[:2], set(calls[2:])) == (0, ["forward", "sampled d_out"], {"dense d_out"})
    assert "tiny, backward: " in table


@pytest.mark.parametrize("factor", [1.01, float("nan")])
@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_a_wrong_gradient_is_not_timed(command, monkeypatch, name, factor):
    attention = bs.attention

    def attend(q, k, v, *arguments, **options):
        inputs = {"dq": q.clone(), "dk": k.clone(), "dv": v.clone()}
        inputs[name].register_hook(lambda gradient: gradient * factor)
        return attention(*inputs.values(), *arguments, **options)

    monkeypatch.setattr(bs, "attention", attend)
    status, report, _ = command([BACKWARD], "--json")
    row = report["workloads"][0]["cases"][-1]
    assert (status, row["wrong_result"], row["seconds"], row["must_met"]) == (1, True, None, False)
    assert row["note"].startswith(f"blocksieve: {name} ")


def test_without_torch_the_backward_pass_is_left_out(command):
    status, report, errors = command([SPEEDUP, BACKWARD], "--no-torch", "--json")
    assert (status, [group["backward"] for group in report["workloads"]]) == (0, [False])
    assert "Leaving out the backward pass: it needs a torch" in errors[0]
    status, printed, (line,) = command([SPEEDUP, BACKWARD], "--no-torch", "--pass", "backward")
    assert (status, printed) == (2, "")
    assert "needs a torch" in line


@pytest.mark.usefixtures("_fixed_times")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--pass", "forward"], [(False, "blocksieve"), (False, "blocksieve, torch")]),
        (["--pass", "backward"], [(True, "blocksieve")]),
        (["--backend", "torch"], [(False, "blocksieve, torch")]),
        (["--backend", "auto"], [(False, "blocksieve"), (True, "blocksieve"), (False, "video_attention")]),
    ],
)
def test_a_pass_or_a_back_end_alone(command, arguments, expected):
    _, report, _ = command([SPEEDUP, PLAIN_TORCH, BACKWARD, VIDEO[0]], "--json", *arguments)
    rows = [(group["backward"], row) for group in report["workloads"] for row in group["cases"][1:]]
    assert [(is_backward, row["kernel"]) for is_backward, row in rows if row["value"]] == expected


@pytest.mark.usefixtures("_fixed_times")
def test_the_torch_back_end_is_set_against_memory_efficient_attention(command, monkeypatch):
    monkeypatch.setitem(torch_platform._FORCED_BACKENDS, Kernel.EFFICIENT, torch.nn.attention.SDPBackend.MATH)
    _, report, _ = command([replace(PLAIN_TORCH, measure=Measure.SPEEDUP_OVER_EFFICIENT)], "--json")
    _, efficient, ours = report["workloads"][0]["cases"]
    assert (efficient["kernel"], ours["value"], ours["must_met"]) == ("memory-efficient", 4, True)


@pytest.mark.usefixtures("_fixed_times")
@pytest.mark.parametrize(("factor", "is_wrong"), [(1.05, False), (1.1, True)])
@pytest.mark.parametrize("name", ["attention", "video_attention"])
def test_8_bits_have_a_bound_of_their_own(command, monkeypatch, name, factor, is_wrong):
    function = getattr(bs, name)

    def attend(q, k, v, *arguments, precision, **options):
        return function(q, k, v * (factor if precision == "8bit" else 1), *arguments, **options)

    monkeypatch.setattr(bs, name, attend)
    case, kernel = (SPEEDUP, Kernel.EIGHT_BIT) if name == "attention" else (VIDEO[0], Kernel.VIDEO_EIGHT_BIT)
    _, report, _ = command([replace(case, kernel=kernel, measure=Measure.SPEEDUP_OVER_TWIN)], "--json")
    _, twin, row = report["workloads"][0]["cases"]
    assert (twin["kernel"], twin["wrong_result"]) == (kernel.twin.value, False)
    assert (row["wrong_result"], row["value"]) == (is_wrong, None if is_wrong else 1)


@pytest.mark.usefixtures("_fixed_times")
@pytest.mark.filterwarnings("ignore:blocksieve is computing in full precision")
def test_a_saved_report_is_plotted(command, tmp_path, capsys):
    plot, report, picture = script("plot_speedup"), tmp_path / "bench.json", tmp_path / "speedup.png"
    clip = replace(CLIP, dtype="bfloat16")
    chosen = [
        *(Case(clip, Pattern(0.5), kernel=kernel) for kernel in (Kernel.OURS, Kernel.EIGHT_BIT)),
        Case(clip, None),
        Case(clip, Pattern(0.25, (64, 64))),
        *targets.video_cases(clip, GRID),
    ]
    command(chosen, "--out", str(report))
    curves = plot.speedups(plot.forward_groups(json.loads(report.read_text()), "tiny"))
    found = {kernel: list(points.values()) for kernel, points in curves.items()}
    assert found == {Kernel.OURS: [4, 1], Kernel.EIGHT_BIT: [4], Kernel.VIDEO: [4]}
    assert plot.main([str(report), str(picture), "--workload", "tiny"]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert plot.main([str(report), str(picture)]) == plot.main([__file__, str(picture)]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "has no forward times of wan-720p" in first
    assert "is not a report" in second


def test_a_failing_workload_loses_only_its_table(command, monkeypatch):
    def run_cases(chosen, *others):
        if chosen[0].workload.name == "huge":
            raise MemoryError("too large")
        return runner.run_cases(chosen, *others)

    monkeypatch.setattr(bench, "run_cases", run_cases)
    status, report, _ = command([replace(SPEEDUP, workload=replace(TINY, name="huge")), SPEEDUP], "--json")
    assert (status, report["failures"]) == (1, ["huge, float32, dim 64 failed: too large"])
    assert [group["name"] for group in report["workloads"]] == ["tiny"]


def test_gpu_workloads_without_a_gpu(command, monkeypatch):
    def no_gpu():
        raise UnsupportedError("no driver")

    monkeypatch.setattr("blocksieve._abi.gpu.describe", no_gpu)
    chosen = [Case(workloads.SMALL, None), SPEEDUP]
    assert command(chosen, "small") == (2, "", ["blocksieve: error: small needs a GPU: no driver"])
    assert [group["name"] for group in command(chosen, "--json")[1]["workloads"]] == ["tiny"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["wan"], "expected one of tiny"),
        (["--burst-ms", "0"], "--burst-ms"),
        (["--block", "64x64"], "no case"),
        (["--backend", "sm80"], "no case"),
        (["--pass", "both"], "--pass"),
    ],
)
def test_bad_arguments(command, arguments, cause):
    status, printed, (line,) = command([SPEEDUP], *arguments)
    assert (status, printed) == (2, "")
    assert cause in line


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--no-torch"]], ids=["torch", "no-torch"])
def test_every_measure_on_a_gpu(command, options):
    grouped = Workload("tiny", 4, 2, 1000, 1000, causal=True)
    unlike = {
        Measure.SPEEDUP_WITH_SELECT: {"kernel": Kernel.SELECT},
        Measure.SPEEDUP_OVER_TWIN: {"kernel": Kernel.PORTABLE_EIGHT_BIT},
        # torch's memory-efficient kernel takes no grouped heads.
        Measure.SPEEDUP_OVER_EFFICIENT: {"workload": replace(grouped, kv_heads=4)},
    }
    of_videos = Measure.SHARE_OF_CALL, Measure.EXTRA_OVER_INPUTS, Measure.SPEEDUP_OVER_SOL_ATTN
    measures = [measure for measure in Measure if measure not in of_videos]
    chosen = [replace(Case(grouped, Pattern(0.5), measure), **unlike.get(measure, {})) for measure in measures]
    status, report, _ = command(chosen, "--json", *options)
    assert status == 0, report
    notes = {row["note"] for group in report["workloads"] for row in group["cases"] if row["value"] is None}
    assert notes == ({"memory-efficient: needs torch", "extra memory, MiB: needs torch"} if options else set())


@pytest.mark.gpu
def test_every_backward_kernel_on_a_gpu(command):
    workload = Workload("tiny", 4, 2, 1000, 1000, causal=True, backward=True)
    kernels = [kernel for kernel in Kernel if kernel.is_our_attention and kernel.precision == "full"]
    # A causal first row has a dq of zero. With dropout its `out` is rounded, so no relative error suits that row.
    full = replace(workload, name="full", causal=False)
    chosen = [Case(full if kernel is Kernel.DROPOUT else workload, Pattern(0.5), kernel=kernel) for kernel in kernels]
    status, report, _ = command([*chosen, Case(workload, None, kernel=Kernel.FLASH2)], "--json")
    assert [row["note"] for group in report["workloads"] for row in group["cases"]] == [None] * 8
    assert status == 0
