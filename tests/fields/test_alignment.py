"""A mask, a follower or a Geometry matches its image, or there is an error."""

import itertools

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import pyshard
from pyshard import Geometry, Image, Images, Mask, ShardError
from pyshard import transforms as T
from shards import chw, encode, picture, same, write_tar

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*seven integers")

GREY = picture(24, 16).convert("L")
STORED = chw(GREY)[0].long()


@pytest.fixture
def with_fields(dataset_of):
    """The image and the mask hold the same values, so they are equal if they are aligned."""
    data = encode(GREY, "PNG")
    return dataset_of({"a.jpg": data, "a.png": data}, on_error="replace").with_fields


def grey(*steps, **options):
    return Image("jpg", transform=list(steps), mode="L", native=False, **options)


@pytest.mark.parametrize("label", [Mask(follow=0), Mask(), Image("png", follow=0)])
def test_a_field_without_a_source_leaves_the_labels_member_alone(dataset_of, tmp_path, label):
    photo = picture(48, 32)
    members = {"0.tif": encode(photo, "TIFF"), "0.png": encode(GREY, "PNG")}
    dataset = dataset_of(members, (Image(), label, pyshard.Size()))
    image, _, size = dataset[0]
    assert same([image, size.tolist()], [chw(photo), [32, 48]])
    assert pyshard.buckets(dataset, 0).counts() == {(32, 48): 1}
    assert same(dataset.with_fields(("tif", label, Images()))[0][2], [chw(photo)])

    other = write_tar(tmp_path / "other.tar", members)
    joined = pyshard.Joined(other, Image()), pyshard.Joined(other, label), Image()
    image, _, own = dataset.with_fields(joined)[0]
    assert (image.shape, own.shape) == ((3, 32, 48), (3, 16, 24))
    with pytest.raises(ShardError, match=r"no file for field 0, Image\(except 'png'\)"):
        dataset_of({"0.png": members["0.png"]}, (Image(), label))


@pytest.mark.parametrize(
    "step",
    [
        T.RandomCrop(8),
        T.CenterCrop(8),
        v1.RandomHorizontalFlip(),
        v2.RandomApply([v2.RandomVerticalFlip(1)]),
        T.Pad(2),
    ],
)
def test_a_mask_follows_the_only_image_by_default(with_fields, step):
    dataset = with_fields({"mask": Mask(), "image": grey(step), "stored": Mask(follow=False)})
    (batch,) = pyshard.Loader(dataset, 8, samples_per_epoch=8)
    assert torch.equal(batch["mask"], batch["image"][:, 0].long())
    assert torch.equal(batch["stored"], STORED.expand(8, -1, -1))


def test_false_is_not_the_position_zero(with_fields):
    fields = grey(T.RandomCrop(8)), Mask(follow=False), Image("png", follow=False)
    assert [value.shape[-1] for value in with_fields(fields)[0]] == [8, 24, 24]
    with pytest.raises(TypeError, match="name of an image field"):
        Mask(follow=True)


def test_a_fixed_resize_leaves_the_mask_at_its_stored_size(with_fields):
    image = grey(T.Resize(8), T.ColorJitter(0.5), T.RandomHorizontalFlip(0))
    assert torch.equal(with_fields((image, Mask()))[0][1], STORED)


def test_a_function_on_a_default_mask_comes_after_random_moves(with_fields):
    image, mask = with_fields((grey(T.RandomCrop(8)), Mask(transform=lambda m: m + 1)))[0]
    assert torch.equal(mask, image[0].long() + 1)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([grey(T.RandomCrop(8)), grey()], {}, r"any of the fields \[1, 2\]"),
        ([grey(T.Views([T.RandomCrop(8)]))], {}, "several images"),
        ([Images("jpg", transform=T.RandomCrop(8))], {}, "several images"),
        ([grey(T.RandomCrop(8), PIL.ImageOps.mirror)], {}, "cannot repeat mirror"),
        ([grey(T.CenterCrop(8))], {"transform": lambda m: m}, "may already make up"),
        ([grey(T.RandomCrop(8))], {"transform": T.CenterCrop(24)}, "may already make up"),
        ([grey()], {"transform": T.RandomHorizontalFlip()}, "random step RandomHorizontalFlip"),
    ],
)
def test_an_ambiguous_mask_is_refused(with_fields, images, options, message):
    with pytest.raises(ValueError, match=f"{message}.*follow=False"):
        with_fields((Mask(**options), *images))
    assert with_fields((Mask(follow=False, **options), *images))[0][0].shape[-1] == 24


class MyCrop(v1.RandomCrop):
    pass


@pytest.mark.parametrize(
    "step",
    [
        T.RandomHorizontalFlip(),
        v1.RandomCrop(4),
        v2.RandomApply([v2.CenterCrop(4)]),
        v2.RandomZoomOut(),
        T.RandAugment(),
        MyCrop(4),
    ],
)
def test_a_follower_with_random_moves_of_its_own_is_refused(with_fields, step):
    for follower in (
        Image("png", follow=0, transform=step, native=False),
        Image("png", follow=0, transform=[lambda image: image, step], native=False),
        Mask(follow=0, transform=T.Compose([step])),
    ):
        with pytest.raises(ValueError, match=r"random step .* would misalign it with field 0"):
            with_fields((grey(), follower))


