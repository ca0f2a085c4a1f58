"""Self-contained HTML pages. Whatever a template is given is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from daod.runtime.files import write_text

PICTURE_WIDTH = 960


def as_jpeg(image: Image.Image) -> bytes:
    small = image.copy()
    small.thumbnail((PICTURE_WIDTH, PICTURE_WIDTH))
    small.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _data_url(content: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def write_page(path: Path, package: str, template: str, **values: Any) -> None:
    """Render a template from the `templates` folder of `package` into `path`. It may extend `page.html`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, "daod.reporting")])
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters["data_url"] = _data_url
    write_text(path, templates.get_template(template).render(values))
