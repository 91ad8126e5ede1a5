"""The same pipelines give the same samples as in webdataset."""

import gzip
import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
import webdataset
from webdataset.autodecode import imagespecs

from pyshard import compat
from shards import encode, picture, write_tar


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


def assert_alike(ours, theirs):
    if isinstance(theirs, PIL.Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = np.array(ours), np.array(theirs)
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_alike(ours[name], theirs[name])
    elif isinstance(theirs, (list, tuple)):
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other)
    elif isinstance(theirs, (np.ndarray, torch.Tensor)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.array_equal(ours, theirs)
    else:
        assert ours == theirs


def both(urls, chain):
    ours, theirs = (chain(wds.WebDataset(urls, shardshuffle=False)) for wds in (compat, webdataset))
    items = list(ours)
    assert len(ours) == len(items)
    return items, list(theirs)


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
    "default decoders": lambda ds: ds.decode(),
    "own decoder": lambda ds: ds.decode(sizes, "rgb8"),
    "only": lambda ds: ds.decode("pil", only="txt png").decode(partial=True),
    "spaces": lambda ds: ds.decode().to_tuple("__key__ __url__ cls"),
    "missing": lambda ds: ds.to_tuple("jpg", "cls", missing_is_error=False),
    "dropped": lambda ds: ds.to_tuple("jpg", "cls", handler=compat.ignore_and_continue),
    "rename": lambda ds: ds.decode().rename(image="jpg;png", label="cls").map_dict(label=float),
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
    assert_alike(*both(urls, CHAINS[name]))


def test_a_loader_that_batches_again(urls):
    def batches(wds):
        dataset = wds.WebDataset(urls, shardshuffle=False).decode().to_tuple("cls npy").batched(4)
        return list(wds.WebLoader(dataset, batch_size=None).unbatched().batched(3))

    assert_alike(batches(compat), batches(webdataset))


def test_only_the_names_of_webdataset_are_public():
    assert [name for name in compat.__all__ if not hasattr(webdataset, name)] == []
    for kind in ("WebDataset", "WebLoader"):
        ours, theirs = (set(dir(getattr(wds, kind))) for wds in (compat, webdataset))
        assert [name for name in ours - theirs if not name.startswith("_")] == []


def test_nothing_is_unpickled(tmp_path):
    members = {"a.pkl": pickle.dumps([1]), "a.npy": saved(np.save, np.array([{}]))}
    dataset = compat.WebDataset(write_tar(tmp_path / "0.tar", members)).decode()
    with pytest.warns(UserWarning, match="never unpickles"):
        assert list(dataset.to_tuple("pkl")) == [(members["a.pkl"],)]
    with pytest.raises(Exception, match="allow_pickle"):
        list(dataset.to_tuple("npy"))
