"""The same pipelines give the same samples as in webdataset."""

import contextlib
import gzip
import importlib
import io
import pickle
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from webdataset.autodecode import imagespecs

from compat.pipelines import IS_OLD, MARKS, PACKAGES, assert_alike, on_consumers
from pyshard import compat
from shards import encode, picture, tar_bytes, write_tar

pytestmark = MARKS


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied")
    for shard in range(2):
        members = {}
        for n in range(shard * 5, shard * 5 + 5):
            image = picture(24, 16, n).convert(["RGB", "L", "RGB", "RGBA", "P"][n % 5])
            name, kind = ("jpg", "JPEG") if n % 5 < 2 else ("png", "PNG")
            members |= {
                f"a/{n}.{name}": encode(image, kind),
                f"a/{n}.txt": f"caption é {n}\n",
                f"a/{n}.cls": f"{n}\n",
                f"a/{n}.JSON": f'{{"n": [{n}, null]}}',
                f"a/{n}.npy": saved(np.save, np.arange(3.0) + n),
                f"a/{n}.npz": saved(np.savez, x=np.arange(n)),
                f"a/{n}.more.txt.gz": gzip.compress(b"packed"),
                f"a/{n}.bin": bytes([n]),
            }
        write_tar(folder / f"{shard}.tar", members)
    return f"{folder}/{{0..1}}.tar"


def both(urls, chain):
    return [list(chain(wds.WebDataset(urls, shardshuffle=False))) for wds in PACKAGES]


@pytest.mark.parametrize("spec", imagespecs)
def test_image_specs(urls, spec):
    assert_alike(*both(urls, lambda ds: ds.decode(spec).to_tuple("jpg;png")))


@pytest.mark.parametrize("spec", ["pill", "pilrgb", "pilrgba"])
def test_pil_images_can_be_written_to(urls, spec):
    def marked(image):
        image.load()[0, 0] = 7
        return image

    assert_alike(*both(urls, lambda ds: ds.decode(spec).to_tuple("jpg;png").map_tuple(marked)))


def test_a_rare_image_extension(tmp_path):
    url = str(write_tar(tmp_path / "0.tar", {"a.vda": encode(picture(8, 8), "TGA")}))
    assert_alike(*both(url, lambda ds: ds.decode("rgb8")))


def sizes(key, data):
    return len(data) if key.endswith((".jpg", ".bin")) else None


