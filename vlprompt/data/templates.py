"""The placeholder that stands for the class name in a template."""

import re

from vlprompt.errors import UserError

# As templates are written in other code and in papers.
ANY_PLACEHOLDER = re.compile(r"\$?\{+[^{}]*\}+|%s\b|[<\[](class(.?name)?|cls|label|name|category)[>\]]", re.IGNORECASE)


def has_placeholder(text: str) -> bool:
    """Whether `text` is meant as a template, even if its placeholder is not ours."""
    return bool(ANY_PLACEHOLDER.search(text))


def check_template(template: str, origin: object = "") -> None:
    """Raises UserError unless `template` has {}. `origin` names its setting or file."""
    if "{}" in template:
        return
    where = f" in {origin}" if origin else ""
    if found := ANY_PLACEHOLDER.search(template):
        mended = template.replace(found[0], "{}")
        raise UserError(f"The template {template!r}{where} needs {{}} in place of {found[0]}. Write {mended!r}.")
    raise UserError(f"The template {template!r}{where} needs {{}} where the class name goes.")
