"""A stored filter result is used only for what it was made from."""

import functools

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as torchvision

import pyshard
from pyshard._datasets.digests import code_digest, settings_digest
from shards import run_script

pytestmark = pytest.mark.filterwarnings("error:.*stored under")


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
    assert settings_digest(make(1)) == settings_digest(make(1)) != settings_digest(make(2))


def test_an_edited_predicate_warns(dataset):
    def kept(predicate):
        field = pyshard.Json(path="score", default=0.5)
        return list(dataset.filter(predicate, field, cache_key="k").keys())

    assert kept(lambda score: score > 0.3) == kept(lambda value: value > 0.3) == ["a", "b"]
    with pytest.warns(UserWarning, match="stored under cache_key='k'.*change cache_key"):
        assert kept(lambda score: score > 0.6) == ["a", "b"]


def compiled(source, n):
    namespace = {"__name__": "script", "functools": functools}
    exec(source.replace("N", str(n)), namespace)
    return namespace["keep"]


@pytest.mark.parametrize(
    "source",
    [
        "keep = lambda x: x > N",
        "keep = lambda x: x.widthN",
        "keep = lambda x, least=N: x > least",
        "keep = lambda x: any(y in {'a', 'N'} for y in x)",
        "keep = (lambda least: lambda x: x > least)(N)",
        "keep = functools.partial(lambda least, x: x > least, N)",
        "import numpy\nleast = numpy.float32(N)\nkeep = lambda x: x > least",
        "least = N\nkeep = lambda x: x > least",
        "def helper(x): return x > N and helper(x - 1)\nkeep = lambda x: helper(x)",
        "class Keep:\n def __call__(self, x): return x > self.least\nkeep = Keep()\nkeep.least = N",
        "class Keep:\n def __call__(s, x): return s.f(x)\n def f(s, x): return N\nkeep = Keep()",
        "class args: least = N\nkeep = lambda x: x > args.least",
    ],
)
def test_code_is_told_with_its_constants(source):
    first, again, other = (code_digest(compiled(source, n), ()) for n in (1, 1, 2))
    assert first == again != other
    assert code_digest(compiled(f"# Moved.\n\n{source}", 1), ()) == first


@pytest.mark.parametrize(
    "source",
    [
        "def keep(x):\n 'Version N.'\n return x",
        "count = N\nkeep = lambda text: text.count('a')",
        "calls = N\ndef keep(x):\n global calls\n calls += 1",
        "tree = {'n': N}\ntree['up'] = tree\nkeep = functools.partial(lambda t, x: x in t, tree)",
    ],
)
def test_what_is_no_part_of_the_code(source):
    assert code_digest(compiled(source, 1), ()) == code_digest(compiled(source, 2), ())


def test_awkward_defaults():
    cycle = []
    cycle += [cycle, cycle]
    values = cycle, torch.zeros(1, 3)[:, 0], torch.zeros(0), torch.ones(1, dtype=torch.bfloat16)
    assert len({settings_digest(pyshard.Json(default=value)) for value in values}) == 4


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
    assert outputs == ["2 3\n", "2 0\n"]
