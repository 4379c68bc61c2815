"""`moe-train train` as a script, for the deepspeed, accelerate and torchrun launchers."""

import sys

from moe_train.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
