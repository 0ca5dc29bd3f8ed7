import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError


@click.command("map")
@options.reading
@option("--fn", "The function from a sample to a sample.", required=True, metavar="FILE.py:NAME")
@option("--decoder", "Decode the fields first, images as pil, rgb8... [default: bytes]", metavar="NAME")
@options.job
def command(fn: str, decoder: str | None, **given: Any) -> None:
    """Run a Python function on every sample.

    $ shardmr map 'raw/train-{0000..0099}.tar' -o clean/ --fn clean.py:process_sample --decoder pil
    """
    dataset = options.read(given)
    options.write((dataset.decode(decoder) if decoder else dataset).map(load_function(fn)), given)


def load_function(name: str) -> Callable[..., Any]:
    """The function in `file.py:name` or `module:name`. The file can import those beside it."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise UsageError(f"--fn {name} names no function. Use file.py:function or module:function.")
    is_file = where.endswith(".py") or os.sep in where
    if is_file and not os.path.isfile(where):
        raise UsageError(f"--fn {name}: the file {os.path.abspath(where)} does not exist. Check the name.")
    sys.path.append(os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd())
    try:
        module = _run_file(os.path.abspath(where)) if is_file else importlib.import_module(where)
    except Exception as error:
        raise UsageError(f"--fn {name}: loading {where} failed: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, attribute, None)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f'{where} has no function "{attribute}". It defines: {", ".join(own) or "none"}.')
    return getattr(module, attribute)


def _run_file(path: str) -> Any:
    name = os.path.splitext(os.path.basename(path))[0]
    found = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    if found is None or found.origin != path:
        name = "_shardmr_fn"  # its own name belongs to another module
    spec = importlib.util.spec_from_file_location(name, path, loader=importlib.machinery.SourceFileLoader(name, path))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled from the source: a cached .pyc misses an edit of equal length within the same second.
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(module))
    return module
