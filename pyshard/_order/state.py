"""The resume state. docs/reference/formats.md lists its keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pyshard._base import checks
from pyshard._order.blocks import Blocks, completed, shuffle_of
from pyshard._order.epochs import LAST_EPOCH
from pyshard._order.order import Order
from pyshard._order.plans import Place

STATE_VERSION = 1


def state_of(order: Order, place: Place) -> dict[str, Any]:
    blocks = order.blocks
    return {
        "version": STATE_VERSION,
        "fingerprint": order.population.fingerprint(),
        "shuffle": order.shuffle if blocks is None else dataclasses.asdict(blocks),
        "seed": order.seed,
        "drop_last": order.drop_last,
        "samples_per_epoch": order.samples_per_epoch,
        "global_batch_size": order.global_batch_size(),
        "epoch": place.epoch,
        "position": place.position,
        **({"repeats": order.repeats} if order.repeats > 1 else {}),
        **order.more_state(),
    }


def place_of(order: Order, state: Mapping[str, Any]) -> Place:
    """Check that `state` belongs to this dataset and order, and adopt its blocks."""
    mine = state_of(order, Place(0, 0))
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a pyshard state; pass what state_dict() returned")
    if state["version"] != STATE_VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, and this pyshard reads version "
            f"{STATE_VERSION}; upgrade pyshard"
        )
    if lacking := mine.keys() - state.keys() - {"repeats", *order.more_state()}:
        raise ValueError(f"the state lacks {sorted(lacking)}; pass what state_dict() returned")
    if state["fingerprint"] != mine["fingerprint"]:
        if order.population.sources:
            raise ValueError(
                "the state is from another dataset or mix: the sources, their order or their "
                "weights differ. Use the same ones, or start a new epoch without the state"
            )
        raise ValueError(
            "the state is from another dataset: the samples' keys, their order, the view, its "
            "buckets or its weights differ. Use the same shards, or start a new epoch without the "
            "state"
        )
    shuffle = shuffle_of(state)
    if not _allows(order.shuffle, shuffle):
        raise _mismatch("shuffle", shuffle, order.shuffle)
    for name in ("seed", "samples_per_epoch"):
        if state[name] != mine[name]:
            raise _mismatch(name, state[name], mine[name])
    if state.get("repeats", 1) != order.repeats:
        raise _mismatch("repeats", state.get("repeats", 1), order.repeats)
    checks.integer("the state's global_batch_size", state["global_batch_size"], 1)
    epoch = checks.integer("the state's epoch", state["epoch"], 0, LAST_EPOCH)
    place = order.place_in(
        state, epoch, checks.integer("the state's position", state["position"], 0)
    )
    if isinstance(shuffle, Blocks):
        order.epochs.saved_blocks = shuffle
    return place


def batch_size_change(order: Order, state: Mapping[str, Any]) -> str | None:
    """Describe it, if the global batch size changes in the middle of the state's epoch."""
    if not order.changes_steps(state):
        return None
    before, now = state["global_batch_size"], order.global_batch_size()
    return f"the global batch size changes from {before} to {now} in mid-epoch"


def _allows(given: bool | Blocks, saved: object) -> bool:
    if isinstance(given, Blocks) and isinstance(saved, Blocks):
        return completed(given, saved) == saved
    return given == saved


def _mismatch(name: str, saved: object, given: object) -> ValueError:
    return ValueError(
        f"the state was saved with {name}={saved!r}, not {given!r}; "
        "use the same value, or start a new epoch without the state"
    )
