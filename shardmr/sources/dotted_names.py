"""Whether a loose file such as `a.seg.png` is a field of the sample `a`, or a sample of its own, as `v1.2.jpg` is."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from shardmr.common.errors import UsageError
from shardmr.formats.names import split_path
from shardmr.storage.location import Location

Names = Mapping[str, tuple[str, str]]
"""Each path's stem and field."""


def split_at_first_dot(path: str) -> tuple[str, str]:
    stem, field = split_path(path)
    folder, slash, name = stem.rpartition("/")
    name, dot, middle = name.partition(".")
    return folder + slash + name, (middle.lower() + dot + field) if field else ""


def joining_dotted_fields(folder: Location, names: Names) -> dict[str, tuple[str, str]]:
    """The names, with those split one dot earlier that clearly are fields. Where that is unclear, it is an error.

    `a.seg.png` is a field beside `a.jpg`. Beside `a.png` or `a.rgb.png`, it is if other samples have a `seg` too.
    """
    fields, middles = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for stem, field in names.values():
        fields[stem].add(field)
    cuts = {stem: split_path(stem) for stem in fields if split_path(stem)[1]}
    for head, middle in cuts.values():
        middles[head].add(middle)
    uses = Counter(middle for head in middles if head in fields or len(middles[head]) > 1 for middle in middles[head])
    joined = dict(names)
    for path, (stem, field) in names.items():
        head, middle = cuts.get(stem, ("", ""))
        if not (field and middle and (head in fields or len(middles[head]) > 1)):
            continue
        is_word, recurs = middle[0].isalpha(), uses[middle] > 1
        if is_word and (recurs or (head in fields and field not in fields[head])):
            joined[path] = head, f"{middle}.{field}"
        elif (head in fields and recurs) or (
            is_word and len(cuts) == len(fields) == len(middles[head]) and middle.isalpha()
        ):
            raise UsageError(
                f'{folder / path} could be a sample, or the field "{middle}.{field}" of the sample "{head}". Pass '
                "dotted_fields=False (--no-dotted-fields) for the first, or dotted_fields=True (--dotted-fields)."
            )
    return joined
