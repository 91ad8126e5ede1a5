"""Provokes a message, checks its advice, and runs the code that it quotes."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import pyshard

# Once its advice is followed, a warning must be gone.
STRICT = pytest.mark.filterwarnings("error::UserWarning")


def _checked(message, advice):
    for text in advice:
        assert text in message
    return message


def refused(action, *advice):
    """Return the message of the error that `action` raises. It must contain each advice."""
    errors = pyshard.ShardError, ValueError, TypeError, LookupError, OSError, RuntimeError
    with pytest.raises(errors) as caught:
        action()
    return _checked(str(caught.value), advice)


def warned(action, *advice):
    with pytest.warns(UserWarning, match=re.escape(advice[0])) as caught:
        action()
    return _checked("\n".join(str(warning.message) for warning in caught), advice)


def quoted(message, pattern, **names):
    """Evaluate the code that the group of `pattern` finds in the message."""
    known = {"np": np, "torch": torch, "functools": functools, "pyshard": pyshard}
    known |= {name: getattr(pyshard, name) for name in ("Json", "mix", "packed", "weighted")}
    known["DataLoader"] = torch.utils.data.DataLoader
    return eval(re.search(pattern, message)[1], known | names)


def quoted_options(message, pattern):
    """Return the keyword arguments that the group of `pattern` finds in the message."""
    return quoted(f"dict({re.search(pattern, message)[1]})", "(.*)")


def labels(batches):
    return [int(label) for batch in batches for label in batch["label"]]


def epoch(dataset, batch_size=4, **options):
    """Return the labels of one epoch, sorted."""
    return sorted(labels(pyshard.Loader(dataset, batch_size, **options)))


def create(*paths):
    """Create files that each hold their own path."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(path))
