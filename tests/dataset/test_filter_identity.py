"""A stored result of filter() or values() is used only for what it was made from."""

import functools
import random
import sys

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as torchvision

import pyshard
import seams
from shards import run_script, write_tar

SIZE = 600
CHECKED = 304  # Every other run of 8 samples is tried at each call.
COMPUTED = SIZE + 2 * CHECKED  # They are tried again before and after the whole pass.


@pytest.fixture
def dataset(dataset_of):
    members = {"a.json": '{"score": 0.9}', "b.json": "{}", "c.json": '{"score": 0.1}'}
    return dataset_of(members, ["__key__"])


def test_a_default_that_prints_alike(dataset):
    def kept(default):
        field = pyshard.Json(path="score", dtype=torch.float32, default=torch.tensor(default))
        return list(dataset.filter(lambda score: score > 0.280005, field, cache_key="k").keys())

    assert (kept(0.28), kept(0.28001)) == (["a"], ["a", "b"])


def with_one(make, value):
    array = np.zeros(5000)
    array[2500] = value
    return make(array)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: pyshard.Array(default=with_one(np.array, n)),
        lambda n: pyshard.Json(default={"box": [with_one(torch.tensor, n)]}),
        lambda n: pyshard.Image(default=PIL.Image.new("L", (2, 2), n)),
        lambda n: pyshard.Image(transform=torchvision.RandomResizedCrop(8, (0.5 + n / 1e6, 1))),
        lambda n: pyshard.Text(transform=functools.partial(max, torch.tensor(1 + n / 1e6))),
        lambda n: pyshard.Array(transform=torch.nn.PReLU(init=n)),
    ],
)
def test_fields_are_told_by_content(make):
    first, again, other = (seams.settings_digest(make(n)) for n in (1, 1, 2))
    assert first == again != other


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    members = {f"{n:03}.cls": str(n) for n in range(SIZE)}
    return write_tar(tmp_path_factory.mktemp("numbers") / "0.tar", members)


@pytest.fixture
def numbers(shard):
    return pyshard.ShardDataset(shard, ["cls"])


class Calls:
    """Counts the samples that a function is run on."""

    def __init__(self):
        self.count = 0

    def note(self, value):
        self.count += 1
        return value


def compiled(source, n):
    namespace = {"__name__": "script"}
    imports = (
        "import argparse, dataclasses, functools, os, re, types, numpy, pandas, pyarrow, torch"
    )
    exec(f"{imports}\n{source}".replace("@@", str(n)), namespace)
    return namespace["keep"]


