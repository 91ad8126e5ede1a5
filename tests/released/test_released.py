"""Checks compatibility with the files and the API of each release, as stored by make.py."""

import inspect
import json
import pickle
import pickletools
import shutil
import zipfile
from pathlib import Path

import pytest
import scenarios
import torch
import webdataset
from torch.utils.data import DataLoader

import pyshard
from pixels import in_python
from pyshard import transforms as T
from pyshard._cli import main
from shards import run_script

RELEASES = ["5fccafe", "ab3ac50"]
HERE = Path(__file__).parent

pytestmark = [
    pytest.mark.codec("jpeg"),
    pytest.mark.filterwarnings("error::UserWarning", "ignore:no sample has a file"),
]


def stored(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())


def each_entry_of(name):
    entries = [(r, key, value) for r in RELEASES for key, value in stored(r, name).items()]
    ids = [f"{release}-{key}" for release, key, _ in entries]
    return pytest.mark.parametrize(("release", "name", "entry"), entries, ids=ids)


@pytest.fixture(autouse=True)
def _resizing_as_pillow_13(monkeypatch):
    """Resize like Pillow 13, which created the stored pixels, whichever Pillow is installed."""
    rule = pyshard._core.ResizeRule.by_shrinkage
    monkeypatch.setattr("pyshard.transforms._geometry.RESIZE_RULE", rule)


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def packed(release, tmp_path):
    return shutil.copytree(HERE / release / "packed", tmp_path / "packed")


def test_a_packed_folder_opens_whole_without_a_scan(release, packed, tmp_path):
    manifest = packed / "index" / "pyshard-index.json"
    dataset = pyshard.ShardDataset(manifest, ("__key__", "cls", "jpg"), cache_dir=tmp_path / "new")
    assert scenarios.summary(list(dataset)) == stored(release, "samples")
    assert not list(tmp_path.glob("new/**/*.idx"))
    assert main(["check", str(manifest), "--quiet"]) == 0


def test_published_seek_tables_are_in_use(packed):
    """Damaged tables must cause a warning. The other tests would also pass if they were ignored."""
    (path,) = packed.glob("index/*.seek")
    data = bytearray(path.read_bytes())
    data[300:800] = bytes(500)
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="seek table"):
        list(scenarios.loader(packed, "in order", 0, 1))


def test_a_packed_folder_can_be_packed_again(packed, tmp_path):
    (tmp_path / "source" / "ant").mkdir(parents=True)
    shutil.copy(HERE / RELEASES[0] / "picture.png", tmp_path / "source" / "ant")
    assert main(["pack", str(tmp_path / "source"), "--out", str(packed), "--force", "--quiet"]) == 0
    assert len(pyshard.ShardDataset(packed)) == 1


@each_entry_of("states")
@pytest.mark.parametrize("kind", [pyshard.Loader, pyshard.IterableShardDataset])
def test_a_state_resumes_with_the_same_samples_and_pixels(release, name, entry, packed, kind):
    for rank, following in enumerate(entry["ranks"]):
        source = scenarios.loader(packed, name, rank, 2, kind)
        source.load_state_dict(entry["state"])
        size = None if "buckets" in name else source.batch_size
        loader = source if kind is pyshard.Loader else DataLoader(source, size)
        assert scenarios.lines(loader) == following["rest"]
        lines = scenarios.lines(loader)[:4]
        if "weights" in name and entry["state"]["version"] == 1:
            # Version 1's rounding could miss a class, so it is kept only for the resumed epoch.
            fresh = scenarios.loader(packed, name, rank, 2)
            fresh.set_epoch(2)
            assert lines == scenarios.lines(fresh)[:4]
        else:
            assert lines == following["next epoch"]


@each_entry_of("states")
def test_a_resumed_epoch_can_be_saved_and_resumed_again(release, name, entry, packed):
    first, second = (scenarios.loader(packed, name, 1, 2) for _ in range(2))
    first.load_state_dict(entry["state"])
    assert first.state_dict().keys() == entry["state"].keys()  # For torch.distributed.checkpoint.
    lines = scenarios.lines([next(iter(first))])
    second.load_state_dict(first.state_dict())
    assert lines + scenarios.lines(second) == entry["ranks"][1]["rest"]


