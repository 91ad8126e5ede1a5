"""What webdataset has and this package does not, each with the pyshard way."""

FILTER = (
    "choose the samples before training, with "
    "pyshard.ShardDataset(urls).filter(predicate, fields, cache_key=...)"
)
MIX = "use pyshard.mix([a, b], weights) with pyshard.Loader"
UNEQUAL = "ranks could take unequal steps"

_CHAIN = "chain the calls on WebDataset(urls), or use pyshard.ShardDataset with pyshard.Loader"
_REMEDIES = {
    "select": f"{UNEQUAL}; {FILTER}",
    "rsample": f"{UNEQUAL}; take a share with pyshard.ShardDataset(urls).split(fractions)",
    "slice": "use with_epoch(n), or pyshard.ShardDataset(urls).subset(indices)",
    "repeat": "use with_epoch(n) or resampled=True, or pyshard.Loader(samples_per_epoch=n)",
    "listed": "use batched(n, collation_fn=None)",
    "unbatched": "call it on a WebLoader, or give pyshard.Loader the final batch size",
    "set_epoch": "each pass is the next epoch; pyshard.Loader has set_epoch, and exact resume",
    **dict.fromkeys(
        ["compose", "append", "pipe", "then"],
        f"with a stage of any kind {UNEQUAL}; use map(f), or {FILTER}",
    ),
    **dict.fromkeys(["rename_keys", "extract_keys"], "use rename() or to_tuple()"),
    **dict.fromkeys(
        ["autodecode", "Decoder", "imagehandler", "handle_extension", "torch_audio", "torch_video"],
        'pass decode() an image spec, as "pil", or a function of (key, data) that returns None '
        "for the members that it leaves to others",
    ),
    **dict.fromkeys(["RandomMix", "RoundRobin", "MultiShardSample"], MIX),
}


def no_attribute(owner: str, name: str) -> AttributeError:
    if name.startswith("_"):
        return AttributeError(f"{owner} has no attribute {name!r}")
    return AttributeError(f"{owner} does not offer {name!r}: {_REMEDIES.get(name, _CHAIN)}")
