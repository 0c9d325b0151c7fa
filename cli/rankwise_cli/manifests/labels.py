"""Labels and label selectors, checked as Kubernetes would check them."""

import re

from rankwise_cli.errors import InputError
from rankwise_operator.api.base import DNS_NAME

_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = f"((?=[^/]{{1,253}}/){DNS_NAME}/)?{_NAME}"
_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"


def parse(flag: str) -> tuple[str, str]:
    """Returns the key and the value of a `--label`."""
    key, equals, value = flag.partition("=")
    if not equals:
        raise InputError(f"--label: expected KEY=VALUE, as in sweep=lr, but got {flag!r}")
    if not re.fullmatch(_KEY, key):
        raise InputError(f"--label: {key!r} cannot be a label's key; use {_RULE}")
    if value and not re.fullmatch(_NAME, value):
        several = "; for several labels, repeat --label" if "," in value else ""
        raise InputError(f"--label: {value!r} cannot be a label's value; use {_RULE}{several}")
    return key, value
