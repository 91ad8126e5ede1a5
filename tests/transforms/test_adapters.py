"""Tests of existing torchvision, open_clip and timm transforms in an Image field, and of Views."""

import pickle
import random

import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torchvision
import torchvision.transforms as v1
from torchvision.transforms import v2

from pixels import MEAN, STD, TOLERANCE, assert_close, distance, in_python, needs_plain_pillow
from pyshard import Geometry, Image, Loader, ShardDataset, collate
from pyshard import transforms as T
from shards import chw, encode, picture, pillow, run_script, same

IMAGE = picture(150, 111)
BICUBIC = v1.InterpolationMode.BICUBIC


def assert_same_result(transformed, transform, image=IMAGE, **options):
    expected = transform(image)
    expected = expected.as_subclass(torch.Tensor) if torch.is_tensor(expected) else chw(expected)
    actual = transformed(image, transform, **options)[0][0]
    assert type(actual) is torch.Tensor
    level = 1 / 55 if expected.is_floating_point() else 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=level * (TOLERANCE + 0.01))


def timm_transform(*arguments, **options):
    return pytest.importorskip("timm.data").create_transform(*arguments, **options)


def clip_transform(*arguments, **options):
    return pytest.importorskip("open_clip").image_transform(*arguments, **options)


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda m: [m.Resize(64), m.CenterCrop(56), m.ToTensor(), m.Normalize(MEAN, STD)],
        lambda m: [m.Compose([m.Resize(50, max_size=60)]), m.Compose([m.PILToTensor()])],
        lambda m: [m.Resize((30, 70), v1.InterpolationMode.LANCZOS), m.RandomVerticalFlip(1)],
        lambda m: [m.Resize(40, v1.InterpolationMode.NEAREST_EXACT), m.Grayscale()],
        lambda m: [
            m.RandomVerticalFlip(1),
            m.CenterCrop((20, 31)),
            m.Resize(33, PIL.Image.BICUBIC),
        ],
        lambda m: [
            m.Resize(60),
            m.RandomVerticalFlip(1),
            m.CenterCrop(21),
            m.RandomHorizontalFlip(1),
        ],
        lambda m: [m.RandomCrop((117, 154), (1, 2, 3, 4), fill=(5, 6, 7))],
        lambda m: [m.RandomResizedCrop(48, (1, 1), (150 / 111, 150 / 111), BICUBIC)],
        lambda m: [m.PILToTensor(), m.ConvertImageDtype(torch.float32), m.RandomVerticalFlip(1)],
        lambda m: [m.Pad(3, fill=127.0)],
        lambda m: [torch.nn.Sequential(m.CenterCrop(30), m.Pad(2, padding_mode="edge"))],
    ],
)
def test_torchvision(transformed, steps, module):
    assert_same_result(transformed, module.Compose(steps(module)))


