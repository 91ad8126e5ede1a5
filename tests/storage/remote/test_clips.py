"""A clip of a remote video needs only a part of its bytes."""

import pytest
import torch

pytest.importorskip("av", "18")

from server import Server

import pyshard
from clips import remuxed, video
from shards import write_tar


@pytest.mark.filterwarnings("ignore:.*remote shard")
def test_only_the_header_and_the_clip_are_downloaded(tmp_path):
    data = remuxed(video(count=48), repeats=5)
    shard = write_tar(tmp_path / "0.tar", {"0.mp4": data + b"\0\0\0\0free" + bytes(20 << 20)})
    fields = (pyshard.Video(frames=8, start="center"),)
    with Server(tmp_path) as server:
        dataset = pyshard.ShardDataset(f"{server.url}/0.tar", fields)
        server.forget()
        (((clip,),),) = pyshard.Loader(dataset, 1)
        assert 0 < sum(size for _, _, size in server.sent) < 2 << 20
    assert torch.equal(clip, pyshard.ShardDataset(shard, fields)[0][0])
