"""Labels and label selectors, checked as Kubernetes would check them."""

import re

from rankwise_cli.errors import InputError
from rankwise_operator.api.base import DNS_NAME

_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = f"((?=[^/]{{1,253}}/){DNS_NAME}/)?{_NAME}"
_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_VALUES = rf"\(\s*{_NAME}(\s*,\s*{_NAME})*\s*\)"
_HAS = rf"{_KEY}(\s*==?\s*({_NAME})?|\s+in\s*{_VALUES})?"
_LACKS = rf"!\s*{_KEY}|{_KEY}(\s*!=\s*({_NAME})?|\s+notin\s*{_VALUES})"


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


def selector(text: str, must_name_a_label: bool = False) -> str:
    """Returns the selector if it is well formed. To Kubernetes, an empty one means everything.

    With `must_name_a_label`, it may not select jobs merely for what they lack, as `a!=b` does.
    """
    terms = re.split(r",(?![^(]*\))", text)
    if not all(re.fullmatch(rf"\s*({_HAS}|{_LACKS})\s*", term) for term in terms):
        raise InputError(
            f"-l: expected a label selector, such as sweep=lr or 'sweep=lr,seed in (1,2)', "
            f"but got {text!r}"
        )
    if must_name_a_label and not any(re.fullmatch(rf"\s*({_HAS})\s*", term) for term in terms):
        raise InputError(
            f"-l: {text} also selects every job that has no labels; "
            "add a label that the jobs have, as in sweep=lr, or name them"
        )
    return text
