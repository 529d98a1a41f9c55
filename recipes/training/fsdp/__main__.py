"""`python -m` and `torchrun -m` start the training script."""

from .script import main

if __name__ == "__main__":
    raise SystemExit(main())
