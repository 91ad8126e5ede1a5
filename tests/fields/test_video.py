"""Video gives the frames of a full decode."""

import collections

import pytest
import torch

pytest.importorskip("av", "18")

import pyshard
from clips import all_frames, remuxed, video
from pyshard import Loader, ShardError, Video
from pyshard import transforms as T

KINDS = {
    "h264.mp4": video,
    "hevc.mp4": lambda: video("libx265"),
    "vp9.webm": lambda: video("libvpx-vp9", "webm"),
    "h264.mkv": lambda: video(format="matroska"),
    "mpeg4.avi": lambda: video("mpeg4", "avi"),
    "h264.ts": lambda: video(format="mpegts"),
    "fragments.mp4": lambda: video(movflags="frag_keyframe+empty_moov"),
    "variable.mp4": lambda: video(steps=(1, 3, 1, 1, 5)),
    "cut.mp4": lambda: remuxed(video(), shift=0.28),
    "variable.ts": lambda: video(format="mpegts", steps=(1, 3, 1, 1, 5)),
    "refresh.mp4": lambda: video(options={"x264-params": "keyint=12:intra-refresh=1:bframes=0"}),
    "turned.mp4": lambda: video(rotation=90),
}


def clips_of(dataset, count):
    loader = Loader(dataset, 25, samples_per_epoch=count)
    return [clip for (batch,) in loader for clip in batch]


def start_of(clip, frames):
    (start,) = (n for n, frame in enumerate(frames) if torch.equal(frame, clip[0]))
    return start


@pytest.mark.parametrize("kind", KINDS)
def test_every_start_gives_the_frames_of_a_full_decode(dataset_of, kind):
    data, name = KINDS[kind](), "0." + kind.partition(".")[2]
    (frames, _), starts = all_frames(data), collections.Counter()
    assert len(frames) == (33 if kind == "cut.mp4" else 40)
    dataset = dataset_of({name: data}, (Video(frames=4, stride=3),))
    for clip in clips_of(dataset, 150):
        starts[start := start_of(clip, frames)] += 1
        assert torch.equal(clip, frames[start : start + 10 : 3])
    assert len(starts) >= len(frames) - 11
    assert max(starts.values()) < 16
    size = dataset.with_fields((pyshard.Size(name[2:]),))[0][0]
    assert size.tolist() == list(frames.shape[2:])


@pytest.mark.parametrize("kind", ["variable.mp4", "variable.ts", "cut.mp4", "vp9.webm"])
def test_fps_takes_the_frame_that_is_on_the_screen(dataset_of, kind):
    frames, times = all_frames(data := KINDS[kind]())
    dataset = dataset_of({"0." + kind.partition(".")[2]: data}, (Video(frames=5, fps=10),))
    for clip in clips_of(dataset, 40):
        first = times[start_of(clip, frames)]
        shown = [sum(time <= first + n / 10 + 1e-6 for time in times) - 1 for n in range(5)]
        assert torch.equal(clip, frames[shown])


def test_fixed_starts_short_videos_and_defaults(dataset_of):
    frames, _ = all_frames(data := video(count=9))
    fields = {
        "first": Video(frames=3, start="first"),
        "center": Video(frames=3, start="center"),
        "long": Video(frames=4, stride=4),
        "seconds": pyshard.Duration("mp4"),
    }
    sample = dataset_of({"0.mp4": data}, fields)[0]
    assert torch.equal(sample["first"], frames[:3])
    assert torch.equal(sample["center"], frames[3:6])
    assert torch.equal(sample["long"], frames[[0, 4, 8, 8]])
    assert sample["seconds"] == pytest.approx(9 / 25)
    assert dataset_of({"0.mp4": data, "1.txt": ""}, (Video(frames=1, default=None),))[1] == (None,)


def test_two_fields_get_different_clips_and_a_default_stays_as_it_is(dataset_of):
    field = Video(frames=1, transform=[T.ToTensor(), torch.neg], default=torch.ones(1))
    dataset = dataset_of({"0.mp4": video(), "1.txt": ""}, (field, field))
    ((first, second),) = Loader(dataset.subset([0] * 4), 4)
    assert not torch.equal(first, second)
    assert dataset[1][0].tolist() == [1]


def test_all_frames_take_the_same_draws_also_in_workers(dataset_of):
    frames, _ = all_frames(data := video(count=4))
    steps = [T.RandomCrop((48, 60)), T.ToTensor(), torch.neg]
    dataset = dataset_of({f"{n}.mp4": data for n in range(8)}, (Video(frames=4, transform=steps),))
    crops = [frames[..., left : left + 60] / -255 for left in range(5)]
    ((clips,),), ((again,),) = (Loader(dataset, 8, num_workers=n) for n in (0, 1))
    assert torch.equal(clips, again)
    lefts = [[torch.allclose(clip, crop) for crop in crops].index(True) for clip in clips]
    assert len(set(lefts)) > 1


def test_a_damaged_clip_is_a_bad_sample(dataset_of):
    good = video(movflags="frag_keyframe+empty_moov", count=12)
    whole = video(count=12)
    bad = [b"", b"#EXTM3U\n#EXTINF:1,\nfile:0.ts\n", whole[: len(whole) // 2], good[:-300]]
    bad.append(whole[:1200] + bytes(600) + whole[1800:])
    bad.append((matroska := video(format="matroska", steps=(5,)))[: len(matroska) // 2])
    members = {f"{n}.mp4": data for n, data in enumerate([*bad, good])}
    dataset = dataset_of(members, (Video(frames=12),))
    for number in range(len(bad)):
        with pytest.raises(ShardError, match=f"sample '{number}': member 'mp4'"):
            dataset[number]
    (clips,) = dataset_of(members, (Video(frames=12),), on_error="replace")[:]
    assert torch.equal(clips, all_frames(good)[0].expand(7, -1, -1, -1, -1))


def test_a_changed_shard_is_not_a_bad_sample(dataset_of):
    dataset = dataset_of({"0.mp4": video(count=2)}, (Video(frames=1),), on_error="replace")
    with open(*dataset.shard_counts(), "r+b") as shard:
        shard.write(bytes(512))
    with pytest.raises(ShardError, match="changed") as caught:
        dataset[0]
    assert "replace" not in str(caught.value)


def test_limits_and_steps_that_cannot_work(dataset_of):
    with pytest.raises(ValueError, match="frames"):
        Video(frames=5000)
    with pytest.raises(ValueError, match="put it after ToTensor"):
        dataset_of({"0.mp4": b""}, (Video(frames=1, transform=lambda image: image),))
    with pytest.raises(ShardError, match="over the limit of 2 GB"):
        dataset_of({"0.mp4": video(count=2)}, (Video(frames=4096, transform=T.Resize(512)),))[0]
