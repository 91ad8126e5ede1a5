"""Filtered views, and their stored results."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyshard
import seams
from pyshard import Json, Loader, ShardDataset, ShardError
from pyshard import transforms as T
from seams import main
from shards import numbered_shards, run, write_tar

KEPT = [n for n in range(70) if n % 3]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    seams.patch(monkeypatch, FILTER_CHUNK_SIZE=16, FILTER_BATCH_SIZE=4, FILTER_IMAGE_BATCH_SIZE=4)
    # These tests count evaluations. test_filter_identity.py covers the spot check.
    seams.patch(monkeypatch, spot_check=lambda self: b"")


@pytest.fixture
def dataset(tmp_path):
    shards = numbered_shards(tmp_path / "data", [30, 0, 7, 33])
    return ShardDataset(shards, ("cls",), cache_dir=tmp_path / "cache")


class Predicate:
    def __init__(self):
        self.seen = []

    def __call__(self, label):
        self.seen.append(label)
        return label % 3


def labels(batches):
    return [label for batch in batches for label in batch[0].tolist()]


def state(view):
    return Loader(view, 4).state_dict()


def judged(dataset, field="cls", cache_key="k"):
    predicate = Predicate()
    dataset.filter(predicate, field, cache_key=cache_key)
    return len(predicate.seen)


@pytest.fixture(scope="module")
def long_shard(tmp_path_factory):
    members = {f"{n}.cls": str(n) for n in range(5001)}
    return write_tar(tmp_path_factory.mktemp("long") / "0.tar", members)


@pytest.mark.filterwarnings("ignore:.*mask that is all false")
@pytest.mark.parametrize("share", [0, 0.002, 0.5, 1])
@pytest.mark.parametrize("size", [0, 1, 64, 5001])
def test_a_mask_gives_its_set_bits(long_shard, size, share):
    mask = np.random.default_rng(0).random(size) < share
    whole = ShardDataset(long_shard, ("cls",)).subset(range(size))
    view = pickle.loads(pickle.dumps(whole.subset(mask)))
    assert list(map(int, view.keys())) == np.flatnonzero(mask).tolist()
    assert state(view)["fingerprint"]


@pytest.mark.parametrize(
    ("fields", "predicate"),
    [
        ("txt", lambda text: text == "caption 31"),
        (pyshard.Key(), lambda key: key == "000031"),
        (("txt",), lambda sample: sample == ("caption 31",)),
        ({"t": "txt"}, lambda sample: sample == {"t": "caption 31"}),
        (None, lambda sample: sample == {"__key__": "000031", "cls": 31, "txt": "caption 31"}),
    ],
)
def test_the_forms_of_fields(dataset, fields, predicate):
    assert list(dataset.filter(predicate, fields)) == [(31,)]


def test_only_the_filters_fields_are_decoded_and_no_transform_runs(dataset_of):
    members = {"a.cls": "1", "a.txt": "one", "b.cls": "not a number", "b.txt": "two"}
    dataset = dataset_of(members, ("cls",), transform=lambda sample: -sample[0])
    assert list(dataset.filter("one".__eq__, "txt")) == [-1]


def test_filters_compose_with_other_views(dataset):
    view = dataset.filter(Predicate(), "cls")
    assert seams.is_known_to_ascend(view)
    assert list(view.shard_counts().values()) == [20, 0, 4, 22]
    assert labels(Loader(pickle.loads(pickle.dumps(view)), 8)) == KEPT
    assert view["000004"] == (4,)
    both = dataset.subset([9, 8, 8]) + view
    assert labels(Loader(both.filter(lambda n: 6 < n < 10, "cls"), 8)) == [9, 8, 8, 7, 8]
    nothing = view.filter(lambda _: False, "cls")
    assert list(nothing.filter(bool, "cls", cache_key="k")) == []


def test_equal_steps_and_exact_resume(dataset):
    def loader(rank):
        view = dataset.filter(Predicate(), "cls", cache_key="k")
        return Loader(view, 4, shuffle=True, rank=rank, world_size=3)

    shares = [labels(loader(rank)) for rank in range(3)]
    assert [len(share) for share in shares] == [16] * 3
    assert sorted(set().union(*shares)) == KEPT
    first = loader(1)
    for step, _ in zip(range(1, len(first)), first, strict=False):
        resumed = loader(1)
        resumed.load_state_dict(first.state_dict())
        assert labels(resumed) == shares[1][4 * step :]


def test_the_fingerprint_depends_only_on_what_is_kept(dataset):
    states = [state(dataset.filter(Predicate(), "cls", cache_key=k)) for k in (None, "a", "a", "b")]
    assert states == states[:1] * 4
    assert states[0]["fingerprint"] == "a13449769ecfb866a06940d8dd59f685"  # Saved states hold it.
    with pytest.raises(ValueError, match="another dataset"):
        Loader(dataset.filter(lambda n: n < len(KEPT), "cls"), 4).load_state_dict(states[0])


def test_missing_fields(dataset_of):
    members = {"a.cls": "0", "b.cls": "1", "b.txt": "no", "c.cls": "2", "c.txt": "yes"}
    with pytest.raises(ShardError, match=r"sample 'a'.*on_missing"):
        dataset_of(members, ("cls",)).filter(bool, "txt")
    assert list(dataset_of(members, ("cls",), on_missing="drop").filter("yes".__eq__, "txt")) == [
        (2,)
    ]
    with_default = pyshard.Text(default="yes")
    assert list(dataset_of(members, ("cls",)).filter("yes".__eq__, with_default)) == [(0,), (2,)]


def test_a_bad_sample_is_never_judged(tmp_path, caplog):
    path = write_tar(tmp_path / "a.tar", {"a.cls": "1", "b.cls": "bad", "c.cls": "2"})
    predicate = Predicate()
    view = ShardDataset(path, on_error="replace").filter(predicate, "cls", cache_key="k")
    assert (list(view.keys()), predicate.seen) == (["a", "c"], [1, 2])
    assert "filter() dropped a bad sample" in caplog.text
    with pytest.raises(ShardError, match="sample 'b'"):
        ShardDataset(path).filter(predicate, "cls", cache_key="k")


def test_a_failing_predicate_is_located_and_finished_chunks_are_kept(dataset, tmp_path):
    seen, flag = [], tmp_path / "fixed"

    def predicate(n):
        seen.append(n)
        return flag.exists() or 1 / (n - 35)

    with pytest.raises(ShardError, match=r"predicate .* raised ZeroDivisionError") as caught:
        dataset.filter(predicate, "cls", cache_key="k")
    assert (caught.value.key, caught.value.shard) == ("000035", str(tmp_path / "data/0002.tar"))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    flag.touch()
    seen.clear()
    assert len(dataset.filter(predicate, "cls", cache_key="k")) == 70
    assert seen == list(range(32, 70))


def test_wrong_arguments(dataset):
    with pytest.raises(TypeError, match="predicate must be"):
        dataset.filter("cls", bool)
    with pytest.raises(TypeError, match="cache_key must be"):
        dataset.filter(bool, "cls", cache_key=True)


def test_what_a_stored_result_depends_on(dataset):
    assert [judged(dataset), judged(dataset), judged(dataset, cache_key="other")] == [70, 0, 70]
    assert judged(dataset.subset(range(69, -1, -1))) == 70
    assert [judged(dataset, Json("cls", default=d)) for d in (0, 1, 0)] == [70, 70, 0]


def test_a_stored_result_of_images_is_found_again(image_shards):
    def field(size):
        return pyshard.Image(transform=[T.RandomCrop(size), lambda i: i.width], native=False)

    dataset = ShardDataset(image_shards)
    fields = [field(8), field(8), field(9)]
    assert [judged(dataset, field) for field in fields] == [46, 0, 46]


@pytest.mark.parametrize("published", [False, True])
def test_rewritten_contents_are_noticed(tmp_path, published):
    for label, expected in [("1", 1), ("3", 0)]:
        shards = write_tar(tmp_path / "a.tar", {"a.cls": label})
        if published:
            main(["index", str(shards), "--out", str(tmp_path / label), "--quiet"])
            shards = tmp_path / label / "pyshard-index.json"
        assert len(ShardDataset(shards).filter(Predicate(), "cls", cache_key="k")) == expected
        time.sleep(0.02)  # File times are coarse.


def test_damaged_chunks_are_judged_again(dataset, tmp_path):
    judged(dataset)
    flipped, cut, swapped, other, _ = sorted(tmp_path.glob("cache/filters-v2/*/*/*.chunk"))
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\xff")
    cut.write_bytes(b"")
    swapped.write_bytes(other.read_bytes())
    assert [judged(dataset), judged(dataset)] == [48, 0]


def test_an_unwritable_cache_only_costs_time(dataset, tmp_path):
    (tmp_path / "cache" / "filters-v2").write_text("not a folder")
    with pytest.warns(UserWarning, match="cannot be stored"):
        assert labels(Loader(dataset.filter(Predicate(), "cls", cache_key="k"), 8)) == KEPT


def test_ranks_divide_the_work(dataset):
    all_at_work = threading.Barrier(3, timeout=20)

    def rank(_):
        predicate = Predicate()

        def meet(label):
            if not predicate.seen:
                all_at_work.wait()
            return predicate(label)

        return state(dataset.filter(meet, "cls", cache_key="k")), predicate.seen

    with ThreadPoolExecutor(3) as pool:
        states, seen = zip(*pool.map(rank, range(3)), strict=True)
    assert sorted(label for own in seen for label in own) == list(range(70))
    assert list(states) == [state(dataset.filter(Predicate(), "cls"))] * 3


def test_the_claim_of_a_dead_rank_expires(dataset, tmp_path):
    judged(dataset)
    (chunk,) = tmp_path.glob("cache/filters-v2/*/*/16-32.chunk")
    chunk.unlink()
    owner = run("-Sc", "import os, socket; print(socket.gethostname(), os.getpid())", cwd=tmp_path)
    (chunk.parent / "claims" / chunk.name).write_text(owner.stdout)
    assert judged(dataset) == 16
