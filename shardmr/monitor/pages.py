"""HTML: the dashboard's page, live or saved, and the small views for notebooks. All user text is escaped."""

import json
import time
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources
from typing import Any


def asset(name: str, package: str = __package__) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def page(jobs: Sequence[Mapping[str, Any]], *, is_live: bool, **more: Any) -> str:
    """One file that needs no other. A live one asks its server for news."""
    data = json.dumps({"jobs": jobs, "live": is_live, "saved": time.time(), **more}).replace("<", "\\u003c")
    whole = asset("page.html").replace("/*STYLE*/", asset("style.css")).replace("/*SCRIPT*/", asset("page.js"))
    return whole.replace("/*DATA*/null", data)


def card(text: str, done: int, total: int, link: str | None = None) -> str:
    """Text whose first line is a heading, over a bar."""
    head, *lines = (escape(line.strip()) for line in text.splitlines())
    if link and link.startswith(("http://", "https://", "/")):
        lines.append(f'<a href="{escape(link)}" target="_blank">Dashboard</a>')
    return (
        '<div style="border:1px solid #8884;border-radius:6px;padding:8px 12px;max-width:48em">'
        f'<b>{head}</b><progress value="{done}" max="{max(total, 1)}" style="display:block;width:100%"></progress>'
        f"{'<br>'.join(lines)}</div>"
    )
