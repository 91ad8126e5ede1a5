"""Resizes, crops, pads and flips run natively on float tensors too."""

import random

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import pyshard
from pixels import in_python
from pyshard import transforms as T
from shards import encode, picture, write_tar

MODES = v1.InterpolationMode


def random_step(draw, V, channels):
    size, fill = (draw.randint(9, 70), draw.randint(9, 70)), draw.choice([0, 0, 1, 3])
    mode = draw.choice([MODES.BILINEAR, MODES.BICUBIC, MODES.NEAREST, MODES.NEAREST_EXACT])
    padding_mode = draw.choice(["constant", "constant", "edge", "reflect", "symmetric"])
    return draw.choice(
        [
            V.Resize(size, mode, antialias=True),
            V.Resize(size[0], mode, antialias=True),
            V.CenterCrop(size),
            V.Pad([draw.randrange(5) for _ in range(4)], fill, padding_mode),
            V.RandomHorizontalFlip(1),
            V.RandomVerticalFlip(1),
            V.Normalize([0.4, 0.5, 0.6][:channels], [0.9, 0.8, 0.7][:channels]),
        ]
    )


@pytest.mark.parametrize("V", [v1, v2, T], ids=["v1", "v2", "own"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_random_sequences_give_torchvisions_result(transformed, V, mode):
    image = picture(61, 47).convert(mode)
    for seed in range(40):
        draw = random.Random(f"{seed} {mode}")
        steps = [V.PILToTensor(), V.ConvertImageDtype(torch.float32)]
        steps += [random_step(draw, V, len(mode)) for _ in range(draw.randint(1, 5))]
        steps += [T.RGB()] * (seed % 3 == 0)
        batch, _ = transformed(image, steps, mode=mode, channels_last=seed % 2 == 0, native=True)
        torch.testing.assert_close(batch[0], in_python(steps, image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", [MODES.BILINEAR, MODES.BICUBIC])
@pytest.mark.parametrize("size", [(224, 224), (1024, 700), (1999, 1500)])
def test_a_large_image_of_noise_stays_within_the_tolerance(mode, size):
    noise = torch.randint(256, (3, 2000, 1400), generator=torch.Generator().manual_seed(0)).byte()
    steps = [v1.ConvertImageDtype(torch.float32), v1.Resize(size, mode, antialias=True)]
    steps.append(v1.Normalize(0.45, 0.225))
    torch.testing.assert_close(T.Compose(steps)(noise), in_python(steps, noise), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_conversion_to_16_bits_may_follow(transformed, dtype):
    steps = [T.ToTensor(), T.Resize(20), T.ToDtype(dtype)]
    batch, _ = transformed(image := picture(61, 47), steps, native=True)
    torch.testing.assert_close(batch[0], in_python(steps, image))


def test_an_image_can_follow_a_resize_of_floats(tmp_path):
    image = encode(picture(61, 47), "PNG")
    path = write_tar(tmp_path / "0.tar", {"a.png": image, "a.copy.png": image})
    moves = [T.ToTensor(), T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.Pad(2)]
    fields = {
        "image": pyshard.Image("png", transform=moves),
        "copy": pyshard.Image("copy.png", follow="image", transform=T.RandomInvert(1)),
    }
    sample = pyshard.ShardDataset(path, fields)[0]
    assert (255 - sample["copy"] - 255 * sample["image"]).abs().max() <= 0.501
