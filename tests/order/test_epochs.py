"""Which epoch a pass is."""

import pytest

import pyshard
from ordering import WAYS, epochs, flat, labels, make, numbered, take
from shards import same

PERSISTENT = {"workers": 2, "outer_options": {"persistent_workers": True}}


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [20, 9, 17])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"workers": 2}, PERSISTENT], ids=["0", "2", "persistent"])
def test_each_pass_is_the_next_epoch_also_after_set_epoch(dataset, way, options):
    expected = epochs(dataset, 8, 7)
    assert len({tuple(flat(labels(epoch))) for epoch in expected}) == 7
    loader, owner = make(way, dataset, 8, **options)
    assert same([list(loader) for _ in range(3)], expected[:3])
    owner.set_epoch(5)
    assert same([list(loader), list(loader)], expected[5:])
    owner.set_epoch(6)
    assert same(list(loader), expected[6])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["0", "persistent"])
def test_a_full_epoch_follows_an_unfinished_pass(dataset, way, options):
    expected = epochs(dataset, 8, 3)
    loader, _ = make(way, dataset, 8, **options)
    assert same(take(loader, len(loader)), expected[0])
    assert same(take(loader, 2), expected[1][:2])
    assert same(list(loader), expected[2])


@pytest.mark.parametrize("batch_size", [8, 100])
def test_a_peek_at_a_loader_is_not_a_pass(dataset, batch_size):
    expected = epochs(dataset, batch_size, 2)
    loader, _ = make("loader", dataset, batch_size)
    assert same(next(iter(loader)), expected[0][0])
    assert same([list(loader), list(loader)], expected)
    assert not same(*expected)


def test_from_the_third_peek_in_a_row_each_is_an_epoch(dataset):
    firsts = [epoch[0] for epoch in epochs(dataset, 8, 4)]
    loader, _ = make("loader", dataset, 8)
    assert same([next(iter(loader)) for _ in range(6)], [firsts[0]] * 2 + firsts)


def test_peeks_inside_an_epoch_vary_too_but_change_no_later_epoch(dataset):
    expected = epochs(dataset, 4, 2)
    loader, _ = make("loader", dataset, 4)
    peeks = {tuple(*labels([next(iter(loader))])) for _ in loader}
    assert len(peeks) >= len(loader) - 4
    assert same(list(loader), expected[1])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"workers": 2}], ids=["0", "2"])
def test_a_look_does_not_use_up_a_chosen_epoch(dataset, way, options):
    expected = epochs(dataset, 2, 5)
    loader, owner = make(way, dataset, 2, **options)
    owner.set_epoch(3)
    assert same([take(loader, 1), take(loader, 3)], [expected[3][:1], expected[3][:3]])
    assert same([list(loader), list(loader)], expected[3:])


@pytest.mark.parametrize("way", WAYS)
def test_epochs_that_are_cut_short_still_advance_after_set_epoch(dataset, way):
    expected = epochs(dataset, 2, 6)
    loader, owner = make(way, dataset, 2)
    owner.set_epoch(3)
    assert same([take(loader, 10) for _ in range(3)], [epoch[:10] for epoch in expected[3:]])
    owner.set_epoch(0)
    short = [take(loader, 2) for _ in range(5)]
    assert same(short, [expected[epoch][:2] for epoch in (0, 0, 0, 1, 2)])


