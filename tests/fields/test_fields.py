"""Fields other than images, and missing members."""

import codecs
import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch

import seams
from pyshard import Array, Bytes, Geometry, Image, Joined, Json, Key, Label, ShardError, Text, Valid
from pyshard import transforms as T
from shards import chw, encode, picture, same, write_tar


def npy(array, **options):
    buffer = io.BytesIO()
    np.save(buffer, array, **options)
    return buffer.getvalue()


@pytest.fixture
def value_of(dataset_of):
    extensions = {Array: "npy", Json: "json", Label: "cls", Text: "txt"}
    return lambda field, data: dataset_of({f"a.{extensions[type(field)]}": data}, (field,))[0][0]


def test_samples_and_batches(dataset_of):
    members = {}
    for n in range(2):
        members |= {f"{n}.png": encode(picture(5, 4, n), "PNG"), f"{n}.npy": npy(np.full(2, n))}
        members |= {f"{n}.txt": f"t{n}", f"{n}.cls": str(n), f"{n}.json": f'{{"a": {{"b": {n}}}}}'}
    fields = {
        "image": "jpg;png",
        "text": "txt",
        "label": "cls",
        "json": "json",
        "listed": Json(path="a.b"),
        "typed": Json(path="a.b", dtype=torch.float32),
        "array": "npy",
        "bytes": Bytes("txt"),
        "key": "__key__",
        "valid": Valid(),
        "geometry": Geometry("image"),
    }
    dataset = dataset_of(members, fields)
    batch = {
        "image": torch.stack([chw(picture(5, 4, n)) for n in range(2)]),
        "text": ["t0", "t1"],
        "label": torch.tensor([0, 1]),
        "json": [{"a": {"b": 0}}, {"a": {"b": 1}}],
        "listed": [0, 1],
        "typed": torch.tensor([0.0, 1.0]),
        "array": torch.tensor([[0, 0], [1, 1]]),
        "bytes": [b"t0", b"t1"],
        "key": ["0", "1"],
        "valid": torch.tensor([True, True]),
        "geometry": torch.tensor([[4, 5, 0, 0, 4, 5, 0]] * 2),
    }
    assert same(dataset[[0, 1]], batch)
    sample = {name: values[1] for name, values in batch.items()} | {"label": 1, "valid": True}
    assert same(dataset[1], sample)
    assert same(pickle.loads(pickle.dumps(dataset))[1], sample)


def test_only_the_members_asked_for_are_decoded(dataset_of):
    assert dataset_of({"a.jpg": b"broken", "a.cls": "3"}, ("cls",))[0] == (3,)


def test_the_first_source_present_wins(dataset_of):
    members = {"a.text": "second", "a.txt": "first", "b.text": "only"}
    assert dataset_of(members, (Text(".TXT; text"),))[:] == (["first", "only"],)


def test_without_fields_each_sample_has_its_own_members(dataset_of):
    dataset = dataset_of({"a.cls": "1", "b.cls": "2", "c.cls": "3", "c.txt": "x"})
    assert same(dataset[[0, 1]], {"__key__": ["a", "b"], "cls": torch.tensor([1, 2])})
    assert dataset[2] == {"__key__": "c", "cls": 3, "txt": "x"}
    with pytest.raises(ValueError, match="field 'txt' is in some samples"):
        dataset[[1, 2]]