CHAINS = {
    "undecoded": lambda ds: ds,
    "default decoders": lambda ds: ds.decode().map_dict(npz=dict),
    "own decoder": lambda ds: ds.decode(sizes, "rgb8").map_dict(npz=dict),
    "only": lambda ds: ds.decode("pil", only="txt png").decode(partial=True).map_dict(npz=dict),
    "select": lambda ds: ds.decode().select(lambda s: s["cls"] % 3).to_tuple("cls"),
    "slice": lambda ds: ds.slice(2, 9, 3).extract_keys("*.cls", "*.bin"),
    "generator": lambda ds: ds.compose(lambda items: (s["txt"] for s in items for _ in "ab")),
    "repeat": lambda ds: ds.to_tuple("cls").repeat(2),
    "spaces": lambda ds: ds.decode().to_tuple("__key__ __url__ cls"),
    "missing": lambda ds: ds.to_tuple("jpg", "cls", missing_is_error=False),
    "dropped": lambda ds: ds.to_tuple("jpg", "cls", handler=compat.ignore_and_continue),
    "rename": lambda ds: (
        ds.decode().rename(image="jpg;png", label="cls").map_dict(label=float, npz=dict)
    ),
    "rename alone": lambda ds: ds.rename(text="txt", keep=False).decode(),
    "renamed tuple": lambda ds: ds.rename(png="jpg;png").decode("l8").to_tuple("png", "txt"),
    "map": lambda ds: ds.map(lambda s: {"size": len(s["txt"])}).to_tuple("size", "__key__"),
    "map_tuple": lambda ds: ds.decode().to_tuple("txt", "cls", "bin").map_tuple(None, str),
    "batched": lambda ds: ds.decode("torch").to_tuple("jpg;png cls npy txt json").batched(4),
    "whole batches": lambda ds: ds.decode().rename(x="jpg;png").batched(4, partial=False),
    "uncollated": lambda ds: ds.to_tuple("cls").batched(3, collation_fn=None).map(len),
    "with_epoch": lambda ds: ds.to_tuple("cls").with_epoch(23),
    "with_epoch of batches": lambda ds: ds.to_tuple("cls").with_epoch(7).batched(5),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(urls, name):
    if IS_OLD and name in ("missing", "whole batches"):
        pytest.skip("this version of webdataset cannot run the chain")
    assert_alike(*both(urls, CHAINS[name]))


def test_a_loader_that_batches_again(urls):
    def batches(wds):
        dataset = wds.WebDataset(urls, shardshuffle=False).decode().to_tuple("cls npy").batched(4)
        return list(wds.WebLoader(dataset, batch_size=None).unbatched().batched(3))

    assert_alike(batches(compat), batches(webdataset))


def test_every_name_and_submodule_of_webdataset_exists():
    own = {"DataPipeline", "FluidWrapper", "WebDataset", "WebLoader"}
    replaced = {"compat", "pipeline", "tariterators", "tarfile_samples", "tarfile_to_samples"}
    for name in (name for name in vars(webdataset) if name[0] != "_"):
        ours, theirs = getattr(compat, name), getattr(webdataset, name)
        assert issubclass(ours, theirs) if name in own else name in replaced or ours is theirs
    for name in ("autodecode", "filters", "gopen", "handlers", "shardlists", "utils", "writer"):
        module = importlib.import_module(f"pyshard.compat.{name}")
        assert module is importlib.import_module(f"webdataset.{name}")
    assert importlib.import_module("pyshard.compat.pipeline").DataPipeline is compat.DataPipeline
    assert importlib.import_module("pyshard.compat.compat").WebLoader is compat.WebLoader
    assert compat.tariterators.base_plus_ext is webdataset.tariterators.base_plus_ext


def test_objects_of_both_packages_can_be_mixed(urls):
    theirs = webdataset.WebDataset(urls, shardshuffle=False)
    expected = list(theirs.decode().to_tuple("cls"))
    assert (
        list(compat.DataPipeline(theirs, webdataset.decode(), compat.to_tuple("cls"))) == expected
    )
    assert list(compat.FluidWrapper(theirs).decode().to_tuple("cls")) == expected
    ours = compat.WebDataset(urls).decode().to_tuple("cls")
    assert list(webdataset.WebLoader(ours, None).slice(4)) == list(map(list, expected[:4]))
    mixed = compat.RoundRobin([ours, theirs.decode().to_tuple("cls")], longest=True)
    assert sorted(mixed) == sorted(expected * 2)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.mark.parametrize(
    "decode",
    [
        lambda: compat.decode("pil"),
        lambda: compat.map(compat.Decoder([])),
        lambda: compat.xdecode(must_decode=False),
    ],
)
def test_nothing_is_unpickled(tmp_path, decode):
    url = str(write_tar(tmp_path / "0.tar", {"a.pyd": (pickled := pickle.dumps(Payload()))}))
    with pytest.warns(UserWarning, match="never unpickles"):
        assert [s["pyd"] for s in compat.WebDataset(url).compose(decode())] == [pickled]


def test_trusted_pickles_can_be_loaded_as_the_warning_says(tmp_path):
    url = str(write_tar(tmp_path / "0.tar", {"a.pyd": pickle.dumps([1])}))
    dataset = compat.WebDataset(url).decode(compat.handle_extension("pyd", pickle.loads))
    assert list(dataset.to_tuple("pyd")) == [([1],)]


def test_pth_members_load_only_weights(tmp_path):
    members = {"a.pth": saved(lambda file: torch.save(torch.ones(2), file))}
    members["b.pth"] = saved(lambda file: torch.save(Payload(), file))
    members["c.npy"] = saved(np.save, np.array([Payload()]))
    errors = []
    dataset = compat.WebDataset(write_tar(tmp_path / "0.tar", members))
    (sample,) = dataset.decode(handler=lambda error: errors.append(error) or True)
    assert sample["pth"].tolist() == [1, 1]
    assert len(errors) == 2


def link(name, kind, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


ODD_MEMBERS = {
    "hard link": [("a.cls", "1"), link("b.cls", tarfile.LNKTYPE, "a.cls")],
    "link in a sample": [("a.cls", "1"), link("a.txt", tarfile.SYMTYPE, "a.cls")],
    "link to a later file": [link("a.cls", tarfile.SYMTYPE, "b.cls"), ("b.cls", "1")],
    "broken link": [("a.cls", "1"), link("b.cls", tarfile.SYMTYPE, "gone")],
    "interleaved": [("a.cls", "1"), ("b.cls", "2"), ("a.txt", "3")],
    "marked as bad": [("a.__bad__", "1"), ("a.cls", "1"), ("b.cls", "2")],
    "upper case": [("a.É", "1")],
}


@pytest.mark.parametrize("name", ODD_MEMBERS)
def test_odd_members_with_a_shuffle(tmp_path, name):
    url = str(write_tar(tmp_path / "0.tar", ODD_MEMBERS[name]))
    shuffled = both(url, lambda ds: ds.shuffle(9))
    assert_alike(*(sorted(s, key=lambda s: (s["__key__"], "cls" in s)) for s in shuffled))
    assert_alike(*both(url, lambda ds: ds.to_tuple("__key__")))
    with pytest.raises(TypeError):
        len(compat.WebLoader(compat.WebDataset(url), None))


def keys(dataset):
    return sorted(sample["__key__"] for sample in dataset)


def test_an_iterable_dataset_of_urls(urls, monkeypatch):
    class Urls(torch.utils.data.IterableDataset):
        def __iter__(self):
            names = webdataset.shardlists.expand_urls(urls)
            return iter([{"url": name} for name in names] if IS_OLD else names)

    def shares(wds):
        dataset = wds.WebDataset(Urls(), shardshuffle=False)
        return on_consumers(monkeypatch, 1, 2, lambda _: keys(dataset))

    assert shares(compat) == shares(webdataset)


def test_positional_arguments(urls):
    resampled = (True,) if IS_OLD else (False, True)
    for wds in PACKAGES:
        dataset = wds.WebDataset(urls, wds.reraise_exception, *resampled)
        assert len(list(dataset.slice(25))) == 25


def test_a_command_in_a_list_keeps_its_braces(urls):
    command = f"""pipe:OPTIONS='{{"a":1,"b":2}}' cat {urls.replace("{0..1}", "0")}"""
    assert_alike(*both([command], lambda ds: ds.to_tuple("cls")))


def test_gopen_rewrite(urls, monkeypatch):
    first, second = webdataset.shardlists.expand_urls(urls)
    monkeypatch.setenv("GOPEN_REWRITE", f"{first}={second}")
    for build in (
        lambda wds: wds.WebDataset([first], shardshuffle=False),
        lambda wds: wds.DataPipeline(wds.SimpleShardList([first]), wds.tarfile_to_samples()),
    ):
        assert_alike(*(keys(build(wds).compose(wds.shuffle(9))) for wds in PACKAGES))


def test_a_rank_without_shards(urls, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for wds in PACKAGES:
        dataset = wds.WebDataset(urls, shardshuffle=False, nodesplitter=wds.split_by_node)
        with contextlib.nullcontext() if IS_OLD else pytest.raises(ValueError, match="No samples"):
            assert list(dataset.compose(lambda samples: samples)) == []


def test_a_star_import_of_tariterators():
    names = {}
    exec("from pyshard.compat.tariterators import *", names)
    assert names["valid_sample"] is webdataset.tariterators.valid_sample
    assert names["url_opener"] is compat.tariterators.url_opener


def test_joined_tars_end_with_the_first(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes({"a.cls": "1"}) + tar_bytes({"b.cls": "2"}))
    assert_alike(*both(str(tmp_path / "0.tar"), lambda ds: ds.shuffle(9)))
