"""`torchbook doctor`."""

import argparse


def main(arguments: argparse.Namespace) -> int:
    from torchbook.recipes.environment import doctor

    flags = ["--json"] if arguments.json else []
    if arguments.time_limit is not None:
        flags.append(f"--time-limit={arguments.time_limit}")
    status: int = doctor.main(flags)
    return status
