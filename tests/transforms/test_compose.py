"""Calling `T.Compose` from Python."""

import copy
import functools
import io
import pickle

import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import pyshard
from pixels import MEAN, STD, distance, in_python, needs_plain_pillow
from pyshard import transforms as T
from shards import chw, encode, picture, pillow

pytestmark = [needs_plain_pillow, pytest.mark.codec("jpeg")]

JPEG = encode(picture(61, 47), dpi=(90, 90))
invert = PIL.ImageOps.invert


def evaluation(V):
    return [V.Resize(30), V.CenterCrop(24), V.PILToTensor(), V.ConvertImageDtype(torch.float32)]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("image", [JPEG, pillow(JPEG), encode(picture(61, 47), "BMP")], ids=type)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda: T.Compose(evaluation(T)),
        lambda: T.Compose(v1.Compose(evaluation(v1))),
        lambda: T.Compose([v2.Compose(evaluation(v2)[:2]), T.Compose(evaluation(v1)[2:])]),
    ],
)
def test_known_steps_are_not_called(image, wrap, monkeypatch):
    expected = in_python(evaluation(v1), pillow(image) if isinstance(image, bytes) else image)
    compose = wrap()
    for step in (*evaluation(T), *evaluation(v1), *evaluation(v2)):
        monkeypatch.setattr(type(step), "__call__", None)
    torch.testing.assert_close(result := compose(image), expected)
    assert type(result) is torch.Tensor
    assert result.is_contiguous()


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P", "I"])
def test_a_pil_result_is_an_ordinary_image_with_its_info(mode):
    steps, image = [T.Resize(30), PIL.ImageOps.mirror, T.CenterCrop(20)], pillow(JPEG, mode)
    result = T.Compose(steps)(image)
    assert type(result) is PIL.Image.Image
    assert result == in_python(steps, image)
    assert result.info["dpi"] == (90, 90)


def test_other_values_go_through_the_steps_as_they_are():
    assert T.Compose([bytes.decode, int])(b"12") == 12
    assert T.Compose([io.BytesIO, PIL.Image.open, T.CenterCrop(5)])(JPEG).size == (5, 5)
    floats = torch.rand(2, 3, 20, 20)
    steps = [v2.CenterCrop(8), v2.Normalize(MEAN, STD)]
    assert torch.equal(T.Compose(v2.Compose(steps))(floats), in_python(steps, floats))


def test_views_and_tensor_subclasses():
    views = T.Views([[T.CenterCrop(8), invert, T.Pad(1)], [v2.ToImage(), v2.CenterCrop(4)]])
    first, second = T.Compose([T.Resize(30), views])(JPEG)
    expected = views(T.Resize(30)(pillow(JPEG)))
    assert first.tobytes() == expected[0].tobytes()
    assert type(second) is type(expected[1])
    assert torch.equal(second, expected[1])


def test_errors():
    compose = T.Compose([T.RandomCrop(50)])
    with pytest.raises(ValueError, match="RandomCrop needs 50x50"):
        compose(JPEG)
    with pytest.raises(OSError, match="runcated"):
        T.Compose([T.CenterCrop(9)])(JPEG[:-300])
    with pytest.raises(PIL.UnidentifiedImageError):
        compose(b"<html>")


def test_edits_copies_and_pickles():
    compose = T.Compose([T.CenterCrop(8)])
    before = pickle.dumps(compose)
    assert compose(JPEG).size == (8, 8)
    assert pickle.dumps(compose) == before
    other = copy.deepcopy(compose)
    compose.transforms[0].size = 9, 9
    assert compose(JPEG).size == (9, 9)
    compose.transforms.append(T.Pad(1))
    assert compose(JPEG).size == (11, 11)
    compose.transforms = [T.CenterCrop(3)]
    assert (compose(JPEG).size, other(JPEG).size) == ((3, 3), (8, 8))


def test_a_wrapped_compose_can_be_edited_as_before():
    compose = T.Compose(inner := v1.Compose([v1.CenterCrop(8), v1.PILToTensor()]))
    compose.transforms[0].size = 9, 9
    inner.transforms.insert(1, v1.Pad(1))
    assert compose(JPEG).shape == (3, 11, 11)