def test_torchvision_v2s_own_steps(transformed):
    steps = [v2.Resize(40), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps += [v2.Normalize(MEAN, STD), v2.ToPureTensor()]
    rgb = [v2.RGB()] if hasattr(v2, "RGB") else [T.RGB()]
    assert_same_result(transformed, v2.Compose(rgb + steps), IMAGE.convert("L"), mode="L")
    by_type = v2.ToDtype({torchvision.tv_tensors.Image: torch.float32, "others": None}, scale=True)
    assert_same_result(transformed, v2.Compose([v2.ToImage(), by_type]))
    back = [v2.PILToTensor(), v2.Identity(), v2.ToPILImage(), v2.Resize(30)]
    assert_same_result(transformed, v2.Compose(back))


@pytest.mark.parametrize("weights", ["ResNet50_Weights.DEFAULT", "Swin_T_Weights.DEFAULT"])
def test_presets(transformed, weights):
    assert_same_result(transformed, torchvision.models.get_weight(weights).transforms())


@pytest.mark.parametrize("image", [IMAGE, picture(97, 333)])
@pytest.mark.parametrize("size", [64, (48, 80)])
def test_evaluation_in_open_clip_and_timm(transformed, size, image):
    assert_same_result(transformed, clip_transform(size, is_train=False), image)
    assert_same_result(
        transformed,
        timm_transform((3, *size) if size != 64 else 64, interpolation="bicubic"),
        image,
    )
    assert_same_result(transformed, timm_transform(64, normalize=False), image)


def test_open_clips_function_in_the_middle(transformed):
    to_rgb = pytest.importorskip("open_clip.transform")._convert_to_rgb
    transform = v1.Compose([v1.Resize(30), to_rgb, v1.ToTensor()])
    assert_same_result(transformed, transform, IMAGE.convert("L"), mode="L")


@pytest.mark.parametrize(
    "make",
    [
        lambda: clip_transform(8, is_train=True),
        lambda: timm_transform(8, is_training=True),
        lambda: timm_transform(8, is_training=True, interpolation="random", color_jitter=0),
    ],
)
@needs_plain_pillow
def test_training_in_open_clip_and_timm(transformed, make):
    transform, image = make(), picture(40, 36)
    random.seed(0)
    torch.manual_seed(0)
    theirs = torch.stack([transform(image) for _ in range(1200)])
    ours = transformed(image, transform, 3000)[0]
    weights = torch.randn(3, 8, 8)
    for measure in (lambda x: (x * weights).sum((1, 2, 3)), lambda x: x.flatten(1).std(1)):
        assert distance(measure(ours), measure(theirs)) < 0.07


def hooked():
    step = v1.CenterCrop(8)
    step.register_forward_hook(lambda module, inputs, image: image.rotate(90))
    return step


class CenterCrop(v1.CenterCrop):
    def forward(self, image):
        return image


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [v2.ToImage(), v2.Resize(20, antialias=False)],
        lambda: [v1.Pad(-2)],
        lambda: [v2.Pad(2, fill={PIL.Image.Image: 9})],
        lambda: [v1.ToTensor(), v1.Resize(20, antialias=False)],
        lambda: [v1.ToTensor(), v1.ColorJitter(contrast=(0.5, 0.5))],
        lambda: [v1.ToTensor(), v1.RandomErasing(0.0), v1.Normalize(MEAN, STD)],
        lambda: [v1.RandomApply([v1.Grayscale()], 1.0)],
        lambda: [v1.ToTensor(), v1.RandomApply([v1.Normalize(MEAN, STD)], 1.0)],
        lambda: [v1.ToTensor(), v1.ConvertImageDtype(torch.uint8)],
        lambda: [v2.ToDtype(torch.float32, scale=True)],
        lambda: [v2.ToImage(), v2.RandAugment(0, interpolation=BICUBIC)],
        lambda: [v1.RandomChoice([v1.Grayscale(), v1.Pad(1)], [0, 1])],
        lambda: [v1.RandomOrder([PIL.ImageOps.invert])],
        lambda: [hooked()],
        lambda: [CenterCrop(8)],
        lambda: [pytest.importorskip("timm.data.transforms").ToTensor()],
    ],
)
def test_steps_without_an_exact_native_version_run_in_python(transformed, steps):
    steps = steps()
    with pytest.warns(UserWarning, match=f"step {type(steps[-1]).__name__} cannot run natively"):
        assert_same_result(transformed, v1.Compose(steps), native=None)


def test_a_version_with_a_new_argument_runs_in_python(monkeypatch):
    step = v1.CenterCrop(8)
    monkeypatch.setattr(v1.CenterCrop, "__init__", lambda self, size, anchor="top": None)
    with pytest.raises(ValueError, match="version of the step takes the argument anchor="):
        Image(transform=step, native=True)


@pytest.mark.parametrize(
    ("steps", "advice"),
    [
        ([v1.ToTensor(), v1.Grayscale()], "after the conversion to floats. Move the step before"),
        ([v1.ToTensor(), v1.ConvertImageDtype(torch.half), v1.Resize(9)], "torch.float16 tensor"),
        ([v2.ToImage(), v2.Resize(9, antialias=False)], "Set antialias=True"),
        ([CenterCrop(8)], "the step is a subclass"),
        ([hooked()], "the step has a hook"),
        ([v1.Pad(-2)], "padding must be"),
        (
            [v1.RandomApply([hooked()])],
            "CenterCrop inside it runs in Python, since the step has a hook",
        ),
        ([lambda image: image], "calls of crop, resize and Pillow's GaussianBlur are native"),
        ([lambda image: image], "only converts to RGB, remove it"),
    ],
)
def test_the_warning_says_why(steps, advice):
    with pytest.warns(UserWarning, match=advice):
        Image(transform=steps)


def test_the_warning_does_not_depend_on_the_name_of_a_step():
    messages = set()
    for name in ("GaussianBlur", "emphasize", "cut_to_rgb"):
        with pytest.warns(UserWarning, match=name) as caught:
            Image(transform=type(name, (), {"__call__": abs})())
        messages.add(str(caught[0].message).replace(name, "", 1))
    assert len(messages) == 1


def test_no_other_package_is_imported(tmp_path):
    script = """
        import sys, pyshard
        pyshard.Image(transform=[pyshard.transforms.Resize(8), abs], native=False)
        others = {"torchvision", "timm", "open_clip", "transformers", "albumentations"}
        print(others & set(sys.modules))
    """
    assert run_script(script, cwd=tmp_path).stdout == "set()\n"