@pytest.mark.parametrize(
    "data",
    [codecs.BOM_UTF16_BE + '"é猫"\r\n'.encode("utf-16-be")]
    + ['"é猫"\r\n'.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")],
)
def test_byte_order_marks(value_of, data):
    assert value_of(Text(), data) == '"é猫"\r\n'
    assert value_of(Json(), data) == "é猫"


def test_captions(value_of):
    assert value_of(Text(), b"") == ""
    assert value_of(Text(encoding="cp1252"), b"caf\xe9") == "café"
    for data in (b"caf\xe9", "cat".encode("utf-16-le")):
        with pytest.raises(ShardError, match=r"sample 'a': member 'txt'.*encoding="):
            value_of(Text(), data)


@pytest.mark.parametrize(
    ("data", "label"),
    [(b"10", 10), (b"10\r\n", 10), (b" -1", -1), (b"+007\t", 7), ("3".encode("utf-16"), 3)],
)
def test_labels(value_of, data, label):
    assert value_of(Label(), data) == label


@pytest.mark.parametrize("data", [b"cat", b"", b"1.5", b"1_000", b"1 2", b"9" * 19, b"9" * 9999])
def test_what_is_no_label(value_of, data):
    with pytest.raises(ShardError, match="member 'cls': a label must be a 64-bit integer"):
        value_of(Label(), data)


def test_json_objects_stay_unchanged(dataset_of):
    members = {"a.json": '{"w":null,"t":["a"]}', "b.json": '{"w":3,"t":["b","c"],"x":1}'}
    objects = [{"w": None, "t": ["a"]}, {"w": 3, "t": ["b", "c"], "x": 1}]
    fields = "json", Json(path="t.1", default="-"), Json(path="w", dtype=torch.int32, default=-1)
    expected = objects, ["-", "c"], torch.tensor([-1, 3], dtype=torch.int32)
    assert same(dataset_of(members, fields)[:], expected)


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        (Json(), "{", "not valid JSON"),
        (Json(), "[" * 100_000 + "]" * 100_000, "JSON depth limit of 200"),
        (Json(), '{"a":' * 201 + "1" + "}" * 201, "JSON depth limit of 200"),
        (Json(path="a.b"), '{"a": 1}', r"no 'a\.b'.*default="),
        (Json(dtype=torch.float32), "null", "null cannot become"),
        (Json(dtype=torch.float32), '"x"', "cannot become"),
        (Json(dtype=torch.float16), "70000", "does not fit"),
        (Json(dtype=torch.int64), "1.5", "does not fit"),
        (Json(dtype=torch.uint8), "[1, 300]", "cannot become|does not fit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_json(value_of, field, data, cause):
    with pytest.raises(ShardError, match=cause):
        value_of(field, data)


def test_brackets_in_strings_and_wide_json_are_not_depth(value_of):
    assert value_of(Json(), '["\\"' + "[" * 999 + '",' + "[]," * 999 + "1]")[-1] == 1


def test_arrays(value_of):
    values = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    assert torch.equal(value_of(Array(), npy(values)), torch.arange(6.0).view(2, 3))
    for data in (npy(np.array([{}]), allow_pickle=True), npy(np.array(["a"])), npy(values)[:-1]):
        with pytest.raises(ShardError, match=r"not an \.npy array of numbers"):
            value_of(Array(), data)


@pytest.mark.parametrize("extension", ["pkl", "pyd", "pth", "pickle", "npz"])
def test_nothing_is_unpickled(dataset_of, extension):
    data = pickle.dumps([1])
    assert dataset_of({f"a.{extension}": data})[0][extension] == data


def test_tensor_results_of_a_transform_stack(dataset_of):
    def tokenize(text):
        return {"ids": torch.tensor([len(text), 0])}

    members = {"a.txt": "abc", "b.cls": "1"}
    dataset = dataset_of(members, (Text(transform=tokenize, default=""), Label(default=None)))
    assert same(dataset[:], ({"ids": torch.tensor([[3, 0], [0, 0]])}, [None, 1]))


def test_a_default_image(dataset_of):
    members = {"a.png": encode(picture(8, 8), "PNG"), "b.txt": ""}
    for default, value in ((picture(8, 8, 1), None), (torch.ones(3, 4, 4, dtype=torch.uint8),) * 2):
        (images,) = dataset_of(members, (Image(transform=T.CenterCrop(4), default=default),))[:]
        value = chw(default)[:, 2:6, 2:6] if value is None else value
        assert torch.equal(images, torch.stack([chw(picture(8, 8))[:, 2:6, 2:6], value]))


def test_a_default_image_that_is_still_on_disk(dataset_of):
    default = PIL.Image.open(io.BytesIO(encode(picture(400, 300), "PNG")))
    with pytest.warns(UserWarning, match=r"no sample has a file for field Image.*\['txt'\]"):
        dataset = dataset_of({"a.txt": ""}, (Image(default=default),), num_threads=4)
    assert torch.equal(dataset[[0] * 8][0], chw(picture(400, 300)).expand(8, -1, -1, -1))


def test_a_default_of_none_skips_the_transform(dataset_of):
    members = {"a.json": '{"c": "UP"}', "b.json": "{}", "c.txt": ""}
    field = Json(path="c", default=None, transform=str.lower)
    assert dataset_of(members, (field,))[:] == (["up", None, None],)


def test_json_stays_a_list_after_a_transform_of_the_sample(dataset_of):
    dataset = dataset_of({"a.json": "3"}, {"json": "json"}, transform=dict)
    assert same(dataset[:], {"json": [3]})


def test_the_limit_on_distinct_fields(dataset_of):
    with pytest.raises(ShardError, match=r"limit of 1000.*first dot"):
        dataset_of({f"k{n}.{n}.txt": "" for n in range(1001)})


def test_on_missing(dataset_of):
    members = {"a.cls": "1", "a.txt": "a", "b.cls": "2", "c.cls": "3", "c.txt": "c", "d.txt": "d"}
    with pytest.raises(ShardError, match=r"sample 'b'.*field 1, Text\('txt'\).*on_missing"):
        dataset_of(members, ("cls", "txt"))
    assert list(dataset_of(members, ("cls", "txt"), on_missing="drop")) == [(1, "a"), (3, "c")]
    dataset = dataset_of(members, ("cls", Text(default="-")), on_missing="drop")
    assert list(dataset) == [(1, "a"), (2, "-"), (3, "c")]


@pytest.mark.parametrize("on_missing", ["raise", "drop"])
def test_a_field_that_no_sample_has_lists_those_found(dataset_of, on_missing):
    with pytest.raises(ShardError, match=r"'input\.jpg' \(1\), 'txt' \(1\)"):
        dataset_of({"a.input.jpg": b"", "a.txt": ""}, ("jpg",), on_missing=on_missing)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ("jpg", {}, "fields must be a dict or a tuple"),
        ((), {}, "fields is empty"),
        ((Key,), {}, "field 0 must be an extension"),
        (("txt;json",), {}, "different types"),
        (("txt", Geometry(0)), {}, "must name an image field"),
        (
            (Image(transform=[abs, T.RandomApply([T.RandomCrop(1)])], native=False), Geometry(0)),
            {},
            "cannot see RandomCrop",
        ),
        (None, {"on_error": "skip"}, "on_error must be 'raise' or 'replace', not 'skip'"),
        (None, {"num_threads": 0}, "num_threads must be at least 1"),
        (None, {"transform": [T.ToTensor()]}, r"belongs in pyshard\.Image"),
        (None, {"transform": T.ToTensor()}, r"belongs in pyshard\.Image"),
    ],
)
def test_wrong_arguments(dataset_of, fields, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataset_of({"a.txt": ""}, fields, **options)


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("score", r"the top level has the keys \['Score', 'faces'\]"),
        ("faces.0.Box", r"'faces.0' has the keys \['box'\]"),
        ("faces.1", "'faces' is a list of length 1"),
        ("Score.value", "'Score' is the single value 0.5"),
    ],
)
def test_an_absent_json_path_lists_what_is_there(value_of, path, found):
    with pytest.raises(ShardError, match=f"has no '{path}'; {found}"):
        value_of(Json(path=path), '{"Score": 0.5, "faces": [{"box": 1}]}')


