"""The shapes of aspect buckets. The command line needs them too, without torch."""


def shapes_within(area: int, step: int, max_ratio: float) -> list[tuple[int, int]]:
    """Each side that is a multiple of `step`, with the longest other side that the area allows."""
    cells = area // step**2
    pairs = {(side, cells // side) for side in range(1, int((cells * max_ratio) ** 0.5) + 2)}
    pairs = {pair for pair in pairs if 0 < max(pair) <= max_ratio * min(pair)}
    shapes = {(a * step, b * step) for pair in pairs for a, b in (pair, pair[::-1])}
    return sorted(shapes, key=lambda shape: (shape[1] / shape[0], shape))
