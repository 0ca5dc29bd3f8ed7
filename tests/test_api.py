"""The public names are a promise. docs/api.md lists them all, and is what this test holds them to.

After adding to the API, rewrite that page with `python tests/test_api.py`. Its diff must only ever add.
"""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import click

import shardmr as smr
import shardmr.transformers
from shardmr import cli

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEAD = """# API reference

These are all the public names, and a test holds the code to this page. Everything else is internal. `help()` on a name
gives the rest of its docstring. Every error is a `ShardmrError`.
"""
NOT_CONSTRUCTED = (
    "ChannelStats",
    "Dataset",
    "Description",
    "Grid",
    "Job",
    "Loader",
    "Profile",
    "Removal",
    "Report",
    "Status",
    "TrainContext",
    "TrainReport",
)


def signature(thing):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def entry(name, thing, indent=""):
    is_called = callable(thing) and name not in (*NOT_CONSTRUCTED, "ShardmrError")
    summary = (inspect.getdoc(thing) or "").partition("\n")[0] if callable(thing) or isinstance(thing, property) else ""
    return f"{indent}- `{name}{signature(thing) if is_called else ''}`" + f": {summary}" * bool(summary)


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("shardmr")]
    names = {name for base in own for name in [*vars(base), *vars(base).get("__annotations__", {})] if name[0] != "_"}
    if dataclasses.is_dataclass(kind) and kind.__name__ not in NOT_CONSTRUCTED:
        return []
    return [entry(name, inspect.getattr_static(kind, name, None), "  ") for name in sorted(names)]


def reference():
    lines = [HEAD]
    modules = {
        smr: [*smr.__all__, "range", "TrainContext"],
        smr.image: smr.image.__all__,
        **{module: module.__all__ for module in (smr.text, smr.audio, smr.video)},
        **{module: module.__all__ for module in (smr.device, shardmr.transformers)},
    }
    for module, names in modules.items():
        lines += [f"## `{module.__name__}`", ""]
        for name in sorted(
            set(names) - {"image", "text", "audio", "video"}, key=lambda name: (name[0].isupper(), name)
        ):
            thing = getattr(module, name)
            lines += [entry(name, thing), *(members(thing) if inspect.isclass(thing) else [])]
            lines += [f"  - `{field.name}`" for field in dataclasses.fields(thing)] if name == "limits" else []
        lines.append("")
    lines += ["## Commands", "", "| Command | Flags |", "|---|---|"]
    for name in cli.main.list_commands(None):
        options = [each for each in cli.main.get_command(None, name).params if isinstance(each, click.Option)]
        lines.append(
            f"| `{name}` | {' '.join('`' + '/'.join(each.opts + each.secondary_opts) + '`' for each in options)} |"
        )
    return "\n".join(lines) + "\n"


def test_the_public_names_and_signatures_are_those_of_the_reference():
    assert reference() == PAGE.read_text()


def test_importing_loads_nothing_heavy_and_shows_only_public_names():
    code = "import sys, shardmr; print(*sys.modules); print(*dir(shardmr))"
    modules, names = (
        set(line.split()) for line in subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    )
    assert not modules & {"torch", "dask", "distributed", "numpy"}
    assert names - {"__version__", "image", "text", "audio", "video", "device"} <= set(
        re.findall(r"^- `(\w+)", PAGE.read_text(), re.M)
    )


if __name__ == "__main__":
    PAGE.write_text(reference())
