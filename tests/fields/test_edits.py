"""Every edit to a transform takes effect by the next pass."""

import collections
import pickle

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import pyshard
import seams
from pyshard import Image, Loader, Mask
from pyshard import transforms as T
from shards import encode, picture, same

MEMBERS = {f"{n}.jpg": encode(picture(24, 16 + 16 * (n % 2), n)) for n in range(4)}


def identity(image):
    return image


def load(dataset, **options):
    return list(Loader(dataset, 2, **options))


def resize(package=T):
    return package.Resize((8, 8))


def normalized(mean):
    return [resize(), T.ToTensor(), v1.Normalize(mean, [1.0] * 3)]


# A transform, and an edit to it.
EDITS = {
    "attribute": (resize, lambda t: setattr(t, "size", (6, 6))),
    "shorthand": (lambda: T.RandomResizedCrop(8), lambda t: setattr(t, "size", 6)),
    "item of an attribute": (resize, lambda t: t.size.__setitem__(0, 6)),
    "list": (lambda: [resize()], lambda t: t.append(T.ToTensor())),
    "deque": (lambda: collections.deque([resize()]), lambda t: t.append(T.ToTensor())),
    "empty list": (lambda: [resize(), []], lambda t: t[1].append(T.ToTensor())),
    "Compose": (lambda: T.Compose([resize()]), lambda t: t.transforms.insert(0, T.CenterCrop(9))),
    "v1": (
        lambda: v1.Compose([resize(v1)]),
        lambda t: setattr(t, "transforms", [v1.CenterCrop(5)]),
    ),
    "v2": (lambda: v2.Compose([resize(v2)]), lambda t: setattr(t.transforms[0], "size", [6, 6])),
    "Sequential": (lambda: torch.nn.Sequential(resize(v1)), lambda t: t.append(v1.CenterCrop(4))),
    "tensor": (lambda: normalized(torch.zeros(3)), lambda t: t[2].mean.fill_(0.5)),
    "policy": (lambda: [resize(), T.AutoAugment()], lambda t: setattr(t[1], "policy", "svhn")),
    "view": (lambda: T.Views([[resize()]]), lambda t: t.transforms.append(T.CenterCrop(4))),
    "after Python": (lambda: [identity, resize()], lambda t: setattr(t[1], "size", (6, 6))),
    "Python step": (lambda: [resize(), identity], lambda t: t.__setitem__(1, v1.functional.hflip)),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_gives_what_a_new_field_would(dataset_of, name):
    make, edit = EDITS[name]
    dataset = dataset_of(MEMBERS, (Image(transform=(transform := make()), native=False),))
    before = load(dataset)
    edit(transform)
    edit(fresh := make())
    expected = load(dataset.with_fields((Image(transform=fresh, native=False),)))
    assert not same(before, expected)
    assert same(load(pickle.loads(pickle.dumps(dataset))), expected)
    assert same(load(dataset), expected)


@pytest.mark.parametrize("container", [T.Compose, T.RandomChoice, T.Views])
def test_a_container_keeps_the_list_that_it_was_given(dataset_of, container):
    steps = [resize()]
    dataset = dataset_of(MEMBERS, (Image(transform=container(steps)),))
    steps[0] = T.CenterCrop(5)
    assert dataset[0][0][0].shape[-1] == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_between_the_passes_of_one_loader(dataset_of, workers):
    erasing = pytest.importorskip("timm.data.random_erasing").RandomErasing(1, device="cpu")
    steps = [*normalized([-1.0] * 3), erasing]
    loader = Loader(dataset_of(MEMBERS, (Image(transform=steps),)), 4, num_workers=workers)
    ((images,),) = loader
    assert (images.shape[-1], images.min()) == (8, 0)
    steps[0].size, erasing.probability = (12, 12), 0
    ((images,),) = loader
    assert images.shape[-1] == 12
    assert images.min() >= 1


SAMPLERS = {
    "default": lambda dataset: None,
    "random": torch.utils.data.RandomSampler,
    "distributed": lambda dataset: torch.utils.data.DistributedSampler(dataset, 1, 0),
    "ShardSampler": pyshard.ShardSampler,
}


def persistent_loader(dataset, sampler=None):
    return torch.utils.data.DataLoader(
        dataset, 4, sampler=sampler, num_workers=1, persistent_workers=True, timeout=60
    )


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_edit_that_cannot_reach_persistent_workers_raises(dataset_of, sampler):
    dataset = dataset_of(MEMBERS, (Image(transform=(step := resize())),))
    loader = persistent_loader(dataset, SAMPLERS[sampler](dataset))
    step.size = (6, 6)  # The workers have not started yet.
    assert [images.shape[-1] for _ in range(2) for (images,) in loader] == [6, 6]
    step.size = (4, 4)
    assert len(loader) == 1
    with pytest.raises(RuntimeError, match="persistent_workers=True never sends the edit"):
        list(loader)
    ((images,),) = persistent_loader(dataset, loader.sampler)
    assert images.shape[-1] == 4


@pytest.mark.usefixtures("_forked")
def test_persistent_workers_allow_changes_that_need_not_be_sent(dataset_of):
    mean = torch.zeros(3).share_memory_()
    steps = [resize(v2), T.ToTensor(), v1.Normalize(mean, [1.0] * 3)]
    loader = persistent_loader(dataset_of(MEMBERS, (Image(transform=steps),)))
    ((before,),) = loader
    steps[0] = resize(v2).eval()
    mean.fill_(1)
    ((after,),) = loader
    torch.testing.assert_close(after, before - 1)


def test_indexing_draws_for_a_random_step_that_was_added(dataset_of):
    steps = []
    dataset = dataset_of(MEMBERS, (Image(transform=steps),))
    dataset[0]
    steps.append(T.RandomCrop(4))
    crops = []
    for _ in range(2):
        torch.manual_seed(0)
        crops.append(dataset[[0, 0, 0]])
    assert crops[0][0].shape == (3, 3, 4, 4)
    assert same(*crops)


def test_an_invalid_edit_is_refused_as_in_the_constructor(dataset_of):
    crop = T.RandomResizedCrop(8)
    dataset = dataset_of(MEMBERS, (Image(transform=crop),))
    crop.size = (0, 8)
    with pytest.raises(ValueError, match="size must be"):
        load(dataset)
    crop.size = (4, 8)
    assert dataset[0][0].shape == (3, 4, 8)


def test_a_step_that_counts_its_calls_is_not_compiled_again(dataset_of, monkeypatch):
    class Counting:
        calls = 0

        def __call__(self, image):
            self.calls += 1
            return image

    dataset = dataset_of(MEMBERS, (Image(transform=[resize(), step := Counting()], native=False),))
    seams.patch(monkeypatch, compile_image_transform=None)
    load(dataset), load(dataset)
    assert step.calls == 8


def test_masks_keep_up_with_an_edit(dataset_of):
    grey = encode(picture(24, 16).convert("L"), "PNG")
    steps = []
    fields = Image("x", transform=steps, mode="L"), Mask("y")
    dataset = dataset_of({"a.x": grey, "a.y": grey}, fields)
    assert dataset[0][1].shape == (16, 24)
    steps.append(T.RandomCrop(8))
    image, mask = dataset[0]
    assert torch.equal(image[0].long(), mask)
    steps.append(v1.functional.hflip)
    with pytest.raises(ValueError, match="cannot repeat hflip"):
        dataset[0]


def test_an_edit_to_a_masks_own_transform_is_checked(dataset_of):
    grey, own = encode(picture(24, 16).convert("L"), "PNG"), v1.Compose([])
    dataset = dataset_of({"a.jpg": grey, "a.png": grey}, ("jpg", Mask(follow=0, transform=own)))
    dataset[0]
    own.transforms.append(v1.RandomHorizontalFlip())
    with pytest.raises(ValueError, match="random step RandomHorizontalFlip"):
        dataset[0]


def test_a_masks_transform_is_not_compiled_for_each_batch(dataset_of, monkeypatch):
    grey = encode(picture(24, 16).convert("L"), "PNG")
    mask = Mask(follow=0, transform=T.Compose([T.CenterCrop(4)]))
    dataset = dataset_of({"a.jpg": grey, "a.png": grey}, ("jpg", mask))
    first = dataset[0]
    assert same(pickle.loads(pickle.dumps(dataset))[0], first)
    seams.patch(monkeypatch, compile_mask_transform=None)
    assert same(dataset[0], first)


@pytest.mark.parametrize("kind", [Image, pyshard.Images, Mask, pyshard.Label, pyshard.Text])
def test_a_field_refuses_an_assigned_transform(kind):
    with pytest.raises(AttributeError, match=r"cannot set \.transform .*with_fields"):
        kind().transform = identity


def test_a_subclass_of_a_field_may_keep_its_transform(dataset_of):
    class Thumbnail(Image):
        def __init__(self):
            self.transform = resize()
            super().__init__(transform=self.transform)

    assert dataset_of(MEMBERS, (Thumbnail(),))[0][0].shape == (3, 8, 8)


def test_cached_values_are_those_of_the_edited_steps(dataset_of):
    crop = v1.CenterCrop(4)
    dataset, field = dataset_of(MEMBERS), Image(transform=torch.nn.Sequential(crop))
    assert dataset.values(field).shape == (4, 3, 4, 4)
    crop.size = (6, 6)
    assert dataset.values(field).shape == (4, 3, 6, 6)


@pytest.mark.parametrize("workers", [0, 1])
def test_buckets_are_never_used_or_cached_under_old_shapes(dataset_of, workers):
    def shapes_in(buckets):
        batches = load(buckets, num_workers=workers)
        return {tuple(images.shape[2:]): len(images) for (images,) in batches}

    small, large = [(8, 12), (12, 8)], [(16, 24), (24, 16)]
    steps = [T.ResizeToBucket(small)]
    dataset = dataset_of(MEMBERS, (Image(transform=steps),), on_error="replace")
    dataset[0]
    steps[0].shapes = large
    buckets = pyshard.buckets(dataset, 0)
    assert buckets.counts() == shapes_in(buckets) == dict.fromkeys(large, 2)

    steps[0].shapes = small
    with pytest.raises(ValueError, match=r"edited after its buckets.*pyshard.buckets\(\) again"):
        shapes_in(buckets)
    assert shapes_in(pyshard.buckets(dataset, 0)) == dict.fromkeys(small, 2)


def test_an_edit_that_keeps_the_shapes_takes_effect_in_buckets(dataset_of):
    steps = [T.ResizeToBucket([(8, 12), (12, 8)])]
    buckets = pyshard.buckets(dataset_of(MEMBERS, (Image(transform=steps),)), 0)
    before = load(buckets)
    steps.append(T.RandomInvert(1))
    assert same(load(buckets), [(255 - images,) for (images,) in before])
