from pathlib import Path
from typing import Any

import jinja2

from ..utils.files import write_text


def write_page(path: Path, **context: Any) -> None:
    """Render the template that is named after `path`, with every value in `context` escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(path, templates.get_template(f"{path.name}.jinja").render(context))
