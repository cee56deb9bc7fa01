"""`blocksieve bench`: video_attention, whole and by stage."""

import math
from dataclasses import replace

import pytest

import blocksieve as bs
from blocksieve import _dispatch
from blocksieve._api.staged_video import Staged
from blocksieve.cli.bench import runner, targets, torch_platform
from blocksieve.cli.bench.cases import Case, Kernel, Measure
from blocksieve.cli.bench.command import find_platform
from blocksieve.cli.bench.masks import Pattern
from blocksieve.cli.common import timing
from cli.bench_command.tiny_cases import BACKWARD, CLIP, GRID, PREFIXED, SPEEDUP, TINY, VIDEO


@pytest.mark.usefixtures("_fixed_times")
@pytest.mark.parametrize("options", [[], ["--no-torch"]], ids=["torch", "no-torch"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_video_figures(command, dtype, options):
    chosen = [SPEEDUP, BACKWARD, *targets.video_cases(replace(CLIP, dtype=dtype), GRID, speedup=(3, 5))]
    status, report, _ = command(chosen, "--pass", "video", "--json", *options)
    (group,) = report["workloads"]
    _, whole, *stages = group["cases"]
    assert (status, group["grid"], whole["value"], whole["must_met"]) == (0, [*GRID], 4, None if options else True)
    assert [(row["stage"], row["value"]) for row in stages] == [(stage, 0.25) for stage in Staged.STAGES]
    assert [row["stage"] for row in stages if row["tflops"]] == ["attend"]
    assert whole["density"] == stages[0]["density"] > 0.17  # The text's rows are dense.
    assert whole["error"] == stages[0]["error"] > 0


def test_each_stage_of_a_video_is_timed_alone(command, monkeypatch):
    calls = []
    run = Staged.run
    monkeypatch.setattr(Staged, "run", lambda staged, stage: calls.append(stage) or run(staged, stage))
    status, table, _ = command([case for case in VIDEO if case.stage == "select"])
    assert (status, calls[:5], set(calls[5:])) == (0, [*Staged.STAGES], {"select"})
    assert "tiny, video of 4 x 18 x 20: " in table


@pytest.mark.usefixtures("_fixed_times")
def test_the_memory_of_a_video_is_a_multiple_of_its_inputs(command, monkeypatch):
    monkeypatch.setattr(torch_platform.TorchPlatform, "extra_bytes", lambda _, call: 2 * call().nbytes)
    _, report, _ = command([replace(VIDEO[0], measure=Measure.EXTRA_OVER_INPUTS, must=1.1, goal=0.55)], "--json")
    row = report["workloads"][0]["cases"][-1]
    assert (row["value"], row["must_met"], row["goal_met"], row["seconds"]) == (1, True, False, None)


@pytest.mark.parametrize(
    "fault", ["no tail", "nan", "another probe", "other variances", "another reach", "a key twice"]
)
def test_a_wrong_video_is_not_timed(command, monkeypatch, fault):
    video_attention = bs.video_attention

    def attend(*arguments, **options):
        out, choice = video_attention(*arguments, tail=fault != "no tail", **options)
        if fault == "nan":
            out[0, 0, -1, 0] = math.nan
        elif fault == "another probe":
            choice.probe.zero_()
        elif fault == "other variances":
            choice.variances.add_(1)
        elif fault == "another reach":
            choice.reach.neg_()
        elif fault == "a key twice":
            choice.k_order[0, 0, 0] = choice.k_order[0, 0, 1]
        return out, choice

    monkeypatch.setattr(bs, "video_attention", attend)
    status, report, _ = command(VIDEO[:1], "--json")
    row = report["workloads"][0]["cases"][-1]
    assert (status, row["wrong_result"], row["seconds"], row["must_met"]) == (1, True, None, False)


def test_the_grids_and_the_text_fill_their_workloads():
    videos = {case.workload for case in targets.CASES if case.workload.grid}
    assert {video.name for video in videos} == {"wan-480p", "wan-720p", "hunyuan-720p", "cpu"}
    assert all(math.prod(video.grid) + video.text_tokens == video.q_tokens for video in videos)


@pytest.mark.usefixtures("_fixed_times")
def test_a_prefix_comes_on_top_of_the_density(command):
    status, report, _ = command(targets.video_cases(PREFIXED, density=0.25)[:2], "--json")
    _, whole, stage = report["workloads"][0]["cases"]
    assert (status, report["workloads"][0]["grid"]) == (0, None)
    assert whole["density"] == stage["density"] == pytest.approx(1 - 0.75 * (1 - 256 / 1536) ** 2, abs=0.02)


def test_by_the_wall_clock_each_call_is_waited_for(command, monkeypatch):
    events = []
    video_attention = bs.video_attention
    monkeypatch.setattr(
        bs, "video_attention", lambda *given, **options: events.append("call") or video_attention(*given, **options)
    )
    monkeypatch.setattr(torch_platform.TorchDevice, "wait", lambda _: events.append("wait"))

    def time_bursts(contenders, **_):
        (ours,) = (contender for entry, contender in contenders.items() if entry.kernel is Kernel.VIDEO)
        events.clear()
        return dict.fromkeys(contenders, timing.Timing((ours.seconds_per_call(2),)))

    monkeypatch.setattr(runner, "time_bursts", time_bursts)
    command([replace(VIDEO[0], measure=Measure.WALL_SPEEDUP)])
    assert events == ["wait", "call", "wait", "call", "wait", "wait"]


@pytest.mark.usefixtures("_fixed_times")
def test_the_whole_call_is_forced_onto_the_portable_kernels(command, monkeypatch):
    asked = []
    video_attention = bs.video_attention

    def attend(*arguments, backend, precision, **options):
        asked.append((backend, precision))
        return video_attention(*arguments, **options)

    monkeypatch.setattr(bs, "video_attention", attend)
    command([VIDEO[0], replace(VIDEO[0], kernel=Kernel.PORTABLE_VIDEO_EIGHT_BIT)], "--backend", "sm80")
    assert asked == [("sm80", "8bit")]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--no-torch"]], ids=["torch", "no-torch"])
def test_a_video_on_a_gpu(command, options):
    chosen = targets.video_cases(replace(CLIP, dim=128, dtype="bfloat16", on_gpu=True), GRID)
    chosen += [
        replace(chosen[0], kernel=kernel) for kernel in Kernel if kernel.is_our_video and kernel is not Kernel.VIDEO
    ]
    chosen.append(replace(chosen[0], measure=Measure.WALL_SPEEDUP))
    status, report, _ = command(chosen, "--json", *options)
    assert status == 0, report
    notes = [row["note"] for row in report["workloads"][0]["cases"] if row["value"] is None]
    assert notes == (["extra memory / qkv: needs torch"] if options else [])


@pytest.mark.usefixtures("_fixed_times")
def test_both_passes_are_checked_against_float64(monkeypatch):
    case = replace(VIDEO[0], workload=replace(VIDEO[0].workload, backward=True))
    platform = find_platform(on_gpu=False)
    *_, row = runner.run_cases([case], platform, 0.001)["cases"]
    assert 0 < row["error"] < 1e-4
    right = _dispatch.video_backward
    for index in range(3):
        wrong = lambda *call, index=index: [d * (1 + 0.01 * (at == index)) for at, d in enumerate(right(*call))]  # noqa: E731
        monkeypatch.setattr(_dispatch, "video_backward", wrong)
        assert runner.run_cases([case], platform, 0.001)["cases"][-1]["wrong_result"]


@pytest.mark.parametrize("backward", [False, True])
def test_dropout_is_checked_under_its_own_pattern(backward):
    case = Case(replace(TINY, backward=backward), Pattern(0.25), Measure.AGAINST_NO_DROPOUT, kernel=Kernel.DROPOUT)
    *_, plain, row = runner.run_cases([case], find_platform(on_gpu=False), 0.001)["cases"]
    assert 0 < row["error"] < 1e-4
    assert row["value"] == plain["seconds"] / row["seconds"]
