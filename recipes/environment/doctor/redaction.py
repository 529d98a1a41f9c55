"""Keep secrets out of a report, which people paste in public."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

_SECRET_NAME = r"token|secret|passw|pass\b|_pwd|credential|auth|cookie|key\b|key_|dsn\b"
_SECRETS = [
    (r"(?<=://)[^/\s]+@", "***@"),
    (r"(://[^\s?]{1,500}\?)\S+", r"\1***"),
    (r"(?i)\b(bearer|basic) +[\w.+/=~-]{8,}", r"\1 ***"),
    (rf"(?i)((?:{_SECRET_NAME})\w{{0,30}}['\"]? *[=:] *)(?:'[^']*'|\"[^\"]*\"|\S+)", r"\1***"),
    (r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|pypi-|sk-|xox.-|AKIA|eyJ)[\w.-]{16,}", "***"),
]


def _redacted(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, "***")
        for pattern, replacement in _SECRETS:
            value = re.sub(pattern, replacement, value)
    return value


def without_secrets(facts: dict[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    """`facts` with `***` for known token formats, and for the values of secret variables."""
    secrets = [v for k, v in env.items() if re.search(_SECRET_NAME, k, re.I) and len(v) > 5]
    cleaned: dict[str, Any] = _redacted(facts, sorted(secrets, key=len, reverse=True))
    return cleaned
