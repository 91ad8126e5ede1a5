"""Train a small image-text contrastive model with Lightning. Run it again to resume.

    python laion_lightning.py 'laion/{00000..00999}.tar' --devices 8 --out runs/first

Each sample needs an image and a .txt member. A JSON file of shards and counts works too.
"""

import argparse
import zlib
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn

import pyshard
from pyshard import transforms as T
from pyshard.lightning import ShardDataModule

VOCABULARY, WORDS, WIDTH = 4096, 32, 64


def tokenize(caption: str) -> Tensor:
    """Stands in for a real tokenizer. 0 is padding."""
    words = caption.lower().split()[:WORDS]
    tokens = [zlib.crc32(word.encode()) % (VOCABULARY - 1) + 1 for word in words]
    return torch.tensor(tokens + [0] * (WORDS - len(tokens)))


def make_data(args: argparse.Namespace) -> ShardDataModule:
    augment = [T.RandomResizedCrop(args.size, scale=(0.5, 1.0)), T.ToTensor()]
    center = [T.Resize(args.size), T.CenterCrop(args.size), T.ToTensor()]
    common = {"tokens": pyshard.Text(transform=tokenize), "valid": pyshard.Valid()}
    return ShardDataModule(
        args.shards,
        {"image": pyshard.Image(transform=augment), **common},
        eval_fields={"image": pyshard.Image(transform=center), **common},
        batch_size=args.batch_size,
        split=(0.98, 0.01, 0.01),
        drop_last=True,
        on_missing="drop",
        on_error="replace",
    )


class Contrastive(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(3, WIDTH, 8, stride=8),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(WIDTH, WIDTH),
        )
        self.text = nn.EmbeddingBag(VOCABULARY, WIDTH, padding_idx=0)

    def losses(self, batch: dict[str, Tensor]) -> Tensor:
        """Each pair's loss against the other pairs on this rank."""
        images = F.normalize(self.image(batch["image"]))
        logits = images @ F.normalize(self.text(batch["tokens"])).T / 0.07
        return -(logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()) / 2

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.losses(batch).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log_valid("val_loss", batch)

    def test_step(self, batch: dict[str, Tensor]) -> None:
        self.log_valid("test_loss", batch)

    def log_valid(self, name: str, batch: dict[str, Tensor]) -> None:
        """Lightning weights its mean by batch_size, so padding and replacements do not count."""
        losses = self.losses(batch)[batch["valid"]]
        self.log(name, losses.sum() / max(len(losses), 1), batch_size=len(losses), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def train(args: argparse.Namespace) -> None:
    L.seed_everything(0)
    trainer = L.Trainer(
        devices=args.devices,
        num_nodes=args.nodes,
        max_epochs=args.epochs,
        default_root_dir=args.out,
        callbacks=[
            ModelCheckpoint(
                args.out, "last", every_n_train_steps=args.save_every, enable_version_counter=False
            )
        ],
    )
    model, data, last = Contrastive(), make_data(args), args.out / "last.ckpt"
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    trainer.save_checkpoint(args.out / "final.ckpt", weights_only=True)
    trainer.test(model, data)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small image-text model with Lightning.")
    parser.add_argument("shards", help="three or more: a folder, glob, brace pattern or JSON file")
    parser.add_argument("--out", type=Path, default=Path("runs/laion"))
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=256, help="on each rank")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1, help="on each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    return parser.parse_args()


if __name__ == "__main__":
    train(parse_arguments())
