"""`blocksieve compare` on synthetic videos, against the metrics' formulas in float64."""

import json
import os
import sys
import wave
import weakref
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from blocksieve import cli
from blocksieve.cli.compare import pictures, videos
from cli.synthetic_videos import clip, save, save_random_alexnet
from support.checkout import run_python


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))


@pytest.fixture
def compare(capsys):
    def report(*arguments, lpips=("--no-lpips",)):
        assert cli.main(["compare", "--json", *lpips, *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def refusal(capsys):
    def line(*arguments):
        assert cli.main(["compare", "--no-lpips", *arguments]) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1), "one line, before any frame is scored"
        return err

    return line


def psnr(a, b):
    return 10 * np.log10(255**2 / np.mean((a.astype(float) - b) ** 2))


def ssim(a, b):
    """Over every window of 7 x 7 in each channel, with sample variances."""
    x, y = (sliding_window_view(frame.astype(float), (7, 7), (0, 1)).reshape(-1, 49) for frame in (a, b))
    mean_x, mean_y, c1, c2 = x.mean(1), y.mean(1), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    covariance = ((x - mean_x[:, None]) * (y - mean_y[:, None])).sum(1) / 48
    luminance = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    return np.mean(luminance * (2 * covariance + c2) / (x.var(1, ddof=1) + y.var(1, ddof=1) + c2))


def test_the_scores_are_the_formulas_and_psnr_leaves_out_identical_frames(compare):
    a, b = clip(), clip(noise=12)
    b[1] = a[1]
    report = compare(save("a.mkv", a), save("b.mkv", b))
    (video,) = report["videos"]
    psnrs = [None if index == 1 else psnr(a[index], b[index]) for index in range(5)]
    assert video["per_frame"]["psnr"] == pytest.approx(psnrs)
    assert video["per_frame"]["ssim"] == pytest.approx(list(map(ssim, a, b)))
    assert report["psnr"] == video["psnr"] == pytest.approx(np.mean([value for value in psnrs if value]))
    assert report["ssim"] == video["ssim"] == pytest.approx(np.mean(list(map(ssim, a, b))))
    assert [video[name] for name in ("width", "height", "frames", "identical_frames", "lpips")] == [48, 32, 5, 1, None]


def test_each_video_of_a_folder_counts_alike(compare, capsys):
    for name, frames, noise in ("long.mkv", 9, 30), ("[red]short.MKV", 2, 3), ("same.mkv", 3, 0):
        save(f"a/{name}", clip(frames))
        save(f"b/{name}", clip(frames, noise=noise))
    for stray in "a/._long.mkv", "b/prompts.txt":
        Path(stray).write_text("not a video")
    report = compare("a", "b")
    short, long, same = report["videos"]
    assert (long["frames"], same["psnr"], same["ssim"]) == (9, None, 1)
    assert report["psnr"] == pytest.approx((short["psnr"] + long["psnr"]) / 2)
    assert report["ssim"] == pytest.approx((short["ssim"] + long["ssim"] + 1) / 3)

    assert cli.main(["compare", "a", "b", "--no-lpips"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1] == ["[red]short.MKV", "48x32", "2", "0", f"{short['psnr']:.2f}", f"{short['ssim']:.4f}"]
    assert rows[3][-2:] == ["inf", "1.0000"]
    assert rows[4] == ["Mean", f"{report['psnr']:.2f}", f"{report['ssim']:.4f}"]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("b.mp4", "libx264", "yuv420p"),
        ("b.mov", "libx264", "yuv420p10le"),
        ("b.webm", "libvpx-vp9", "yuv444p"),
        ("b.gif", "gif", "rgb8"),
        ("take: 100%d é.avi", "mjpeg", "yuvj444p"),
    ],
)
def test_usual_formats_keep_their_colours_and_order(compare, name, codec, pixel_format):
    (video,) = compare(save("a.mkv", clip(8)), save(name, clip(8), codec, pixel_format))["videos"]
    assert min(video["per_frame"]["psnr"]) > 20 > max(psnr(clip()[0], clip()[1]), psnr(clip(), clip()[..., ::-1]))


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write a rotation")
def test_a_rotated_video_is_compared_upright(compare):
    stored = save("b.mov", np.rot90(clip(), -1, (1, 2)), "png", "rgb24", rotation=90)
    assert compare(save("a.mkv", clip()), stored)["videos"][0]["identical_frames"] == 5


