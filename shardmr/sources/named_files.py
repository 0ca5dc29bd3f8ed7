"""The files that a table's cells name. A table may come from anyone, so they must lie in folders that the user allows."""

import os
import posixpath
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from shardmr.common.errors import TableError, with_cause
from shardmr.storage.location import Location

_OUTSIDE = "file outside the folder"


def named_file(name: str, table: Location, roots: Sequence[str]) -> Location:
    """Where a name leads, from the table's folder or else from a root. It never leads to a command or to another store."""
    if table.is_local or table.is_stream:
        folder = table.parent.url if table.is_local else os.getcwd()
        paths = [os.path.abspath(os.path.join(own, name)) for own in (folder, *roots) if "://" not in own]
        file = Location(next(filter(os.path.lexists, paths), paths[0]) if roots else paths[0])
        # In a download cache, the table and its files are all links into one other folder.
        own = [folder, os.path.dirname(os.path.realpath(table.url))] if table.is_local else [folder]
    else:
        server, folder = re.findall(r"^(.*?://[^/]*)(.*)", table.parent.url)[0]
        inner = name.removeprefix(server) if name.startswith(f"{server}/") else name
        if "://" in inner or "::" in inner:
            raise with_cause(
                TableError(f"{name!r:.200} is not in the table's store. To download it, use fetch."), _OUTSIDE
            )
        if table.protocol in ("http", "https") and inner == name:
            inner = quote(name)
        file = Location(server + posixpath.normpath(posixpath.join(folder or "/", inner)), table.options)
        own = [table.parent.url]
    check_is_below(file, [*own, *roots])
    return file


def check_is_below(file: Location, folders: Sequence[str]) -> None:
    """Links count by where they lead."""
    real = _resolved(file.url)
    if not any(real.startswith(_resolved(folder).rstrip("/") + "/") for folder in folders):
        leads = f", which leads to {real}," if file.is_local and real != file.url else ""
        words = f"{file}{leads} lies outside {Location(folders[0])}. To allow that, name a folder that holds it in root= (--root)."
        raise with_cause(TableError(words), _OUTSIDE)


def _resolved(url: str) -> str:
    if url.startswith("/"):
        return os.path.realpath(url.replace("\0", ""))
    server, path = re.findall(r"^(.*?://[^/]*)(.*)", url, re.DOTALL)[0]
    return server + posixpath.normpath(f"/{unquote(path)}".replace("\\", "/")).replace("//", "/")