def test_random_values_have_the_steps_distribution_and_follow_torchs_seed():
    steps, image = [v1.RandomResizedCrop(4), v1.RandomHorizontalFlip(), v1.ToTensor()], pillow(JPEG)
    compose = T.Compose(steps)
    torch.manual_seed(0)
    ours = torch.stack([compose(image)[0, 0, 0] for _ in range(500)])
    theirs = torch.stack([in_python(steps, image)[0, 0, 0] for _ in range(500)])
    assert distance(ours, theirs) < 0.11
    torch.manual_seed(0)
    assert compose(JPEG)[0, 0, 0] == ours[0]


MOVES = [T.RandomCrop(20), T.RandomHorizontalFlip(), T.RandomVerticalFlip()]


def from_one_seed(seed, *calls):
    return [torch.manual_seed(seed) and compose(image) for compose, image in calls]


def test_an_image_and_its_mask_stay_aligned_if_they_start_from_one_seed():
    mask = pillow(JPEG, "L")
    for_image = T.Compose([*MOVES, T.ColorJitter(1e-9)])
    for_mask = T.Compose([MOVES[0], invert, MOVES[1], invert, T.PILToTensor(), MOVES[2]])
    for seed in range(12):
        image, moved = from_one_seed(seed, (for_image, mask.convert("RGB")), (for_mask, mask))
        assert (chw(image)[:1].int() - moved).abs().max() <= 1


@pytest.mark.parametrize("modes", [("RGB", "P"), ("I", "L")])
def test_a_mask_that_would_be_misaligned_is_refused(modes):
    calls = [(T.Compose(MOVES), pillow(JPEG, mode)) for mode in modes]
    with pytest.raises(ValueError, match=r"same random state.*Use torchvision's Compose for both"):
        from_one_seed(sum(map(len, modes)), *calls)
    for compose, image in calls * 3:  # Calls that are not paired may mix any modes.
        assert compose(image).size == (20, 20)


def test_calls_that_are_no_pair_are_accepted():
    compose = T.Compose(MOVES)
    images = [picture(30 + n, 30).convert(mode) for n, mode in enumerate(["RGB", "RGBA", "RGB"])]
    assert len(from_one_seed(0, *((compose, image) for image in images))) == 3
    views = T.Views([[T.ToTensor(), v1.RandomAffine(10)], [T.ToTensor()]])
    assert len(T.Compose([views])(images[0])) == 2


def test_a_call_never_rewinds_torchs_generator(monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", None)
    assert T.Compose(MOVES)(torch.rand(3, 30, 30)).shape == (3, 20, 20)


def test_several_inputs_go_through_v2_steps_together():
    mask = tv_tensors.Mask(chw(pillow(JPEG)))
    image, moved = T.Compose([v2.RandomCrop(9), v2.RandomHorizontalFlip()])(pillow(JPEG), mask)
    assert torch.equal(chw(image), moved)


PREPROCESS = v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])
NATIVE = T.Compose(PREPROCESS)


class Holder:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return self.transform(image)


class ModuleHolder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = v2.Compose([v2.CenterCrop(8)])

    def forward(self, image):
        return self.steps(image)


def closure(holder):
    return lambda image: holder.transform(image)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (Holder(PREPROCESS), "self.transform"),
        (Holder(PREPROCESS).__call__, "self.transform"),
        (ModuleHolder(), "self.steps"),
        (lambda image: PREPROCESS(image), "PREPROCESS"),
        (closure(Holder(PREPROCESS)), "self.transform"),
        (lambda image, steps=PREPROCESS: steps(image), "steps"),
        (lambda image, held=Holder(PREPROCESS): held(image), "self.transform"),  # noqa: B008
        (Holder([PREPROCESS]), r"self.transform\[0\]"),
        (functools.partial(lambda image, t: t(image), t=PREPROCESS), "t"),
    ],
)
def test_the_advice_shows_how_to_wrap_a_compose(step, name):
    with pytest.warns(UserWarning, match=rf"to {name} = pyshard.transforms.Compose\(\.\.\.\)"):
        pyshard.Image(transform=step)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [Holder(NATIVE), lambda image: NATIVE(image)])
def test_following_the_advice_ends_the_warning(transformed, step):
    batch, _ = transformed(pillow(JPEG), step, native=None)
    torch.testing.assert_close(batch[0], PREPROCESS(pillow(JPEG)))
