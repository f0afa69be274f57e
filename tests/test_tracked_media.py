"""Images and video, read back from what each tracker wrote."""

import io
import json
import sys
import warnings

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard import Image, Video
from anyshard.testing import run_ranks
from anyshard.testing.conformance.harness import on_ranks

# Two videos of five frames. They have few enough colours for a GIF to hold exactly.
CLIPS = np.random.default_rng(0).integers(0, 4, (2, 5, 6, 7, 3), dtype=np.uint8) * 85
FRAMES, PICTURE = CLIPS[0], CLIPS[0, 0]
UNIT = torch.from_numpy(CLIPS) / 255
ODD = "../../../../a\n/" + "b" * 300


def decoded(content, mode="RGB"):
    frames = PIL.ImageSequence.Iterator(PIL.Image.open(io.BytesIO(content)))
    return np.stack([np.array(frame.convert(mode)) for frame in frames])


def assert_shows(contents, expected, mode="RGB"):
    actual = np.stack([decoded(content, mode) for content in contents])
    np.testing.assert_array_equal(actual.squeeze(), np.squeeze(expected))


def as_pil(frames):
    return [PIL.Image.fromarray(frame) for frame in frames]


def log_everything(kind, directory):
    """The main rank alone logs a step, while the other waits for it."""
    with anyshard.Tracker(kind, directory=directory) as tracker:
        if dist.get_rank() == 0:
            tracker.log({"alone": as_pil(FRAMES)[0]}, 3)
        dist.barrier()
        shown = UNIT if dist.get_rank() == 0 else 1 - UNIT
        batch = Image(shown[0, :2].permute(0, 3, 1, 2), caption=["first", "second"])
        clips = {"one": Video(shown[0], caption="a clip"), "two": Video(shown)}
        tracker.log({"loss": 0.5, "batch": batch, "clips": clips, ODD: Image(shown[1, 0])}, 4)
    if kind == "wandb":
        sys.modules["wandb"].teardown()


def test_json_lines_name_files_beside_them(tmp_path):
    run_ranks(log_everything, 2, "jsonl", tmp_path)
    folder = tmp_path / "run"
    with anyshard.Tracker(directory=tmp_path) as resumed:
        resumed.log(
            {"alone": Image(FRAMES[1]), "a/b": Image(FRAMES[2]), "a_b": Image(FRAMES[3])}, 3
        )
    first, second, again = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert second["loss"] == 0.5 and second["batch"]["captions"] == ["first", "second"]
    named = []
    for paths, expected in (
        (first["alone"]["images"], PICTURE),
        (second["batch"]["images"], FRAMES[:2]),
        (second["clips"]["one"]["videos"], FRAMES),
        (second["clips"]["two"]["videos"], CLIPS),
        (second[ODD]["images"], CLIPS[1, 0]),
        *((again[key]["images"], FRAMES[n]) for n, key in enumerate(("alone", "a/b", "a_b"), 1)),
    ):
        named += [folder / path for path in paths]
        assert_shows([(folder / path).read_bytes() for path in paths], expected)
    assert sorted(named) == sorted((folder / "media").iterdir())