@pytest.mark.parametrize(
    "source",
    [
        "keep = lambda x: x == @@",
        "keep = lambda x, n=@@: x == n",
        "keep = lambda x: any(y in {'a', @@} for y in [x])",
        "keep = (lambda n: lambda x: x == n)(@@)",
        "keep = functools.partial(lambda n, x: x == n, @@)",
        "keep = {@@}.__contains__",
        "n = numpy.float32(@@)\nkeep = lambda x: x == n",
        "def helper(x): return x == @@ or (x < 0 and helper(-x))\nkeep = lambda x: helper(x)",
        "@functools.cache\ndef helper(x): return x == @@\nkeep = lambda x: helper(x)",
        "@torch.no_grad()\ndef keep(x): return x == @@",
        "rules = [lambda x: x == @@]\nkeep = lambda x: all(rule(x) for rule in rules)",
        "class Keep:\n def __call__(self, x): return x == self.n\nkeep = Keep()\nkeep.n = @@",
        "class K:\n def __call__(s, x): return x == s.n\n n = property(lambda s: @@)\nkeep = K()",
        "class K:\n @staticmethod\n def f(x): return x == @@\nkeep = lambda x: K.f(x)",
        "c = argparse.Namespace(data=argparse.Namespace(n=@@))\nkeep = lambda x: x == c.data.n",
        "c = {'data': {'n': @@}}\nkeep = lambda x: x == c['data'].get('n')",
        "c = dataclasses.make_dataclass('C', ['n'], slots=True)(@@)\nkeep = lambda x: x == c.n",
        "c = argparse.Namespace(n=@@)\nf = lambda x, own: x == own.n\nkeep = lambda x: f(x, c)",
        "c = {'default': False, @@: True}\nkeep = lambda x: c.get(x, c['default'])",
        "c = types.MappingProxyType({'no': 0, @@: 1})\nkeep = lambda x: c.get(x, c['no'])",
        "c = {'n': @@, 'i': 0}\ndef keep(x):\n c['i'] += 1\n return x == c['n']",
        "c = {0: argparse.Namespace(n=@@)}\nkeep = lambda x: x == c[0].n",
        "C = dataclasses.make_dataclass('C', 'n')\nc = [C(@@)]*2000\nkeep = lambda x: x == c[x].n",
        "wanted = pandas.Index([str(@@)])\nkeep = lambda x: str(x) in wanted",
        "wanted = pandas.Series([True], [@@])\nkeep = lambda x: x in wanted",
        "t = pandas.DataFrame({'n': [@@], 'v': [numpy.ones(2)]})\nkeep = lambda x: x == t.n[0]",
        "wanted = pyarrow.array([@@])\nkeep = lambda x: x in wanted.to_pylist()",
        "t = pyarrow.table({'n': [@@], 's': ['a']})\nkeep = lambda x: x == t['n'][0].as_py()",
        "wanted = {-1, @@}\nkeep = lambda x: x in wanted",
        "wanted = {@@: True}\nkeep = lambda x: wanted.get(x, False)",
        "mask = numpy.arange(600) == @@\nkeep = lambda x: mask[x]",
        "p = re.compile('a' * 300 + '|@@')\nkeep = lambda x: bool(p.fullmatch(str(x)))",
    ],
)
def test_an_edit_is_noticed_even_if_no_checked_sample_shows_it(numbers, source):
    for n in (9, 10):
        assert list(numbers.filter(compiled(source, n), "cls", cache_key="k")) == [(n,)]


@pytest.mark.parametrize(
    "source",
    [
        "keep = lambda x: x == int(os.getenv('WANTED'))",
        "from os import getenv\nkeep = lambda x: x == int(getenv('WANTED'))",
        "def keep(x):\n import os\n return x == int(os.environ['WANTED'])",
        "def keep(x):\n import own_settings\n return x == own_settings.N",
        "def keep(x):\n from own_settings import N\n return x == N",
        "def keep(x):\n if x < 0: import not_installed\n return x == @@",
    ],
)
def test_the_environment_and_imports_inside_a_function(numbers, source, tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("import os\nN = int(os.environ['WANTED'])")
    monkeypatch.syspath_prepend(tmp_path)
    for n in (9, 10):
        monkeypatch.setenv("WANTED", str(n))
        found = list(numbers.filter(compiled(source, n), "cls", cache_key="k"))
        sys.modules.pop("own_settings", None)
        assert found == [(n,)]


def test_values_notice_an_edit(numbers):
    source = "c = {'n': @@}\nkeep = lambda x: x == c['n']"
    for n in (9, 10):
        found = numbers.values(pyshard.Label(transform=compiled(source, n)), cache_key="k")
        assert np.flatnonzero(found).tolist() == [n]


@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n 'Version @@.'\n return x",
        "bit_length = @@\nf = lambda x: x.bit_length()",
        "calls = @@\ndef f(x):\n global calls\n calls += 1\n return x",
        "seen = [@@]\nf = lambda x: seen.append(x) or x",
        "f = lambda x: os.environ.get('UNSET', x)",
        "c = argparse.Namespace(n=1, rank=@@)\nf = lambda x: x > c.n",
        "device = 'cuda:@@'\nf = lambda x: device and x",
        "loop = []\nloop.append(loop)\nf = lambda x: len(loop)",
    ],
)
def test_what_does_not_affect_the_result_keeps_it(numbers, source):
    source += "\nkeep = lambda calls, x: f(calls.note(x))"
    for n, expected in ((1, CHECKED + COMPUTED), (2, CHECKED)):
        predicate = functools.partial(compiled("#\n" * n + source, n), calls := Calls())
        numbers.filter(predicate, "cls", cache_key="k")
        assert calls.count == expected


