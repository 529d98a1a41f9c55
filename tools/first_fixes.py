"""Run the snippet on each page's first screen, as a bare script in an empty folder.

python -m tools.first_fixes [TOPIC]... [--json]

Each runs in a fork of this process, since importing torch costs more than most of them.
"""

import argparse
import json
import sys
import time

from tools.page_lint import first_fix
from tools.run_causes import preload, run
from torchbook.content.catalogue import Page, find_page, pages
from torchbook.page.gate import lack


def _try(page: Page) -> dict[str, object]:
    start = time.monotonic()
    status, output, *_ = run(first_fix(page) or "raise SystemExit('The page has no snippet.')")
    # A snippet needs no GPU, but it may need what the page's other gated cells do.
    needs = [need for need in page.needs if status and not need.startswith(("gpu", "nvcc"))]
    return {
        "status": status,
        "output": output,
        "not_run": next(filter(None, map(lack, needs)), None),
        "seconds": round(time.monotonic() - start, 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("topics", nargs="*", help="default: every page")
    parser.add_argument("--json", action="store_true", help="print every result as JSON")
    arguments = parser.parse_args()
    chosen = list(map(find_page, arguments.topics)) or pages()
    preload()
    results = {}
    for page in chosen:
        results[page.topic] = result = _try(page)
        if not arguments.json:
            print(f"== {page.topic}: status {result['status']} in {result['seconds']} s")
            print(result["output"], flush=True)
    if arguments.json:
        print(json.dumps(results))
    return int(any(result["status"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
