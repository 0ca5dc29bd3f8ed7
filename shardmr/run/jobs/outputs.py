"""Name a job's outputs, and refuse names that would destroy something."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.run.jobs.sinks import Sink
from shardmr.sources.base import Part
from shardmr.sources.tables import check_not_a_table
from shardmr.storage import patterns
from shardmr.storage.catalog import Names, locate
from shardmr.storage.job_files import Folder, JobFiles
from shardmr.storage.location import Location


class Target:
    """What `out` means: a folder, a numbered pattern, or one name for each input."""

    def __init__(self, out: Names, options: Mapping[str, Any] | None, sink: Sink) -> None:
        self.sink = sink
        self.folder: Location | None = None
        self.pattern: Location | None = None
        self.names: list[Location] = []
        self.first_number = 0
        if not isinstance(out, str | os.PathLike):
            self.names = [location for location, _ in locate(out, options)]
            for location in self.names:
                check_not_a_table(location, sink.suffix)
                _check_extension(location, sink)
            return
        location = Location.of(out, options)
        is_folder = os.fspath(out).endswith("/") or (location.is_local and os.path.isdir(location.url))
        if not is_folder:
            check_not_a_table(location, sink.suffix)
        if patterns.is_numbered(location.url) and not is_folder:
            self.pattern = location
        elif is_folder:
            self.folder = location
        elif len(names := patterns.expand(location.url)) > 1 or sink.is_file(location.name) or location.is_stream:
            self.names = [Location(name, location.options) for name in names]
        else:
            self.folder = location
        if not self.folder:
            _check_extension(location, sink)

    def __str__(self) -> str:
        return str(self.folder or self.pattern or self.names)

    def first_folder(self) -> Location:
        if self.pattern:
            return Location(patterns.numbered(self.pattern.url, 0), self.pattern.options).parent
        if not (self.folder or self.names):
            raise UsageError("The list of outputs is empty. Give a folder, or a pattern such as out-%06d.tar.")
        return self.folder or self.names[0].parent

    def could_name(self, shard: Location) -> bool:
        if self.pattern:
            return patterns.matches_numbered(self.pattern.url, shard.url)
        return shard.parent == self.folder or shard in self.names

    def own(self, folder: Folder) -> set[str]:
        """The files in a source folder that an earlier run to this target wrote."""
        listed = set(self.names)

        def is_own(name: str, source: str) -> bool:
            if self.pattern:
                return patterns.matches_numbered(self.pattern.url, (folder.location / name).url)
            return folder.location / name in listed or (folder.location == self.folder and "/" not in source)

        pairs = (pair for job in folder.jobs for pair in zip(job.header.outputs, job.header.inputs, strict=True))
        found = {name for name, source in pairs if is_own(name, source)}
        if JobFiles.of_first_half(folder.location, str(self)) in folder.first_halves:  # it has named no output yet
            first = patterns.numbered(self.pattern.name if self.pattern else "shard-%06d.tar", 0)
            found |= {first} - folder.files.keys()
        return found

    def check_apart(self, parts: Sequence[Part], outputs: Iterable[Location]) -> None:
        """Refuse outputs that would overwrite the inputs of an exchange."""
        check = _Check()
        for part in parts:
            check.add_input(part)
        for output in outputs:
            check.add_output(output.parent, output.name)
        check.finish()

    def names_for(self, inputs: Sequence[str]) -> list[str]:
        """In a folder, or by a pattern from 0 on."""
        if self.pattern:
            return [patterns.numbered(self.pattern.name, number) for number in range(len(inputs))]
        return list(map(self._name_for, inputs))

    def _name_for(self, input: str) -> str:
        return input if input.endswith(self.sink.suffix) else input.rpartition(".")[0] + self.sink.suffix

    def outputs(self, parts: Sequence[Part]) -> Iterator[tuple[Part, Location, str]]:
        """Each part with the folder and the name of its output. They are known to be safe only after the last."""
        if self.folder and self.folder.is_local and os.path.isfile(self.folder.url):
            raise UsageError(f"The output {self.folder} is a file, not a folder. Name a folder or a pattern.")
        if not (self.folder or self.pattern or len(self.names) == len(parts)):
            raise UsageError(
                f"There are {len(parts):,} input shards and {len(self.names):,} output names, and a job makes one "
                "output of each input. Give a folder, or a pattern such as out-%06d.tar."
            )
        check, one_of = _Check(), functools.cache(lambda folder: folder)
        for number, part in enumerate(parts):
            if self.folder:
                folder, name = self.folder, self._name_for(part.name)
            else:
                output = self._numbered(number) if self.pattern else self.names[number]
                _check_store(output)
                folder, name = one_of(output.parent), output.name
            check.add_input(part)
            if (other := check.add_output(folder, name, number)) != number:
                raise UsageError(
                    f"The outputs of {parts[other].label} and {part.label} collide: both would be {folder / name}. "
                    "Number the outputs, with a pattern such as out-%06d.tar."
                )
            yield part, folder, name
        check.finish()

    def _numbered(self, number: int) -> Location:
        assert self.pattern
        return Location(patterns.numbered(self.pattern.url, self.first_number + number), self.pattern.options)


def _check_extension(output: Location, sink: Sink) -> None:
    """A program that trusts such a name would take the headers for data."""
    is_named = re.search(r"\.[a-z][a-z\d]*$", output.name, re.IGNORECASE) and not output.is_stream
    if is_named and not sink.is_file(output.name):
        raise UsageError(
            f"{output} would be a {sink.suffix} file under another name. End the name in {sink.suffix}."
            + " For token ids, use write_tokens." * output.name.endswith(".bin")
        )


def _check_store(output: Location) -> None:
    if output.is_stream or output.protocol in ("http", "https"):
        raise UsageError(
            f"A job cannot write to {output}: it needs a folder for its commit records. Use a local folder, an "
            "object store or webdav://; for a single stream, use TarWriter."
        )


class _Check:
    """Finds outputs that are the same file as an input or as each other, also by way of a link."""

    def __init__(self) -> None:
        self._inputs, self._outputs = defaultdict[str, set[str]](set), defaultdict[str, dict[str, int]](dict)
        self._real, self._links = functools.cache(os.path.realpath), functools.cache(_links_in)

    def add_input(self, part: Part) -> None:
        for location in part.locations():
            folder, name = self._identity(*(location.url if location.is_local else location.label).rpartition("/")[::2])
            self._inputs[folder].add(name)

    def add_output(self, folder: Location, name: str, number: int = 0) -> int:
        """Returns the number of the first that was this file."""
        if not folder.is_local:
            _check_store(folder / name)
        real, name = self._identity(folder.url if folder.is_local else folder.label, name)
        return self._outputs[real].setdefault(name, number)

    def finish(self) -> None:
        for folder, names in self._outputs.items():
            if both := names.keys() & self._inputs.get(folder, ()):
                raise UsageError(
                    f"The output {folder.rstrip('/')}/{min(both)} is the same file as an input, and would overwrite it. "
                    "Write elsewhere."
                )

    def _identity(self, folder: str, name: str) -> tuple[str, str]:
        if folder and folder[0] != "/":
            return folder, name
        is_link = name in self._links(folder := folder or "/")
        return os.path.split(os.path.realpath(f"{folder}/{name}")) if is_link else (self._real(folder), name)


def _links_in(folder: str) -> set[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return {entry.name for entry in entries if entry.is_symlink()}
    return set()
