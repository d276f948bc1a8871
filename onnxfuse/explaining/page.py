"""An explanation as one web page that needs no other file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

_PARTS = Path(__file__).with_name("web")


def page(title: str, explanation: Mapping[str, Any]) -> str:
    """A model's text reaches the page only as JSON, which the script shows as text nodes."""

    def part(name: str) -> str:
        return (_PARTS / name).read_text(encoding="utf-8")

    # With no "<", nothing in the data can end its element.
    data = json.dumps({"title": title, **explanation}, separators=(",", ":")).replace("<", "\\u003c")
    script = part("graph.js") + part("page.js")
    return Template(part("page.html")).substitute(style=part("page.css"), data=data, script=script)
