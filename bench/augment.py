"""Four rows of `python -m bench recipes`, in batches of 64."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench.cli import main

if __name__ == "__main__":
    main("recipes", "--recipes", "open_clip", "timm", "trivial-augment", "dino", "--batch-size=64")
