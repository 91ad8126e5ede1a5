"""A model that records what Lightning feeds it, for either of Lightning's packages."""

import collections

import torch


def recorder(package):
    class Recorder(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.seen = collections.defaultdict(list)

        def training_step(self, batch):
            self.seen["train"].append(batch)
            return (self.weight - batch["label"].float().mean()) ** 2

        def validation_step(self, batch):
            self.seen["val"].append(batch)

        def test_step(self, batch):
            self.seen["test"].append(batch)

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Recorder()


def progress_bar(package):
    class Bar(package.callbacks.TQDMProgressBar):
        """Keeps what the bar shows at the end of each epoch."""

        def __init__(self):
            super().__init__()
            self.shown = []

        def on_train_epoch_end(self, *arguments):
            self.shown.append([self.train_progress_bar.n, self.train_progress_bar.total])
            super().on_train_epoch_end(*arguments)

    return Bar()


def trainer(package, *callbacks, **options):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(hasattr(callback, "dirpath") for callback in callbacks),
        "enable_progress_bar": any(hasattr(callback, "shown") for callback in callbacks),
        "num_sanity_val_steps": 0,
    }
    return package.Trainer(callbacks=list(callbacks), **{**quiet, **options})
