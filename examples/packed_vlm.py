"""Train a tiny vision-language model on packs of samples from two datasets.

    python examples/packed_vlm.py demo/shards demo/mixed

Each sample has an image and a caption. It becomes the image's patches followed by the caption's
bytes, and the model learns to predict those bytes. A pack is one sequence of such samples.
"""

import argparse
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import pyshard
from pyshard import transforms as T

PATCH, MAX_PATCHES, MAX_BYTES, BUDGET, WIDTH = 16, 16, 48, 256, 64
START, IGNORED = 256, -100


def tokenize(caption: str) -> torch.Tensor:
    return torch.tensor([START, *caption.encode()[: MAX_BYTES - 1]])


def packs_of(shards: str) -> pyshard.Packed:
    resize = T.ResizeToPatches(PATCH, MAX_PATCHES, rule="siglip2")
    image = pyshard.Image(transform=[resize, T.ToTensor(), T.Normalize(0.5, 0.5)])
    dataset = pyshard.ShardDataset(shards, {"image": image, "caption": "txt"})
    tokens = pyshard.Text(transform=lambda caption: len(tokenize(caption)))
    lengths = MAX_PATCHES + dataset.values(tokens, cache_key="tokens")
    return pyshard.packed(dataset, lengths, BUDGET)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.tokens = nn.Conv2d(3, WIDTH, PATCH, PATCH), nn.Embedding(257, WIDTH)
        self.positions = nn.Embedding(MAX_PATCHES + MAX_BYTES, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def embed(self, sample: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a sample's sequence, and the token that follows each place in it."""
        patches, tokens = self.patches(sample["image"]).flatten(1).T, tokenize(sample["caption"])
        inputs = torch.cat([patches, self.tokens(tokens[:-1])])
        targets = torch.cat([torch.full((len(patches),), IGNORED), tokens[1:]])
        return inputs + self.positions.weight[: len(inputs)], targets

    def forward(self, packs: list[list[dict[str, Any]]]) -> torch.Tensor:
        rows = []
        for pack in packs:
            inputs, targets = zip(*map(self.embed, pack), strict=True)
            owners = torch.repeat_interleave(torch.tensor(list(map(len, inputs))))
            rows.append((torch.cat(inputs), torch.cat(targets), owners))
        sequences, wanted, samples = (
            pad_sequence(list(column), batch_first=True, padding_value=fill)
            for column, fill in zip(zip(*rows, strict=True), (0, IGNORED, -1), strict=True)
        )
        # A place attends only to the earlier places of its own sample.
        hidden = ~(samples[:, :, None] == samples[:, None, :]).tril()
        logits = self.head(self.layer(sequences, hidden))
        return nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs=2, help="two datasets, which are mixed as 7 to 3")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    torch.manual_seed(0)
    packs = pyshard.mix([packs_of(shards) for shards in args.shards], [0.7, 0.3])
    loader, model = pyshard.Loader(packs, 2, shuffle=True), Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(args.epochs):
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            (loss := model(batch)).backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
