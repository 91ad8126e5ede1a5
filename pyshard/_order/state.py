"""The resume state. docs/reference/formats.md lists its keys.

torch.distributed.checkpoint loads exactly the keys that a new loader's state has. So a key cannot
be added without breaking stored states, and an optional key cannot be relied on to be checked.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pyshard._base import checks
from pyshard._order.blocks import Blocks, completed, shuffle_of
from pyshard._order.epochs import LAST_EPOCH
from pyshard._order.order import Order
from pyshard._order.plans import Place

_VERSIONS = 1, 2
_REPEATS_MARK = " repeats="


def state_of(order: Order, place: Place) -> dict[str, Any]:
    """The state has the lowest version that can describe it."""
    blocks, fingerprint = order.blocks, order.population.fingerprint()
    is_new = (order.is_weighted or order.repeats > 1) and place.epoch != order.version_1_epoch
    if is_new and order.repeats > 1:
        fingerprint += f"{_REPEATS_MARK}{order.repeats}"
    return {
        "version": 2 if is_new else 1,
        "fingerprint": fingerprint,
        "shuffle": order.shuffle if blocks is None else dataclasses.asdict(blocks),
        "seed": order.seed,
        "drop_last": order.drop_last,
        "samples_per_epoch": order.samples_per_epoch,
        "global_batch_size": order.global_batch_size,
        "epoch": place.epoch,
        "position": place.position,
        **({"repeats": order.repeats} if order.repeats > 1 else {}),
        **order.more_state(),
    }


def resumed(order: Order, state: Mapping[str, Any]) -> tuple[Order, Place]:
    """Check that `state` fits. Returns the order with what it adopts, and where it continues."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a pyshard state; pass what state_dict() returned")
    if state["version"] not in _VERSIONS:
        raise ValueError(
            f"the state has version {state['version']!r}, and this pyshard reads versions up to "
            f"{_VERSIONS[-1]}; upgrade pyshard"
        )
    required = state_of(order, Place(0, 0)).keys() - {"repeats", *order.more_state()}
    if lacking := required - state.keys():
        raise ValueError(f"the state lacks {sorted(lacking)}; pass what state_dict() returned")
    fingerprint, _, marked_repeats = str(state["fingerprint"]).partition(_REPEATS_MARK)
    if fingerprint != order.population.fingerprint():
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
    saved = {**state, "repeats": int(marked_repeats or state.get("repeats", 1))}
    for name in ("seed", "samples_per_epoch", "repeats"):
        if saved[name] != getattr(order, name):
            raise _mismatch(name, saved[name], getattr(order, name))
    checks.integer("the state's global_batch_size", state["global_batch_size"], 1)
    epoch = checks.integer("the state's epoch", state["epoch"], 0, LAST_EPOCH)
    position = checks.integer("the state's position", state["position"], 0)
    adopted = order.with_options(
        loaded_blocks=shuffle if isinstance(shuffle, Blocks) else None,
        version_1_epoch=epoch if state["version"] == 1 and order.is_weighted else None,
    )
    return adopted, order.place_in(state, epoch, position)


def _allows(given: bool | Blocks, saved: object) -> bool:
    if isinstance(given, Blocks) and isinstance(saved, Blocks):
        return completed(given, saved) == saved
    return given == saved


def _mismatch(name: str, saved: object, given: object) -> ValueError:
    return ValueError(
        f"the state was saved with {name}={saved!r}, not {given!r}; "
        "use the same value, or start a new epoch without the state"
    )