def test_a_follower_that_flips_itself_in_python_is_refused(with_fields):
    for follower in (
        Image("png", follow=0, transform=PIL.ImageOps.mirror, native=False),
        Mask(follow=0, transform=lambda mask: mask.flip(0)),
    ):
        with pytest.raises(ValueError, match="flipped or rotated its input, which would misalign"):
            with_fields((grey(), follower))[0]


def two_squares():
    mask = np.zeros((32, 32), np.uint8)
    mask[4:12, 2:10], mask[4:12, 22:30] = 1, 255
    return mask


RAMP = np.tile(np.arange(256, dtype=np.uint8), (32, 1))


@pytest.mark.parametrize(
    ("stored", "relabel"),
    [
        (two_squares(), lambda m: m == 1),
        (two_squares(), lambda m: torch.where(m == 255, 0, m)),
        # The others give exactly what a flip or a crop off the centre would.
        (two_squares(), lambda m: (256 - m) % 256),
        (RAMP, lambda m: 255 - m),
        (RAMP, lambda m: m[:, 8:-8] + 4),
    ],
)
def test_new_labels_are_not_taken_for_a_move(dataset_of, stored, relabel):
    data = encode(PIL.Image.fromarray(stored), "PNG")
    dataset = dataset_of({"a.jpg": data, "a.png": data}, ("jpg", Mask(follow=0, transform=relabel)))
    assert torch.equal(dataset[0][1], relabel(torch.from_numpy(stored).long()))


@pytest.mark.parametrize(
    "step", [PIL.ImageOps.invert, PIL.ImageOps.solarize, PIL.ImageOps.equalize]
)
def test_new_colours_are_not_taken_for_a_move(dataset_of, step):
    ramp = PIL.Image.fromarray(RAMP).convert("RGB")
    fields = Image(transform=lambda image: step(image), native=False), Geometry(0)
    assert torch.equal(dataset_of({"a.png": encode(ramp, "PNG")}, fields)[0][0], chw(step(ramp)))


def test_a_flip_that_starts_late_is_refused(with_fields):
    calls = itertools.count()
    late = Mask(follow=0, transform=lambda mask: mask.flip(1) if next(calls) > 50 else mask)
    with pytest.raises(ValueError, match="flipped or rotated"):
        with_fields((grey(), late))[[0] * 200]


def test_a_follower_that_crops_itself_in_python_is_refused(with_fields):
    for follower in (
        Image("png", follow=0, transform=cut_to_rgb, native=False),
        Image("png", follow=0, transform=lambda i: T.ToTensor()(cut_to_rgb(i)), native=False),
        Mask(follow=0, dtype=torch.float32, transform=lambda mask: mask[1:, 5:]),
    ):
        with pytest.raises(ValueError, match="cropped its input off the centre, which would mis"):
            with_fields((grey(), follower))[0]
    for shrink in (lambda mask: mask[2:-2, 3:-3], lambda mask: mask[::2, ::2], torch.LongTensor):
        _, mask = with_fields((grey(), Mask(follow=0, transform=shrink)))[0]
        assert torch.equal(mask, shrink(STORED))


def test_a_follower_may_have_fixed_moves_and_random_colours(with_fields):
    steps = [T.Resize(4), T.ColorJitter(0.5), lambda image: image.reduce(2)]
    small = Image("png", follow=0, transform=steps, native=False)
    centre = Mask(follow=0, transform=T.CenterCrop(4))
    image, small, centre = with_fields((grey(T.RandomCrop(8)), small, centre))[0]
    assert small.shape == (3, 2, 2)
    assert torch.equal(centre, image[0, 2:6, 2:6].long())


def test_a_follower_does_not_repeat_its_leaders_steps(with_fields):
    steps = T.Compose([T.Resize(12, "nearest"), T.CenterCrop(8)])
    for follower in (Image("png", follow=0, transform=steps), Mask(follow=0, transform=steps)):
        with pytest.raises(ValueError, match="Resize and CenterCrop would apply them a second"):
            with_fields((grey(steps), follower))


def test_classes_are_not_blended(with_fields):
    with pytest.raises(ValueError, match="Resize in its transform would blend"):
        with_fields((Mask(transform=T.Resize(8)),))
    nearest = Mask(transform=T.Resize(8, "nearest"))
    floats = Mask(transform=T.Resize(8), dtype=torch.float32)
    nearest, floats = with_fields((nearest, floats))[0]
    assert torch.equal(nearest, STORED[::2, ::2])
    assert floats.shape == (8, 12)


@pytest.mark.since("albumentations", "2.0")
def test_albumentations_declares_its_moves(with_fields):
    A = pytest.importorskip("albumentations")
    colours = A.Compose([A.OneOf([A.CLAHE(), A.RandomGamma()]), A.CoarseDropout()])
    assert with_fields((grey(T.RandomCrop(8), colours), Mask()))[0][1].shape == (8, 8)
    colours.transforms.append(A.HorizontalFlip())
    with pytest.raises(ValueError, match="cannot see how HorizontalFlip moves pixels"):
        with_fields((grey(colours), Mask(follow=0)))
    with pytest.raises(ValueError, match="random step HorizontalFlip"):
        with_fields((grey(), Image("png", follow=0, transform=colours, native=False)))


