"""Fields that are read from other shards."""

import pickle

import pytest
import torch

import pyshard
import seams
from curating import NUMBERS, download, key_of, latents, npy, uid_of
from ordering import WAYS, make
from pyshard import Array, Joined, ShardDataset, ShardError
from pyshard import transforms as T
from shards import encode, picture, same, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")


@pytest.fixture(scope="module")
def laion(tmp_path_factory):
    return download(tmp_path_factory.mktemp("laion"))


def numbers_in(latent):
    return latent[:, 0, 0, 0].int().tolist()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("shuffle", "workers"), [(True, 0), (pyshard.Blocks(run=2), 0), (True, 2)])
def test_it_is_as_if_the_members_were_in_one_tar(
    laion, tmp_path, monkeypatch, way, shuffle, workers
):
    image = pyshard.Image("png", transform=[T.RandomResizedCrop(8), T.ToTensor()])
    other = latents(tmp_path / "other", NUMBERS[::-1])
    joined = Joined(other, "npy"), Joined(other, image), pyshard.Geometry(1), "cls"
    both = ShardDataset(latents(tmp_path / "both"), ("npy", image, pyshard.Geometry(1)))
    dataset = pickle.loads(pickle.dumps(ShardDataset(laion, joined)))
    found = list(make(way, dataset, 4, shuffle=shuffle, workers=workers)[0])
    assert same([batch[:3] for batch in found], list(make("loader", both, 4, shuffle=shuffle)[0]))
    assert all(numbers_in(batch[0]) == batch[3].tolist() for batch in found)
    jobs = seams.record_native(monkeypatch, "BatchJob")
    dataset[:4]
    assert len(jobs) == 2  # The two joined fields share one.


def test_on_another_field(laion, tmp_path):
    field = Joined(latents(tmp_path / "uid", name=uid_of), "npy", on=pyshard.Json(path="uid"))
    assert numbers_in(ShardDataset(laion, (field,))[:][0]) == NUMBERS
    classes = latents(tmp_path / "classes", [0, 1, 2], name="{:04}".format)
    field = Joined(classes, "npy", on=pyshard.Label(transform=lambda n: n % 3))
    assert numbers_in(ShardDataset(laion, (field,))[:][0]) == [n % 3 for n in NUMBERS]


@pytest.mark.parametrize("shuffle", [False, pyshard.Blocks(run=1)])
def test_an_absent_sample_or_member_is_missing(laion, tmp_path, shuffle):
    latents(tmp_path, [0, 4, 5])
    write_tar(tmp_path / "2.tar", {f"{key_of(1)}.txt": "no latent"})
    with pytest.raises(ShardError, match=r"'000000001': .*its sample in .* has no value"):
        ShardDataset(laion, (Joined(tmp_path, "npy"),))
    dataset = ShardDataset(laion, ("cls", Joined(tmp_path, "npy")), on_missing="drop")
    assert dataset[:][0].tolist() == numbers_in(dataset[:][1]) == [0, 4, 5]
    field = Joined(tmp_path, Array(default=torch.full((4, 2, 2), -1, dtype=torch.half)))
    for labels, found in pyshard.Loader(ShardDataset(laion, ("cls", field)), 2, shuffle=shuffle):
        assert numbers_in(found) == [n if n in (0, 4, 5) else -1 for n in labels.tolist()]


def test_a_replacement_swaps_both_sides(dataset_of, tmp_path):
    members = {f"{n}.npy": b"bad" if n == 1 else npy([n]) for n in range(5)}
    fields = "cls", Joined(write_tar(tmp_path / "other.tar", members), "npy"), pyshard.Index()
    own = {f"{n}.cls": "bad" if n == 3 else str(n) for n in range(5)}
    with pytest.raises(ShardError, match=r"other.tar: sample '1': member 'npy'"):
        dataset_of(own, fields)[:]
    batch = dataset_of(own, fields, on_error="replace")[:]
    assert [column.flatten().tolist() for column in batch] == [[0, 2, 2, 4, 4]] * 3


def test_it_works_in_sums_mixes_and_filters(laion, tmp_path):
    other = latents(tmp_path)
    joined, plain = ShardDataset(laion, (Joined(other, "npy"),)), ShardDataset(other, ("npy",))
    assert numbers_in((joined + plain)[:][0]) == NUMBERS * 2
    ((batch,),) = pyshard.Loader(pyshard.mix([joined, plain], [1, 1]), 52, shuffle=True)
    assert sorted(numbers_in(batch)) == sorted(NUMBERS * 2)
    dataset = ShardDataset(laion, ("cls",))
    for shift, expected in ((0, [0, 1, 2]), (2, [0])):  # The other shards' content counts.
        members = {f"{key_of(n)}.cls": str(n + shift) for n in NUMBERS}
        field = Joined(write_tar(tmp_path / "scores" / "0.tar", members), "cls")
        assert dataset.filter(lambda n: n < 3, field, cache_key="k")[:][0].tolist() == expected


def test_mistakes_are_named(laion, tmp_path):
    other = latents(tmp_path / "other")
    with pytest.raises(ShardError, match=r"no sample has a file for Text.*\['npy', 'png'\]"):
        ShardDataset(laion, (Joined(other, "txt"),))
    with pytest.raises(
        ShardError, match=f"like '000000000', but those files have keys like '{uid_of(0)}'"
    ):
        ShardDataset(laion, (Joined(latents(tmp_path / "uid", name=uid_of), "npy"),))
    again = write_tar(tmp_path / "again.tar", {f"{key_of(2)}.npy": npy([2])})
    with pytest.raises(ShardError, match=r"'000000002' is in two samples, in .*again.tar"):
        ShardDataset(laion, (Joined([other, again], "npy"),))
    with pytest.raises(TypeError, match="reads one of a sample's files"):
        Joined(other, pyshard.Key())


def test_the_options_of_the_dataset_apply(laion, tmp_path):
    members = {f"{key_of(n)}.jpg": encode(picture(64, 64, seed=n)) for n in range(3)}
    cut = write_tar(tmp_path / "cut.tar", members)
    cut.write_bytes(cut.read_bytes().rstrip(b"\0")[:-100])
    fields = "cls", Joined(cut, "jpg")
    with pytest.raises(ShardError, match="salvage"):
        ShardDataset(laion, fields, on_missing="drop")
    with pytest.warns(UserWarning, match="only the complete samples"):
        dataset = ShardDataset(laion, fields, on_missing="drop", on_bad_shard="salvage")
    assert 0 < len(dataset) < 3