def test_tensorboard_s_event_files(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_ranks(log_everything, 2, "tensorboard", tmp_path)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    expected = {"alone": PICTURE, "batch/0": FRAMES[0], "batch/1": FRAMES[1], ODD: CLIPS[1, 0]}
    expected |= {"clips/one": FRAMES, "clips/two/0": CLIPS[0], "clips/two/1": CLIPS[1]}
    assert sorted(events.Tags()["images"]) == sorted(expected)
    for tag, pixels in expected.items():
        (event,) = events.Images(tag)
        assert (event.step, event.height, event.width) == (3 if tag == "alone" else 4, 6, 7)
        assert_shows([event.encoded_image_string], pixels)
    assert b"second" in events.Tensors("batch/1/caption/text_summary")[0].tensor_proto.string_val[0]


def history_of(file):
    """A W&B log is a header and records of seven bytes of framing each, while below 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start, history = file.read_bytes(), 7, {}
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        row = Record.FromString(content[start + 7 : end]).history
        for item in row.item:
            history[row.step.num, *(item.nested_key or [item.key])] = json.loads(item.value_json)
        start = end
    return history


def test_an_offline_run_of_weights_and_biases(tmp_path, monkeypatch):
    for folder in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{folder}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_ranks(log_everything, 2, "wandb", tmp_path)
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    history, files = history_of(file), file.parent / "files"
    assert history[4, "batch", "captions"] == ["first", "second"]
    assert history[4, "clips", "one", "_type"] == "video-file"
    for paths, expected in (
        ([history[3, "alone", "path"]], PICTURE),
        (history[4, "batch", "filenames"], FRAMES[:2]),
        ([history[4, "clips", "one", "path"]], FRAMES),
        ([video["path"] for video in history[4, "clips", "two", "videos"]], CLIPS),
        ([history[4, ODD, "path"]], CLIPS[1, 0]),
    ):
        assert all((files / path).resolve().is_relative_to(files.resolve()) for path in paths)
        assert_shows([(files / path).read_bytes() for path in paths], expected)


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_what_pipelines_return(output_type):
    from diffusers.video_processor import VideoProcessor

    processor, from_vae = VideoProcessor(), UNIT.permute(0, 4, 1, 2, 3) * 2 - 1
    images = processor.postprocess(from_vae[:, :, 0], output_type)
    videos = processor.postprocess_video(from_vae, output_type)
    with warnings.catch_warnings(action="error"):
        assert_shows(Image(images).encoded, CLIPS[:, 0])
        assert_shows(Image(images[0]).encoded, PICTURE)
        assert_shows(Video(videos).encoded, CLIPS)
        assert_shows(Video(videos[0]).encoded, FRAMES)
        assert_shows(Video(list(videos[0])).encoded, FRAMES)
        assert_shows(Video(from_vae, value_range=(-1, 1)).encoded, CLIPS)


@on_ranks(1)
def test_dtypes_devices_and_modes():
    picture = UNIT[0, 0].to(anyshard.init().device)
    for data in (picture.half(), picture.double().requires_grad_(), PICTURE, PICTURE / 255):
        assert_shows(Image(data).encoded, PICTURE)
    assert_shows(
        Image(picture.bfloat16()).encoded, (picture.bfloat16().float() * 255).round().cpu()
    )
    assert_shows(Image(picture > 0.5).encoded, (PICTURE > 127) * 255)
    assert_shows(Image(PICTURE.astype(int), value_range=(0, 255)).encoded, PICTURE)
    assert_shows(Image(PICTURE[::-1]).encoded, PICTURE[::-1])
    assert_shows(Image(as_pil(FRAMES)[0].quantize()).encoded, PICTURE)
    grey = FRAMES[..., 0]
    for data in (grey[0], grey[:1], grey[0, ..., None], as_pil(grey)[0]):
        assert_shows(Image(data).encoded, grey[0], "L")
    assert_shows(Image(grey, layout="NHW").encoded, grey, "L")
    assert_shows(Video(grey, layout="THW").encoded, grey, "L")
    clear = np.dstack([PICTURE, grey[1]])
    assert_shows(Image([clear, PIL.Image.fromarray(clear)]).encoded, [clear, clear], "RGBA")
    image = Image(changing := PICTURE.copy())
    changing[:] = 0
    assert_shows(image.encoded, PICTURE)


@pytest.mark.parametrize(
    ("fps", "count", "milliseconds"), [(24, 48, 2000), (200, 5, 100), (2, 1, 500)]
)
def test_a_video_lasts_as_long_as_it_should(fps, count, milliseconds):
    (content,) = Video([FRAMES[n % 5] for n in range(count)], fps=fps).encoded
    frames = PIL.ImageSequence.Iterator(PIL.Image.open(io.BytesIO(content)))
    assert sum(frame.info["duration"] for frame in frames) == milliseconds


def test_a_doubtful_range_warns():
    with pytest.warns(UserWarning, match=r"value_range=\(-1, 1\)"):
        assert_shows(Image(UNIT[0, 0] * 9 - 4).encoded, (PICTURE > 127) * 255)
    with pytest.warns(UserWarning, match="NaN"):
        assert_shows(Image(torch.tensor([[torch.nan, 1.0]])).encoded, [0, 255], "L")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(torch.zeros(3, 8, 3)), "fits each of 'HWC', 'CHW'"),
        (lambda: Video(torch.zeros(3, 3, 8, 8)), "fits each of 'TCHW', 'CTHW'"),
        (lambda: Image(torch.zeros(8, 28, 28)), "fits none"),
        (lambda: Image(PICTURE, layout="CHW"), "fits none"),
        (lambda: Image(FRAMES, layout="THWC"), "layout must be"),
        (lambda: Image(PICTURE.astype(int)), "no usual range"),
        (lambda: Image(PICTURE, value_range=(1, 1)), "value_range must be"),
        (lambda: Image(FRAMES, caption=["one"]), "a list of 5"),
        (lambda: Image([]), "an empty list"),
        (lambda: Image(np.zeros((0, 8, 8, 3))), r"not \(0, 8, 8, 3\)"),
        (lambda: Image("cat.png"), "not str"),
        (lambda: Video(PICTURE), "sequence of frames"),
        (lambda: Video([PICTURE, PICTURE[:5]]), "one size"),
        (lambda: Video(FRAMES, fps=0), "fps"),
    ],
)
def test_what_is_in_doubt_is_refused(make, message):
    with pytest.raises(anyshard.ConfigError, match=message):
        make()


def test_lists_are_batches_of_one_kind(tmp_path, monkeypatch):
    with anyshard.Tracker(directory=tmp_path) as tracker:
        tracker.log({"all": [*as_pil(FRAMES[:2]), Image(FRAMES[2:])]}, 1)
        for value in ([as_pil(FRAMES)], [Image(PICTURE), Video(FRAMES)], [Image(PICTURE), "a"]):
            with pytest.raises(anyshard.ConfigError, match="only images or only videos"):
                tracker.log({"mixed": value}, 2)
    paths = json.loads((tmp_path / "run/metrics.jsonl").read_text())["all"]["images"]
    assert_shows([(tmp_path / "run" / path).read_bytes() for path in paths], FRAMES)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(anyshard.ConfigError, match="pip install pillow"):
        Image(PICTURE)