def dino(module):
    def view(size, scale):
        return module.Compose(
            [
                module.RandomResizedCrop(size, scale, interpolation=BICUBIC),
                module.RandomHorizontalFlip(),
                module.RandomVerticalFlip(),
                module.RandomApply([module.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                module.RandomGrayscale(0.2),
                module.GaussianBlur(5),
                module.RandomSolarize(128, 0.2),
                module.RandAugment(),
                module.TrivialAugmentWide(),
                module.ToTensor(),
                module.RandomErasing(value="random"),
            ]
        )

    return T.Views([view(32, (0.4, 1))] * 2 + [view(16, (0.05, 0.4))] * 3)


def test_every_step_is_reproducible(image_shards):
    dataset = ShardDataset(image_shards, (Image(transform=dino(v1), native=True),))
    expected = list(Loader(dataset, 8, shuffle=True, num_threads=1))
    assert [tuple(view.shape) for view in expected[0][0]] == [(8, 3, 32, 32)] * 2 + [
        (8, 3, 16, 16)
    ] * 3
    assert not torch.equal(*expected[0][0][:2])
    assert same(list(Loader(dataset, 8, shuffle=True, num_threads=5)), expected)
    assert same(list(Loader(dataset, 8, shuffle=True, num_workers=2)), expected)
    ours = pickle.loads(pickle.dumps(dataset.with_fields((Image(transform=dino(T)),))))
    assert same(list(Loader(ours, 8, shuffle=True, collate_fn=collate)), expected)
    first, resumed = Loader(dataset, 8, shuffle=True), Loader(dataset, 8, shuffle=True)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert same(list(resumed), expected[1:])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("shared", [[], [T.CenterCrop(100)], [T.Resize(90)], [T.Grayscale(3)]])
def test_each_view_matches_its_transform_run_alone(dataset_of, shared, format):
    views = [
        [T.CenterCrop(30), T.RandomSolarize(0, 1.0)],
        [T.RandomResizedCrop(24, (0.05, 0.2)), T.RandomHorizontalFlip()],
        [T.CenterCrop(40), T.Resize(20), T.Resize(25), T.Pad(1)],
        [T.RandomResizedCrop(16, (0.05, 0.2)), T.RandomHorizontalFlip()],
    ]
    data = encode(IMAGE, format)
    fields = Image(transform=[*shared, T.Views(views)], native=True), Geometry(0)
    loader = Loader(dataset_of({"a.jpg": data}, fields), 6, samples_per_epoch=6)
    images, geometry = next(iter(loader))
    assert geometry.shape == (6, 4, 7)
    start = in_python(shared, pillow(data))
    for row in range(6):
        for number in (0, 2):
            assert_close(images[number][row], chw(in_python(views[number], start)))
        for number, size in ((1, 24), (3, 16)):
            *box, flipped = geometry[row, number, 2:].tolist()
            expected = chw(v1.functional.resized_crop(start, *box, (size, size)))
            assert_close(images[number][row], expected.flip(-1) if flipped else expected)


def test_python_inside_and_after_views(transformed):
    views = T.Views([[T.CenterCrop(9), PIL.ImageOps.invert], T.CenterCrop(7), T.ToTensor()])

    def types(results):
        return [*results, torch.tensor([isinstance(view, PIL.Image.Image) for view in results])]

    with pytest.warns(UserWarning, match="step invert cannot"):
        batch, _ = transformed(IMAGE, [views, types], native=None)
    expected = views(IMAGE)
    assert same([batch[0][0], batch[1][0]], [chw(expected[0]), chw(expected[1])])
    torch.testing.assert_close(batch[2][0], expected[2])
    assert batch[3].tolist() == [[True, True, False]]
    assert repr(Image(transform=[views, types], native=False)) == (
        "Image(native=[Views[(native=[CenterCrop], python=[invert]), (native=[CenterCrop]), "
        "(native=[ToTensor])]], python=[types])"
    )


@pytest.mark.codec("jpeg")
def test_views_reduce_only_as_far_as_all_of_them_can(dataset_of):
    data = encode(picture(40, 40).resize((800, 800), PIL.Image.BICUBIC))

    def load(sizes, **options):
        views = T.Views([[T.CenterCrop(600), T.Resize(size)] for size in sizes])
        return dataset_of({"a.jpg": data}, (Image(transform=views, **options),))[0][0]

    assert same(load([30, 400], reducing_gap=2), load([30, 400]))
    for reduced, exact in zip(load([30, 60], reducing_gap=2), load([30, 60]), strict=True):
        assert 0 < (reduced.float() - exact).abs().mean() < 1


def test_a_replacement_sample_supplies_all_views(dataset_of):
    field = Image(transform=T.Views([T.CenterCrop(8), T.Resize((4, 4))]))
    dataset = dataset_of({"a.jpg": b"", "b.jpg": encode(IMAGE)}, (field,), on_error="replace")
    assert same(dataset[[0, 1]], dataset[[1, 1]])
