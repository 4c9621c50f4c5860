"""Writes a comparison as JSON, and as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import io
import json
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping

import jinja2

from . import results

TEMPLATE = Path(__file__).resolve().parents[3] / "files" / "compare.html.j2"
NO_CHARTS = "The controller lacks matplotlib, so the page has no charts. `pip install matplotlib` adds it."
COLOURS = {"better": "#2e7d4f", "worse": "#c0452c", "within noise": "#9aa3ad", None: "#4a6785"}


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def write(found: Mapping[str, Any], folder: Path) -> list[str]:
    """Returns the two files' paths. An earlier comparison is never replaced."""
    name = "".join(each if each.isalnum() or each in "-." else "_" for each in found["host"])
    stem = f"{name}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    files = {folder / f"{stem}.json": json.dumps(found, indent=1) + "\n", folder / f"{stem}.html": render(found)}
    for path, text in files.items():
        with path.open("x", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
    return list(map(str, files))


def render(found: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    charts = {name: _chart(found, name) for name in found["metrics"] if can_draw()}
    template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    return template.render(found, charts=charts, cell=results.cell, no_charts="" if can_draw() else NO_CHARTS)


def _chart(found: Mapping[str, Any], metric: str) -> str:
    """As a data URL: in an image, nothing that a name holds can run."""
    from matplotlib.figure import Figure

    shown = [variant for variant in found["variants"] if variant["figures"]]
    about, image = found["metrics"][metric], io.BytesIO()
    figure = Figure(figsize=(4.6, 1.1 + 0.38 * len(shown)))
    axes = figure.subplots()
    for row, variant in enumerate(shown):
        own, rounds = variant["figures"][metric], [each[metric] for each in variant["rounds"]]
        axes.barh(row, own["mean"], height=0.62, color=COLOURS[own["verdict"]])
        axes.plot(rounds, [row] * len(rounds), "o", markersize=4, color="#1c2430", markeredgecolor="white")
    axes.set_yticks(range(len(shown)), [variant["name"] for variant in shown], parse_math=False)
    axes.set_title(f"{about['title']}: {'more' if about['more_is_better'] else 'less'} is better", loc="left")
    axes.set_xlabel(about["unit"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, format="svg", bbox_inches="tight", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