def place(owner):
    state = owner.state_dict()
    return state["epoch"], state["position"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("inside", ["peek", "kept peek", "look", "whole pass", "other epoch"])
def test_the_state_follows_the_pass_in_progress(dataset, way, inside):
    expected = epochs(dataset, 4, 8)
    loader, owner = make(way, dataset, 4)
    batches = []
    for step, batch in enumerate(loader, 1):
        batches.append(batch)
        if step in (2, 5, 6):
            if inside == "other epoch":
                owner.set_epoch(7)
            nested = iter(loader)
            take(nested, {"look": 3, "whole pass": None}.get(inside, 1))
            if inside != "kept peek":
                del nested
        assert step == 12 or place(owner) == (0, 4 * step)
    assert same(batches, expected[0])
    assert place(owner) == ((7, 0) if inside == "other epoch" else (0, 46))
    assert same(list(loader), expected[7 if inside == "other epoch" else 1])


def test_a_peek_between_epochs_does_not_move_the_state(dataset):
    loader, _ = make("loader", dataset, 8)
    list(loader)
    next(iter(loader))
    assert place(loader) == (0, 46)
    loader.set_epoch(1)  # This announces training, so a single batch is a step.
    next(iter(loader))
    assert place(loader) == (1, 8)


@pytest.fixture
def _on_two_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")


@pytest.mark.usefixtures("_on_two_ranks")
def test_on_several_ranks_a_longer_look_moves_neither_the_state_nor_the_epoch(dataset):
    expected = epochs(dataset, 2, 2)
    loader, _ = make("loader", dataset, 2)
    next(batches := iter(loader))
    take(loader, 4)
    assert place(loader) == (0, 4)
    list(batches)
    take(loader, 4)
    assert place(loader) == (0, 46)
    assert same(list(loader), expected[1])


@pytest.mark.usefixtures("_on_two_ranks")
def test_on_several_ranks_peeks_that_are_far_apart_are_not_in_a_row(dataset):
    (first,) = epochs(dataset, 8, 1)
    train, val = make("loader", dataset, 1)[0], make("loader", dataset, 8)[0]
    for _ in range(5):
        list(train)
        next(iter(val))
    assert same(list(val), first)
    assert len({tuple(*labels([next(iter(val))])) for _ in train}) > 15


@pytest.mark.usefixtures("_on_two_ranks")
@pytest.mark.parametrize("steps", [2, 13])
def test_how_far_workers_have_prefetched_does_not_decide_the_epoch(tmp_path, steps):
    dataset = numbered(tmp_path, [80])
    loader, _ = make("iterable", dataset, 1, workers=2)
    expected = [epoch[:steps] for epoch in epochs(dataset, 1, 3)]
    assert same([take(loader, steps) for _ in range(3)], expected)


@pytest.mark.parametrize("looked", [1, 3])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_an_iterator_that_is_kept_from_a_look_does_not_hold_the_state(dataset, looked, sets_epoch):
    loader, _ = make("loader", dataset, 4)
    take(kept := iter(loader), looked)
    first = int(looked > 1 and not sets_epoch)
    for epoch in range(first, first + 4):
        if sets_epoch:
            loader.set_epoch(epoch)
        places = [place(loader) for _ in loader]
        expected = [(epoch, min(4 * step, 46)) for step in range(1, 13)]
        if first and epoch < 3:  # So far, this could be a pass inside the one that is kept.
            assert places[looked:-1] == expected[looked:-1]
        else:
            assert [*places, place(loader)] == [*expected, (epoch, 46)]
    assert len(list(kept)) == len(loader) - looked


def test_an_iterator_that_is_advanced_for_logging_does_not_hold_the_state(dataset):
    loader, _ = make("loader", dataset, 4)
    logged = iter(loader)
    next(logged)
    for epoch in range(3):
        for step, _ in enumerate(loader, 1):
            if step == 5:
                next(logged)
            assert place(loader) == (epoch, min(4 * step, 46))
        next(logged)
        assert place(loader) == (epoch, 46)


@pytest.mark.filterwarnings("error")
def test_a_third_new_loader_that_repeats_the_first_epoch_warns(dataset):
    def run(epoch=None, **options):
        loader = pyshard.Loader(dataset, 8, **{"shuffle": True, **options})
        if epoch is not None:
            loader.set_epoch(epoch)
        return list(loader)

    for number in range(4):
        run(0), run(seed=number), run(shuffle=False)
        next(iter(pyshard.Loader(dataset, 8, shuffle=True)))
    with pytest.warns(UserWarning, match="third new loader") as caught:
        [run() for _ in range(4)]
    assert len(caught) == 1


@pytest.mark.parametrize("way", WAYS)
def test_the_epoch_is_fixed_at_the_first_batch_not_at_iter(dataset, way):
    loader, owner = make(way, dataset, 8)
    iter(loader)
    batches = iter(loader)
    owner.set_epoch(2)
    first = next(batches)
    owner.set_epoch(0)
    assert same([first, *batches], epochs(dataset, 8, 3)[2])


def test_a_loaders_sampler_drives_it_and_shows_its_next_pass(dataset):
    loader, _ = make("loader", dataset, 8, drop_last=True)
    assert isinstance(loader.sampler, pyshard.ShardSampler)
    assert (loader.batch_sampler.batch_size, loader.batch_sampler.sampler) == (8, loader.sampler)
    for _ in range(2):
        assert list(loader.sampler) == flat(labels(loader))
    loader.sampler.set_epoch(0)
    assert same([list(loader)], epochs(dataset, 8, 1, drop_last=True))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("epoch", [-1, 1.5, None, 2**60])
def test_a_bad_epoch_is_refused(dataset, way, epoch):
    with pytest.raises((TypeError, ValueError), match="epoch must be"):
        make(way, dataset, 8)[1].set_epoch(epoch)