def test_an_absent_json_path_lists_the_keys_of_the_joined_sample(dataset_of, tmp_path):
    members = {"c.json": '{"x": 1}', "b.json": '{"y": 2}', "a.json": '{"x": 3}'}
    field = Joined(write_tar(tmp_path / "joined" / "0.tar", members), Json(path="x"))
    dataset = dataset_of({"b.txt": "", "a.txt": "", "c.txt": ""}, (field,))
    with pytest.raises(ShardError, match=r"has the keys \['y'\]"):
        dataset[[1, 2, 0]]


def test_a_value_field_only_needs_to_decode(dataset_of):
    class Words(seams.ValueField):
        def _decode(self, data):
            return len(data.split())

    assert dataset_of({"a.txt": "red discs"}, (Words("txt"),))[0] == (2,)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("is_stack", [False, True])
def test_a_reader_must_give_one_value_for_each_sample(dataset_of, count, is_stack):
    class Reader(seams.FieldReader):
        def finish(self, samples):
            return seams.Stack.of(torch.ones(count, 2)) if is_stack else [1] * count

    class Ones(seams.Field):
        def bind(self, context):
            return Reader()

    dataset = dataset_of({f"{n}.txt": "" for n in range(3)}, {"ones": Ones()})
    with pytest.raises(ValueError, match=f"field 'ones', Ones.* {count} values for 3 samples"):
        dataset[:]


@pytest.mark.parametrize("signature", [b"PK", b"\x93N", b"\x1f\x8b", b"\xff\xd8", b"{"])
def test_a_safetensors_length_may_spell_another_formats_signature(dataset_of, signature):
    pytest.importorskip("safetensors")
    header = b'{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}'
    data = signature.ljust(8, b"\0") + header.ljust(int.from_bytes(signature, "little")) + b"\1\2\3"
    dataset = dataset_of({"a.safetensors": data}, (Array("safetensors"),))
    assert dataset[0][0].tolist() == [1, 2, 3]
