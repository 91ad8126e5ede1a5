"""Trains an example into whole/, and then again into killed/, where every rank gets SIGKILL.

Arguments: the example's name, the step at which to be killed, and the example's own arguments.
"""

import importlib
import itertools
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook


def main(name, last_step, *arguments):
    example = importlib.import_module(name)
    launched, sys.argv = sys.argv, [name, *arguments]
    args = example.parse_arguments()
    sys.argv = launched  # Lightning starts the other ranks with these.
    device = []
    if name == "imagenet_ddp":
        dist.init_process_group("gloo")
        device = [torch.device("cpu")]
    else:
        import on_lightning

        on_lightning.main(args.devices, args.batch_size)

    args.out = Path("whole")
    example.train(args, *device)

    def kill_at_last_step(*_):
        if next(steps) == int(last_step):
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    steps = itertools.count(1)
    register_optimizer_step_post_hook(kill_at_last_step)
    args.out = Path("killed")
    example.train(args, *device)


if __name__ == "__main__":
    main(*sys.argv[1:])