@each_entry_of("states")
def test_a_state_resumes_with_another_world_size(release, name, entry, packed):
    loader = scenarios.loader(packed, name, 0, 1)
    loader.load_state_dict(entry["state"])
    first, second = (following["rest"] for following in entry["ranks"])
    in_turn = [line for pair in zip(first, second, strict=True) for line in pair]
    lines = scenarios.lines(loader)
    assert len(in_turn) - len(lines) in (0, 1)  # Two ranks may need a sample of padding.
    assert lines == in_turn[: len(lines)]


def nearly(value):
    if isinstance(value, dict):
        return {name: nearly(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.parametrize("origin", ["pickled", "pickled twice", "made now"])
@pytest.mark.parametrize(
    ("release", "kind"), [(path.parent.name, path.stem) for path in sorted(HERE.glob("*/*.pickle"))]
)
def test_fields_and_steps_give_their_stored_results(release, kind, origin, monkeypatch):
    if kind == "additions":
        pytest.importorskip("pyarrow")
    monkeypatch.chdir(folder := HERE / release)
    # A call of Compose draws other random values now, as the changelog says.
    monkeypatch.setattr(
        pyshard.transforms.Compose, "__call__", lambda self, x: in_python(self.transforms, x)
    )
    make, results_of = scenarios.PICKLES[kind]
    held = pickle.loads((folder / f"{kind}.pickle").read_bytes())
    if origin != "pickled":
        held = make() if origin == "made now" else pickle.loads(pickle.dumps(held))
    assert results_of(held, folder) == nearly(stored(release, kind))


def breaks(before, now):
    """List the reasons why a valid call with the parameters `before` may fail with `now`."""
    if before is None:
        return []
    if now is None:
        return ["it cannot be called"]
    found = []
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    takes_any_keyword = any(kind == "VAR_KEYWORD" for _, kind, _ in now)
    for place, (name, kind, default) in enumerate(before):
        if name not in by_name:
            if not (takes_any_keyword and kind in ("KEYWORD_ONLY", "VAR_KEYWORD")):
                found.append(f"{name} is gone")
            continue
        place_now, kind_now, default_now = by_name.pop(name)
        if kind_now != kind and (kind_now != "POSITIONAL_OR_KEYWORD" or "VAR" in kind):
            found.append(f"{name} has become {kind_now}")
        if "POSITIONAL" in kind and place_now != place:
            found.append(f"{name} has moved")
        if default is not None and default_now != default:
            found.append(f"{name} has the default {default_now}, not {default}")
    new = [name for name, (_, kind, default) in by_name.items() if not (default or "VAR" in kind)]
    return found + [f"{name} is new, and required" for name in new]


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, *, d=3, **more: 0, True),
        (lambda a, b=1, **more: 0, True),
        (lambda a, **more: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_of_parameters(now, fits):
    before = scenarios.parameters(lambda a, b=1, *, c=2: 0)
    assert (breaks(before, scenarios.parameters(now)) == []) is fits


def test_public_names_accept_their_released_arguments(release):
    before, now = stored(release, "names"), scenarios.names()
    if "pyshard.Images" in before:  # The changelog lists this new default for `source`.
        before["pyshard.Images"][0][2] = now["pyshard.Images"][0][2]
    before.pop("pyshard.compat.WebDataset.__len__")  # The changelog says to call with_length().
    if "empty_check" not in inspect.signature(webdataset.WebDataset).parameters:
        # compat has the arguments of the installed webdataset, and an old one lacks some.
        before = {name: found for name, found in before.items() if ".compat." not in name}
    assert before.keys() <= now.keys()
    assert {name: found for name in before if (found := breaks(before[name], now[name]))} == {}


@each_entry_of("flags")
def test_commands_accept_their_released_arguments(release, name, entry):
    now = scenarios.flags()[name]
    assert entry.keys() <= now.keys()
    for flag, was in entry.items():
        assert (now[flag]["values"], now[flag]["default"]) == (was["values"], was["default"]), flag
        assert now[flag]["choices"] is None or set(was["choices"]) <= set(now[flag]["choices"])
    required = [flag for flag in now if now[flag]["required"]]
    assert all(flag in entry and entry[flag]["required"] for flag in required)


def pickled_paths(release):
    """Return the (module, name) of every pyshard object that a release's stored pickles name."""
    pickles = (path.read_bytes() for path in (HERE / release).glob("*.pickle"))
    operations = (operation for data in pickles for operation in pickletools.genops(data))
    paths = {tuple(text.split()) for code, text, _ in operations if code.name == "GLOBAL"}
    return sorted(path for path in paths if path[0].partition(".")[0] == "pyshard")


def test_the_stored_pickles_name_every_released_step_class(release):
    names = (path.rpartition(".") for path in stored(release, "names"))
    classes = {name for module, _, name in names if module == T.__name__ and name[0].isupper()}
    assert classes
    assert classes <= {name for _, name in pickled_paths(release)}


def test_every_pickled_path_resolves_in_a_new_process(release, tmp_path):
    """Unpickling must work even if the program has not imported pyshard itself."""
    paths = [*pickled_paths(release), ("pyshard._fields", "UnpackedBytes")]
    script = f"""
        import pickle, sys

        for module, name in {paths!r}:
            found = pickle.loads(f"c{{module}}\\n{{name}}\\n.".encode())
            assert found.__name__ == name
            assert found is getattr(sys.modules[found.__module__], name)
            is_public = name not in ("Unset", "UnpackedBytes")
            assert found.__module__ == (module.partition("._")[0] if is_public else module)
    """
    run_script(script, cwd=tmp_path)


@pytest.mark.since("torch", "2.6")
def test_old_paths_load_with_weights_only_once_their_classes_are_allowed(release, tmp_path):
    """Users allow a class by its current path, but an old checkpoint names it by its old path."""
    paths = [p for p in pickled_paths(release) if p[1] not in ("collate", "ShardError")]
    names = "".join(f"c{module}\n{name}\n" for module, name in paths)
    torch.save([], tmp_path / "empty.pt")
    with zipfile.ZipFile(tmp_path / "empty.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["empty/data.pkl"] = b"\x80\x02](" + names.encode() + b"e."  # A list of the classes.
    with zipfile.ZipFile(tmp_path / "old.pt", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    script = """
        from pyshard import Blocks  # This does not import torch.
        import torch

        classes = torch.load("old.pt", weights_only=False)
        with torch.serialization.safe_globals(classes):
            assert torch.load("old.pt", weights_only=True) == classes
        print(len(classes))
    """
    assert int(run_script(script, cwd=tmp_path).stdout) == len(paths)


@pytest.mark.since("torch", "2.5")
def test_a_checkpoint_loads_with_weights_only_once_its_classes_are_allowed(tmp_path):
    """Instances load with their attributes, whether they are named by an old or a new path."""
    step = T.CenterCrop(5)
    torch.save([step, pyshard.Key()], tmp_path / "new.pt")
    with zipfile.ZipFile(tmp_path / "new.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = members["new/data.pkl"]
    old = data.replace(b"transforms\nCenterCrop", b"transforms._geometry\nCenterCrop")
    old = old.replace(b"pyshard\nKey", b"pyshard._fields\nKey")
    assert len(old) == len(data) + len("._geometry._fields")
    with zipfile.ZipFile(tmp_path / "old.pt", "w") as archive:
        for name, content in (members | {"new/data.pkl": old}).items():
            archive.writestr(name, content)
    with torch.serialization.safe_globals([type(step), pyshard.Key]):
        for name in ("old.pt", "new.pt"):
            assert repr(torch.load(tmp_path / name, weights_only=True)) == f"[{step!r}, Key()]"