def test_a_change_outside_the_code_shows_in_the_checked_samples(numbers, tmp_path):
    path, calls = tmp_path / "threshold", Calls()

    def is_high(n):
        return calls.note(n) >= int(path.read_text())

    for threshold, is_new in ((500, True), (550, True), (500, False)):
        path.write_text(str(threshold))
        calls.count = 0
        assert len(numbers.filter(is_high, "cls", cache_key="k")) == SIZE - threshold
        found = numbers.values(pyshard.Label(transform=is_high), cache_key="k")
        assert found.sum() == SIZE - threshold
        assert calls.count == 2 * (CHECKED + is_new * COMPUTED)


def test_rounding_errors_keep_the_stored_values(numbers):
    field = pyshard.Label(transform=lambda n: n + 1e-4 * random.random())
    first, second = (numbers.values(field, cache_key="k") for _ in range(2))
    assert first.tolist() == second.tolist()


def test_a_function_that_does_not_repeat_itself_is_refused(numbers):
    seen = set()

    def is_first(n):
        return n % 7 not in seen and not seen.add(n % 7)

    with pytest.raises(ValueError, match=r"run twice.*reset that state"):
        numbers.filter(is_first, "cls", cache_key="k")
    with pytest.raises(ValueError, match="different results when it was run twice"):
        numbers.values(pyshard.Label(transform=lambda _: random.random()), cache_key="k")
    seen.clear()
    assert len(numbers.filter(is_first, "cls")) == 7
    half = numbers.filter(lambda seed: seed % 2, pyshard.Seed(), cache_key="k")
    assert 250 < len(half) < 350


def test_a_function_whose_memory_shows_late_is_refused(numbers):
    for _ in range(2):  # The first attempt leaves no result behind.
        calls = Calls()
        with pytest.raises(ValueError, match="different results when it was run twice"):
            numbers.filter(
                lambda n, c=calls: c.note(n) >= 0 and c.count < 900, "cls", cache_key="k"
            )


def test_one_borderline_verdict_keeps_the_finished_result(numbers):
    def keep(calls, n):
        return calls.note(n) > 0 or calls.count < 900

    for expected in (CHECKED + COMPUTED, CHECKED):
        predicate = functools.partial(keep, calls := Calls())
        assert len(numbers.filter(predicate, "cls", cache_key="k")) == SIZE
        assert calls.count == expected
    field = pyshard.Label(transform=functools.partial(keep, Calls()))
    assert numbers.values(field, cache_key="k").all()


def test_awkward_defaults():
    cycle = []
    cycle += [cycle, cycle]
    values = cycle, torch.zeros(1, 3)[:, 0], torch.zeros(0), torch.ones(1, dtype=torch.bfloat16)
    assert len({seams.settings_digest(pyshard.Json(default=value)) for value in values}) == 4


def test_other_processes_agree(dataset, tmp_path):
    script = """
        import warnings, pyshard

        warnings.simplefilter("error")
        judged = []

        def keep(key):
            judged.append(key)
            return key in {"a", "c", "d", "e"}

        view = pyshard.ShardDataset("made-0.tar").filter(keep, "__key__", cache_key="k")
        print(len(view), len(judged))
    """
    outputs = [run_script(script, cwd=tmp_path, env={"PYTHONHASHSEED": s}).stdout for s in "12"]
    assert outputs == ["2 12\n", "2 3\n"]
