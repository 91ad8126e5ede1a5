"""Tensors that other processes can map."""

import torch


def new_shared(size: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor of `size` fresh bytes."""
    # torch's own collation uses this private function: share_memory_() would copy private bytes.
    if make := getattr(torch.UntypedStorage, "_new_shared", None):
        return torch.empty(0, dtype=dtype, device="cpu").set_(make(size))
    return torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu").share_memory_()  # type: ignore[no-untyped-call, no-any-return]
