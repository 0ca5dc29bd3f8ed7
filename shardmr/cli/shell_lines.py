"""Fills values into a shell line, so that they are data wherever they stand."""

import re
from collections.abc import Mapping

from shardmr.common.errors import UsageError
from shardmr.ops.shell import SHELL

_TOKEN = re.compile(r"""\\.|\$\(\(|\$\(|\$'|\)\)|['"`()\n]|(?<![^\s;])\#|(?<!\$)\{(\w*)\}""", re.DOTALL)
_CLOSES = {"$((": "))", "$(": ")", "(": ")", "$'": "'", "'": "'", '"': '"', "`": "`", "#": "\n"}
_OPENS = {"'": (), "$'": (), "#": (), '"': ("$((", "$(", "`")}
"""What has a meaning within these. Elsewhere, all of them do."""


def filled(template: str, values: Mapping[str, str]) -> list[str]:
    """The arguments that run a shell line with each `{name}` standing for its value, as one word."""
    within, names = [""], list(values)

    def fill(found: re.Match[str]) -> str:
        token, inner = found[0], within[-1]
        if found[1] in values:
            if "$((" in within and not re.fullmatch(r"-?[0-9]+", values[found[1]]):
                raise UsageError(
                    f"{token} stands in $((...)), where the shell would run {values[found[1]]!r}. Give numbers."
                )
            number = names.index(found[1]) + 1
            # This form is one word both within double quotes and outside them.
            word = f"${{{number}}}" if inner == "$((" else f'${{{number}+"${{{number}}}"}}'
            return f"'{word}{inner}" if inner in ("'", "$'") else word
        for part in (
            [")", ")"] if token == "))" and inner != "$((" else ["'" if (token, inner) == ("\\'", "'") else token]
        ):
            if part == _CLOSES.get(within[-1]) or (part, within[-1]) == ("$'", "'"):
                within.pop()
            elif part in _OPENS.get(within[-1], _CLOSES):
                within.append(part)
        return token

    return [*SHELL, _TOKEN.sub(fill, template), "sh", *values.values()]
