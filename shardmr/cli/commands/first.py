import json
import re
import sys
from itertools import islice
from typing import Any

import click

from shardmr.cli import streams
from shardmr.cli.options import option
from shardmr.common.errors import ShardmrError, UsageError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta, raw
from shardmr.ops.failures import Failure
from shardmr.ops.per_sample import Decode


@click.command("first")
@streams.inputs
@option("-f --fields --field", "What to print, one after the other.", "__key__", metavar="NAMES")
@option("-S --select", "Python, with the sample as _, and json and re at hand.", metavar="EXPRESSION", default="True")
@option("--decode", "Give the expression decoded fields, in place of bytes.", is_flag=True)
@streams.to_file
def command(fields: str, select: str, decode: bool, **given: Any) -> None:
    """Print the bytes of the first sample that has the fields and matches. The exit status is 1 if none does.

    $ shardmr first -f jpg -S 'int(_["cls"]) == 3' train.tar > three.jpg
    """
    try:
        expression = compile(select.strip(), "-S", "eval")
    except SyntaxError as error:
        raise UsageError(f"-S {select} is not a Python expression: {error.msg}.") from None
    wanted = [names.split(";") for names in fields.lower().split()]
    view = Decode("rgb8", None, False).function() if decode else dict

    def matches(sample: dict[str, Any]) -> bool:
        try:
            has_fields = all(sample.keys() & names for names in wanted)
            return has_fields and eval(expression, {"_": view(sample), "json": json, "re": re})
        except Exception as error:
            raise Failure.of(0, sample, f"-S {select}", error).error(
                "Fields are bytes, unless you pass --decode."
            ) from error

    source = streams.read(given)
    for sample in islice(filter(matches, source), 1):
        fields_found = [codecs.find_field(sample, ";".join(names)) for names in wanted]
        data = b"".join(
            raw(sample[name]) + b"\n" if is_meta(name) else codecs.printed_form(name, sample[name], sample["__key__"])
            for name in fields_found
        )
        if given["out"] == "-" and sys.stdout.isatty() and re.search(rb"[\0-\x08\x0e-\x1f]|\xc2[\x80-\x9f]", data):
            raise UsageError(f"stdout is a terminal, and {fields} is binary. Redirect it to a file.")
        with streams.printing(given, source) as write:
            write(data)
        return
    hint = "" if decode or select == "True" else ' Fields are bytes: compare with b"...", or pass --decode.'
    raise ShardmrError(f'No sample has "{fields}" and matches.{hint}')
