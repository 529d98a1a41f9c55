"""`torchbook audit`."""

import contextlib
import traceback


def _explain(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # a failure here would cost the script its report
        from torchbook.why.answers import explain
        from torchbook.why.layout import as_text

        for answer in explain("".join(traceback.format_exception(error)))[:1]:
            return f"Torchbook: {as_text(answer, answer.known.topic, with_example=False)}"
    return ""


def main(words: list[str]) -> int:
    from torchbook.recipes.training import audit

    status: int = audit.main(words, name="torchbook audit", explain=_explain)
    return status
