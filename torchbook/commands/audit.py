"""`torchbook audit`."""

import contextlib


def _explain(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # a failure here would cost the script its report
        from torchbook.why.layout import hint_for

        return hint_for(error, with_example=False)
    return ""


def main(words: list[str]) -> int:
    from torchbook.recipes.training import audit

    status: int = audit.main(words, name="torchbook audit", explain=_explain)
    return status
