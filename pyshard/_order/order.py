"""Computes the order of an epoch's samples from a loader's options, and saves and resumes it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, ClassVar, NamedTuple

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.errors import warn
from pyshard._base.launch import Ranks
from pyshard._order.blocks import Blocks, default_run, with_defaults
from pyshard._order.packs import PackPlans, Packs
from pyshard._order.plans import EpochOffset, GatheredPlans, Plans, SharePlans

MAX_EPOCH = 2**53
_STATE_VERSIONS = 1, 2
_REPEATS_MARK = " repeats="


class Length(NamedTuple):
    """How many batches (`steps`) and samples (`items`) one rank gets. All ranks get as many."""

    steps: int
    items: int  # Samples, or batches if the order yields batches.


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """The order in which a loader visits a dataset. The docstring of `Loader` lists the options.

    Create an order with `Order.of`. This class knows only the dataset's length. A dataset that
    knows more, or that forms batches in another way, supplies a subclass.

    Attributes:
        is_gathered: True if a framework concatenates the ranks' batches. See `GatheredPlans`.
        repeats_first_epoch: True if every epoch has the samples and random seeds of epoch 0.
        loaded_blocks: The options of the `Blocks` shuffle in the loaded resume state, if any.
        version_1_epoch: The epoch that was resumed from a state of format version 1, if any. That
            format rounds sample weights differently.
    """

    dataset: Sized
    _: dataclasses.KW_ONLY
    batch_size: int = 1
    shuffle: bool | Blocks = False
    seed: int = 0
    drop_last: bool = False
    samples_per_epoch: int | None = None
    repeats: int = 1
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    is_gathered: bool = False
    repeats_first_epoch: bool = False
    loaded_blocks: Blocks | None = None
    version_1_epoch: int | None = None

    # True if the iterable dataset must yield whole batches instead of single samples.
    yields_batches: ClassVar[bool] = False
    # The error message for a state with a different fingerprint.
    fingerprint_error: ClassVar[str] = (
        "the state is from another dataset: the samples' keys, their order, the subset, filter "
        "or split, its buckets or its weights differ. Use the same shards, or start a new epoch "
        "without the state"
    )

    def __post_init__(self) -> None:
        vars(self).update(
            batch_size=checks.integer("batch_size", self.batch_size, 1, 2**31),
            shuffle=_check_shuffle(self.shuffle),
            seed=checks.integer("seed", self.seed, 0, 2**64 - 1),
            drop_last=checks.flag("drop_last", self.drop_last),
            samples_per_epoch=checks.optional_integer(
                "samples_per_epoch", self.samples_per_epoch, 1
            ),
            repeats=checks.integer("repeats", self.repeats, 1, 2**31),
        )
        if self.samples_per_epoch is not None and len(self.dataset) == 0:
            raise ValueError("samples_per_epoch needs a dataset with at least one sample")

    @staticmethod
    def of(dataset: Sized, **options: Any) -> "Order":
        """Create the `Order` in which to load `dataset`, which may be any object with a length.

        A dataset supplies its own kind of order through an `_order_type` attribute. The attribute
        is looked up by name, so that it is also found through a user's forwarding wrapper.
        """
        order_type: Callable[..., Order] = getattr(dataset, "_order_type", Order)
        return order_type(dataset, **options)

    def with_options(self, **changes: Any) -> "Order":
        return dataclasses.replace(self, **changes)

    def with_framework_ranks(self, rank: int, world_size: int) -> "Order":
        """Return a copy that uses the rank and world size of a framework such as Lightning.

        A rank or a world size that the user gave to the loader takes precedence.
        """
        if self.ranks.rank is not None or self.ranks.world_size is not None:
            return self
        return self.with_options(ranks=Ranks(rank, world_size, from_framework=True))

    # A subclass overrides the next six methods to describe its dataset.

    def fingerprint(self) -> str:
        """Return the text that identifies the dataset in a resume state. The call may be slow."""
        return f"{len(self.dataset)} samples"

    def bytes_per_sample(self) -> float:
        """Return the mean stored size of a sample, or 0 if it is unknown."""
        return 0

    def is_in_stored_order(self) -> bool:
        return True

    def sources(self) -> Sequence[tuple[int, int]]:
        """For a `pyshard.mix`, return each mixed dataset's length and weight. Otherwise ()."""
        return ()

    def sample_weights(self) -> tuple[Ints, ...]:
        """Return the cumulative sample weights of each mixed dataset, or of the only dataset.

        An empty array means that the samples have equal weights.
        """
        return ()

    def packs(self) -> Sequence[Packs]:
        """If the dataset's items are packs of samples, return those of each mixed dataset."""
        return ()

    @property
    def world_size(self) -> int:
        return self.ranks.resolve()[1]

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def epoch_size(self) -> int:
        """The number of samples that all ranks together draw in an epoch, not counting padding."""
        return self.samples_per_epoch or len(self.dataset)

    @property
    def is_weighted(self) -> bool:
        return any(map(len, self.sample_weights()))

    @property
    def is_same_in_every_epoch(self) -> bool:
        """True if neither the epoch nor the seed decides which samples a rank gets."""
        is_whole = self.samples_per_epoch is None and self.repeats == 1
        return is_whole and not (self.shuffle or self.is_weighted or self.sources())

    @property
    def blocks(self) -> Blocks | None:
        """The options of ``shuffle=Blocks()``, or None for any other kind of shuffle.

        Options that the user left out come from the loaded resume state, or else from the defaults.
        """
        if not isinstance(self.shuffle, Blocks):
            return None
        defaults = Blocks(run=default_run(self.bytes_per_sample()), lanes=self._rank_period())
        return with_defaults(self.shuffle, self.loaded_blocks or defaults)

    def length(self, position: int = 0) -> Length:
        """Count this rank's batches and samples from `position` to the end of an epoch."""
        share = self._share(EpochOffset(0, position), *self.ranks.resolve(), self.drop_last)
        return Length(share.steps, share.samples)

    def is_end(self, offset: EpochOffset) -> bool:
        return offset.position > 0 and self.length(offset.position).steps == 0

    def plans(self, start: EpochOffset) -> Plans:
        """Return the samples of each of this rank's batches, from `start` to the epoch's end."""
        plans = self._plans(start._replace(epoch=0) if self.repeats_first_epoch else start)
        return PackPlans.of(plans, packs) if (packs := self.packs()) else plans

    def warn_if_empty(self) -> None:
        if self.epoch_size == 0:
            warn("the dataset has no samples, so the epoch is empty")
        elif self.drop_last and self.length().steps == 0:
            warn(
                f"the epoch is empty, because drop_last=True and {self.epoch_size} samples do not "
                f"fill a global batch of {self.global_batch_size}. Use a smaller batch_size, or "
                "drop_last=False"
            )

    def slow_read_warnings(self) -> dict[int, str]:
        """Return the warnings about settings that make ``shuffle=Blocks()`` read slowly.

        The dict has the key 0 if several ranks would read the same bytes, and the key 1 if the
        dataset's samples are not in their stored order.
        """
        if (blocks := self.blocks) is None:
            return {}
        assert blocks.lanes is not None
        warnings, period = {}, self._rank_period()
        if (readers := period // math.gcd(blocks.lanes, period)) > 1:
            warnings[0] = (
                f"with Blocks(lanes={blocks.lanes}) on {self.world_size} ranks, {readers} ranks "
                "read each lane (a part of the dataset that is shuffled separately), so its "
                f"bytes may be fetched {readers} times. Use a world size that divides the number "
                "of lanes, or start a new epoch with lanes=None and without a saved state"
            )
        if not self.is_in_stored_order():
            warnings[1] = (
                "this dataset's samples are not in the order in which they are stored, so Blocks "
                "cannot read neighbouring samples together, and reads are small. Use "
                'split(by="shard"), or pass sorted indices to subset()'
            )
        return warnings

    def state_at(self, offset: EpochOffset) -> dict[str, Any]:
        """Return the loader's `state_dict` for the epoch and position in `offset`.

        It uses the oldest format version that can describe the loader, and
        docs/reference/formats.md lists its keys. torch.distributed.checkpoint loads exactly the
        keys that the state of a new loader has. So adding a key breaks stored states, and no check
        may rely on an optional key.
        """
        blocks, fingerprint = self.blocks, self.fingerprint()
        needs_version_2 = self.is_weighted or self.repeats > 1
        version = 2 if needs_version_2 and offset.epoch != self.version_1_epoch else 1
        if version == 2 and self.repeats > 1:
            fingerprint += f"{_REPEATS_MARK}{self.repeats}"
        return {
            "version": version,
            "fingerprint": fingerprint,
            "shuffle": self.shuffle if blocks is None else dataclasses.asdict(blocks),
            "seed": self.seed,
            "drop_last": self.drop_last,
            "samples_per_epoch": self.samples_per_epoch,
            "global_batch_size": self.global_batch_size,
            "epoch": offset.epoch,
            "position": offset.position,
            **({"repeats": self.repeats} if self.repeats > 1 else {}),
            **self._extra_state(),
        }

    def resume(self, state: Mapping[str, Any]) -> tuple["Order", EpochOffset]:
        """Read a loader's saved state, and return the `Order`, epoch and position to resume with.

        Raises ValueError if the state was saved with another dataset or incompatible options.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not a pyshard loader state; pass what state_dict() returned")
        if state["version"] not in _STATE_VERSIONS:
            raise ValueError(
                f"the state has version {state['version']!r}, but this pyshard reads only versions "
                f"up to {_STATE_VERSIONS[-1]}; upgrade pyshard"
            )
        required = self.state_at(EpochOffset(0, 0)).keys() - {"repeats", *self._extra_state()}
        if missing := required - state.keys():
            raise ValueError(
                f"the state lacks the keys {sorted(missing)}; pass what state_dict() returned"
            )
        fingerprint, _, marked_repeats = str(state["fingerprint"]).partition(_REPEATS_MARK)
        if fingerprint != self.fingerprint():
            raise ValueError(self.fingerprint_error)
        shuffle = _saved_shuffle(state)
        if not _is_compatible(self.shuffle, shuffle):
            raise _option_mismatch("shuffle", shuffle, self.shuffle)
        saved = {**state, "repeats": int(marked_repeats or state.get("repeats", 1))}
        for name in ("seed", "samples_per_epoch", "repeats"):
            if saved[name] != getattr(self, name):
                raise _option_mismatch(name, saved[name], getattr(self, name))
        checks.integer("the state's global_batch_size", state["global_batch_size"], 1)
        epoch = checks.integer("the state's epoch", state["epoch"], 0, MAX_EPOCH)
        position = checks.integer("the state's position", state["position"], 0)
        order = self.with_options(
            loaded_blocks=shuffle if isinstance(shuffle, Blocks) else None,
            version_1_epoch=epoch if state["version"] == 1 and self.is_weighted else None,
        )
        return order, EpochOffset(epoch, self._resumed_position(state, position))

    def changes_steps(self, state: Mapping[str, Any]) -> bool:
        """Return True if `state` was saved in mid-epoch with another global batch size."""
        is_different = state["global_batch_size"] != self.global_batch_size
        return bool(is_different and state["position"] and not self._was_end(state))

    def _extra_state(self) -> dict[str, Any]:
        """Return the keys that a subclass adds to the resume state."""
        return {}

    def _resumed_position(self, state: Mapping[str, Any], position: int) -> int:
        """Convert the `position` in a saved state to the position at which to resume its epoch."""
        checks.integer("the state's position", position, 0, self.epoch_size)
        # A finished epoch stays finished, even if its dropped tail would now fill a batch.
        if self._was_end(state) and self.length(position).steps > 0:
            return self.epoch_size
        return position

    def _was_end(self, state: Mapping[str, Any]) -> bool:
        min_step = state["global_batch_size"] if state["drop_last"] else 1
        return bool(state["position"] and self.epoch_size - state["position"] < min_step)

    def _rank_period(self) -> int:
        """Return the number of groups of ranks that get different samples, usually the world size.

        With `repeats`, several ranks may always get copies of the same samples, and form one group.
        """
        return self.world_size // math.gcd(self.world_size, self.repeats)

    def _plans(self, start: EpochOffset) -> Plans:
        ranks = self.ranks.resolve()
        share = self._share(start, *ranks, self.drop_last)
        sizes = [size for size, _ in self.sources()] or [len(self.dataset)]
        bounds = 0, *itertools.accumulate(sizes)
        common = range(share.steps), start.epoch, self.batch_size, bounds, self.shuffle, share
        if not self.is_gathered:
            return SharePlans(*common, self.is_weighted)
        whole_epoch = self._share(EpochOffset(start.epoch, 0), 0, 1, False)
        return GatheredPlans(*common, self.is_weighted, whole_epoch, ranks)

    def _share(
        self, start: EpochOffset, rank: int, world_size: int, drop_last: bool
    ) -> _core.Share:
        blocks = self.blocks
        return _core.Share(
            dataset_size=len(self.dataset),
            epoch_size=self.epoch_size,
            shuffle=bool(self.shuffle),
            seed=self.seed,
            drop_last=drop_last,
            batch_size=self.batch_size,
            rank=rank,
            world_size=world_size,
            epoch=start.epoch,
            consumed=start.position,
            blocks=None if blocks is None else dataclasses.astuple(blocks),
            sources=self.sources(),
            sample_weights=self.sample_weights(),
            repeats=self.repeats,
            version_1_weights=start.epoch == self.version_1_epoch,
        )


def sequential_plans(size: int, batch_size: int) -> Plans:
    """Divide `size` samples into consecutive batches for one process, without shuffling."""
    return Order(range(size), batch_size=batch_size, ranks=Ranks(0, 1)).plans(EpochOffset(0, 0))


def _check_shuffle(value: Any) -> bool | Blocks:
    if isinstance(value, Blocks):
        return value
    try:
        return checks.flag("shuffle", value)
    except TypeError:
        raise TypeError(
            f"shuffle must be True or False, or a pyshard.Blocks(), not {value!r}"
        ) from None


def _saved_shuffle(state: Mapping[str, Any]) -> Any:
    """Return the `shuffle` option of a saved state, in the form that a loader accepts."""
    saved = state["shuffle"]
    if not isinstance(saved, Mapping):
        return saved
    names = (field.name for field in dataclasses.fields(Blocks))
    return Blocks(
        **{name: checks.integer(f"the state's {name}", saved.get(name), 1) for name in names}
    )


def _is_compatible(shuffle: bool | Blocks, saved: object) -> bool:
    if isinstance(shuffle, Blocks) and isinstance(saved, Blocks):
        return with_defaults(shuffle, saved) == saved
    return shuffle == saved


def _option_mismatch(name: str, saved: object, given: object) -> ValueError:
    return ValueError(
        f"the state was saved with {name}={saved!r}, not {given!r}; "
        "use the same value, or start a new epoch without the state"
    )
