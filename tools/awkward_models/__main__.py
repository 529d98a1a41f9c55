"""python -m tools.awkward_models [TOPIC]... [--models NAME...] [--reports]

Prints what each page makes of each model, and exits with 1 if that is a fault.
"""

import argparse
import os
import subprocess
import sys
import textwrap

from tools.awkward_models.trial import try_models
from torchbook.content.catalogue import Page, find_page, pages


def _print_outcomes(page: Page, models: list[str] | None, with_reports: bool) -> int:
    # Before torch is imported: a pool of threads does not survive a fork.
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    from tools.awkward_models.models import MODELS

    kinds = set()
    for model, outcome in try_models(page, models or MODELS):
        print(f"{page.topic}, {model}: {outcome.kind}", flush=True)
        if with_reports or outcome.kind != "report":
            print(textwrap.indent(outcome.text.strip(), "    "), flush=True)
        kinds.add(outcome.kind)
    return int("fault" in kinds)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("topics", nargs="*")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--reports", action="store_true", help="print the reports too")
    arguments = parser.parse_args()
    topics = arguments.topics or [page.topic for page in pages() if "model" in page.defaults]
    if len(topics) == 1:
        return _print_outcomes(find_page(topics[0]), arguments.models, arguments.reports)
    options = ["--reports"] * arguments.reports
    options += ["--models", *arguments.models] if arguments.models else []
    command = [sys.executable, "-m", "tools.awkward_models"]
    return max(subprocess.run([*command, topic, *options]).returncode for topic in topics)


if __name__ == "__main__":
    sys.exit(main())