def test_a_title_that_is_not_utf_8(compare):
    path = Path(save("b.mov", clip(), "png", "rgb24", title="Cafe"))
    assert b"Cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1")))
    assert compare(save("a.mkv", clip()), "b.mov")["videos"][0]["identical_frames"] == 5


def test_only_a_few_frames_are_in_memory_at_once(compare, monkeypatch):
    decode, alive, counts = videos.frame_pairs, weakref.WeakValueDictionary(), []

    def watched(pair):
        for index, frames in enumerate(decode(pair)):
            alive[index] = frames[1]
            counts.append(len(alive))
            yield frames

    monkeypatch.setattr(videos, "frame_pairs", watched)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    compare(save("a.mkv", clip(100)), save("b.mkv", clip(100, noise=5)), "--sheet", "sheet.png")
    assert len(counts) > 200
    assert max(counts) <= 12


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        (clip(5), clip(9), "a.mkv has 5 frames and b.mkv has 9"),
        (clip(6), clip(5), "a.mkv has 6 frames and b.mkv has 5"),
        (clip(), clip(width=32, height=48), "a.mkv is 48x32 and b.mkv is 32x48"),
        (clip(height=6), clip(height=6), "SSIM needs at least 7x7 pixels, and a.mkv is 48x6"),
    ],
)
def test_sizes_and_lengths(refusal, a, b, cause):
    Path("old.png").write_text("kept")
    assert cause in refusal(save("a.mkv", a), save("b.mkv", b), "--plot", "old.png")
    assert Path("old.png").read_text() == "kept"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a/1.mkv", "absent.mp4"], "absent.mp4: No such file"),
        (["a/1.mkv", "empty.mp4"], "cannot read empty.mp4 as a video"),
        (["a/1.mkv", "cut.mp4"], "cannot read cut.mp4 as a video"),
        (["a/1.mkv", "list.ffconcat"], "cannot read list.ffconcat as a video"),
        (["a/1.mkv", "sound.wav"], "sound.wav has no video stream"),
        (["prompts.txt", "prompts.txt"], "prompts.txt is text"),
        (["a/1.mkv", os.devnull], "is a pipe or a device"),
        (["growing.h264", "growing.h264"], "changes from 48x32 to 64x32 at frame 5"),
        (["a", "a/1.mkv"], "a/1.mkv is a file and a is a folder"),
        (["a", "b"], "b has 2.mkv and 1 more, which a lacks"),
        (["a", "none"], "none has no videos"),
        (["a", "a", "--plot", "x.txt"], "expected a name that ends in .png"),
        (["a", "a", "--plot", "x.png", "--sheet", "./x.png"], "expected two files"),
        (["a", "a", "--sheet", "absent/x.png"], "cannot write absent/x.png"),
    ],
)
def test_bad_input(capsys, arguments, cause):
    for name in "a/1.mkv", "b/1.mkv", "b/2.mkv", "b/3.mkv":
        save(name, clip())
    Path("none").mkdir()
    Path("empty.mp4").touch()
    Path("prompts.txt").write_text("A red kite.\n" * 50)
    Path("cut.mp4").write_bytes(Path(save("whole.mp4", clip(), "libx264", "yuv420p")).read_bytes()[:900])
    Path("list.ffconcat").write_text("ffconcat version 1.0\nfile a/1.mkv\n")
    parts = (Path(save("part.h264", clip(width=width), "libx264", "yuv420p")).read_bytes() for width in (48, 64))
    Path("growing.h264").write_bytes(b"".join(parts))
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    assert cli.main(["compare", "--no-lpips", *arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_the_pictures_show_the_scores_and_the_worst_frame(compare):
    a, b = clip(10), clip(10, noise=4)
    b[7, 8:20, 10:30] = 0
    report = compare(save("$\\a$.mkv", a), save("_b.mkv", b), "--plot", "plot.png", "--sheet", "sheet.JPG")
    assert (Image.open("plot.png").format, Image.open("sheet.JPG").format) == ("PNG", "JPEG")
    per_frame = report["videos"][0]["per_frame"]
    assert [list(ax.lines[0].get_ydata()) for ax in pictures.plot(report).axes] == [
        per_frame["psnr"],
        per_frame["ssim"],
    ]
    rows = np.reshape(pictures.sheet(report).axes[:15], (5, 3))
    titles = [row[2].get_title().partition(":")[0] for row in rows]
    assert titles == ["frame 0", "frame 3", "frame 6", "frame 7 (worst)", "frame 9"]
    for ax, expected in zip(rows[3], (a[7], b[7], np.abs(a[7].astype(int) - b[7]).mean(2))):
        np.testing.assert_allclose(ax.images[0].get_array(), expected)


def test_the_pictures_of_many_videos_name_the_worst(compare):
    for noise in range(12):
        save(f"a/_$\\{noise}$.mkv", clip(1))
        save(f"b/_$\\{noise}$.mkv", clip(1, noise=noise))
    report = compare("a", "b", "--plot", "plot.svg")
    worst = [f"_$\\{noise}$.mkv" for noise in range(11, 1, -1)]
    assert [text.get_text() for text in pictures.plot(report).legends[0].get_texts()] == worst
    assert [Path(ax.get_title()).name for ax in pictures.sheet(report).axes[:18:3]] == worst[:6]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_is_that_of_its_package(compare, tmp_path, monkeypatch):
    """AlexNet's weights are random here."""
    import lpips

    save_random_alexnet(tmp_path)
    a, b = clip(2), clip(2, noise=20)
    report = compare(save("a.mkv", a), save("b.mkv", b), lpips=())
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # for the package to load its own linear layers
    in_0_to_1 = (torch.from_numpy(frames).permute(0, 3, 1, 2).double() / 255 for frames in (a, b))
    expected = lpips.LPIPS(net="alex").double()(*in_0_to_1, normalize=True).flatten().tolist()
    assert report["videos"][0]["per_frame"]["lpips"] == pytest.approx(expected, rel=1e-4)
    assert report["lpips"] == pytest.approx(np.mean(expected), rel=1e-4)
    assert len(pictures.plot(report).axes) == 3


@pytest.mark.parametrize("cause", ["could not load AlexNet", "at least 31x31", "pip install lpips"])
def test_an_obstacle_to_lpips_is_a_note_unless_it_was_asked_for(compare, refusal, tmp_path, monkeypatch, cause):
    save_random_alexnet(tmp_path).write_bytes(b"damaged")
    if "pip" in cause:
        monkeypatch.setitem(sys.modules, "lpips", None)
        monkeypatch.delitem(sys.modules, "blocksieve.cli.compare.perceptual", raising=False)
    video = save("a.mkv", clip(height=30 if "31" in cause else 32))
    report = compare(video, video, lpips=())
    assert report["lpips"] is None
    assert cause in report["notes"][0]
    assert cause in refusal(video, video, "--lpips")


def test_the_libraries_are_imported_on_demand():
    program = """
import sys
from blocksieve import cli

print({"av", "lpips", "matplotlib", "skimage", "torch"} & set(sys.modules))
sys.modules["av"], sys.stderr = None, sys.stdout
print(cli.main(["compare", "a", "b"]))
"""
    loaded, message, status = run_python("-c", program).splitlines()
    assert (loaded, status) == ("set()", "2")
    assert "pip install av scikit-image matplotlib" in message