def tagged(image, orientation, format):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(image, format, exif=exif)


def rotated(image, orientation):
    image = image.copy()
    image.getexif()[0x0112] = orientation
    return PIL.Image.fromarray(np.asarray(PIL.ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("width", [16, 24])
def test_a_label_of_a_photo_with_an_exif_orientation(dataset_of, format, orientation, width):
    stored = GREY.crop((0, 0, width, 16))
    shown = rotated(stored, orientation)
    members = {
        "a.jpg": tagged(stored, orientation, format),
        "a.stored": encode(stored, "PNG"),
        "a.shown": encode(shown, "PNG"),
        "a.tagged": tagged(stored, orientation, "TIFF"),
    }
    dataset = dataset_of(members)

    def is_aligned(kind, source, **options):
        fields = grey(exif_orientation=True), kind(source, follow=0, **options)
        label = dataset.with_fields(fields)[0][1]
        return torch.equal(label.view(-1, *label.shape[-2:])[0].byte(), chw(shown)[0])

    for kind in (Mask, Image):
        assert is_aligned(kind, "tagged")
        for source in ("stored", "shown"):
            assert is_aligned(kind, source, upright=source == "shown")
            if shown.size != stored.size:
                assert is_aligned(kind, source)
                with pytest.raises(ShardError, match=f"size fits upright={source == 'shown'}"):
                    is_aligned(kind, source, upright=source != "shown")
                continue
            with pytest.raises(ShardError, match=f"orientation {orientation}.*True.*False"):
                is_aligned(kind, source)


def test_an_image_follows_by_its_own_orientation_or_by_default(dataset_of):
    dataset = dataset_of({"a.jpg": tagged(GREY, 3, "JPEG"), "a.second": tagged(GREY, 3, "JPEG")})
    second = Image("second", follow=0, mode="L")
    image, second = dataset.with_fields((grey(exif_orientation=True), second))[0]
    assert torch.equal(image, second)
    with pytest.warns(UserWarning, match="all 1 get its default"):
        absent = dataset.with_fields(
            (grey(exif_orientation=True), Image("png", follow=0, mode="L", default=GREY))
        )
    assert torch.equal(absent[0][1], chw(GREY))


def test_a_default_mask_takes_the_exif_rotation(dataset_of):
    dataset = dataset_of({"a.jpg": tagged(GREY, 3, "PNG"), "a.png": encode(GREY, "PNG")})
    _, mask = dataset.with_fields((grey(exif_orientation=True), Mask(upright=False)))[0]
    assert torch.equal(mask, STORED.flip(0, 1))
    for mask in (Mask(upright=True), Mask(follow=0, upright=True)):
        with pytest.raises(ValueError, match="exif_orientation=True"):
            dataset.with_fields((grey(), mask))
    with pytest.raises(ValueError, match="upright= is for a field that follows"):
        Mask(follow=False, upright=True)


def cut_to_rgb(image):
    return image.crop((2, 2, 10, 10))


def to_tensor(image):
    return v1.functional.to_tensor(image).flip(-1)


def emphasize(image):
    return image.point(lambda level: min(2 * level, 255))


def flip_and_crop_colours(image):
    return PIL.ImageOps.solarize(PIL.ImageOps.invert(image))


def to_patches(image):
    return v1.functional.to_tensor(image).view(-1, 8)


def test_geometry_goes_by_what_a_step_does_and_not_by_its_name(with_fields):
    with pytest.raises(ValueError, match=r"cut_to_rgb changed .* \(12, 12\) to \(8, 8\).*Geometry"):
        with_fields((grey(T.RandomCrop(12), cut_to_rgb), Geometry(0)))[0]
    with pytest.raises(ValueError, match=r"to_tensor flipped or rotated.*Geometry"):
        with_fields((grey(emphasize, T.Resize(12), to_tensor), Geometry(0)))[0]
    for step in (flip_and_crop_colours, to_patches, np.array):
        _, geometry = with_fields((grey(T.CenterCrop(12), step), Geometry(0)))[0]
        assert geometry.tolist() == [16, 24, 2, 6, 12, 12, 0]
    with pytest.raises(ValueError, match="cannot see how to_tensor moves pixels"):
        with_fields((grey(to_tensor), Mask(follow=0)))
    assert torch.equal(with_fields((grey(v1.functional.to_tensor), Mask(follow=0)))[0][1], STORED)


def test_buckets_go_by_what_a_step_does_and_not_by_its_name(with_fields):
    def load(step):
        return list(pyshard.Loader(pyshard.buckets(with_fields((grey(step),)), 0), 1))

    assert same(load(emphasize), [(chw(emphasize(GREY))[None],)])
    with pytest.raises(ValueError, match=r"cut_to_rgb changed .* its bucket's shape"):
        load(cut_to_rgb)
