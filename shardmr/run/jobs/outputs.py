"""Name a job's outputs, and refuse names that would destroy something."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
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

    def check_apart(self, parts: Sequence[Part], outputs: Sequence[Location]) -> None:
        """Refuse outputs that would overwrite the inputs of an exchange."""
        _check(parts, outputs, paired=False)

    def names_for(self, inputs: Sequence[str]) -> list[str]:
        """In a folder, or by a pattern from 0 on."""
        if self.pattern:
            return [patterns.numbered(self.pattern.name, number) for number in range(len(inputs))]
        return [name.rpartition(".")[0] + self.sink.suffix for name in inputs]

    def outputs(self, parts: Sequence[Part]) -> list[Location]:
        if self.folder:
            if self.folder.is_local and os.path.isfile(self.folder.url):
                raise UsageError(f"The output {self.folder} is a file, not a folder. Name a folder or a pattern.")
            outputs = [self.folder / name for name in self.names_for([part.name for part in parts])]
        elif self.pattern:
            numbers = range(self.first_number, self.first_number + len(parts))
            outputs = [Location(patterns.numbered(self.pattern.url, n), self.pattern.options) for n in numbers]
        elif len(self.names) == len(parts):
            outputs = self.names
        else:
            raise UsageError(
                f"There are {len(parts):,} input shards and {len(self.names):,} output names, and a job makes one "
                "output of each input. Give a folder, or a pattern such as out-%06d.tar."
            )
        _check(parts, outputs)
        return outputs


def _check_extension(output: Location, sink: Sink) -> None:
    """A program that trusts such a name would take the headers for data."""
    is_named = re.search(r"\.[a-z][a-z\d]*$", output.name, re.IGNORECASE) and not output.is_stream
    if is_named and not sink.is_file(output.name):
        raise UsageError(
            f"{output} would be a {sink.suffix} file under another name. End the name in {sink.suffix}."
            + " For token ids, use write_tokens." * output.name.endswith(".bin")
        )


def _check(parts: Sequence[Part], outputs: Sequence[Location], paired: bool = True) -> None:
    real_folder = functools.cache(os.path.realpath)

    @functools.cache
    def links(folder: str) -> set[str]:
        with suppress(OSError), os.scandir(folder or "/") as entries:
            return {entry.name for entry in entries if entry.is_symlink()}
        return set()

    def identity(location: Location) -> str:
        if not location.is_local:
            return location.label
        folder, _, name = location.url.rpartition("/")
        return os.path.realpath(location.url) if name in links(folder) else f"{real_folder(folder or '/')}/{name}"

    inputs = {identity(location) for part in parts for location in part.locations()}
    sources: dict[str, Part] = {}
    for at, output in enumerate(outputs):
        part = parts[at if paired else 0]
        if output.is_stream or output.protocol in ("http", "https"):
            raise UsageError(
                f"A job cannot write to {output}: it needs a folder for its commit records. Use a local folder, an "
                "object store or webdav://; for a single stream, use TarWriter."
            )
        name = identity(output)
        if name in inputs:
            raise UsageError(
                f"The output {output} is the same file as an input, and would overwrite it. Write elsewhere."
            )
        if paired and sources.setdefault(name, part) is not part:
            raise UsageError(
                f"The outputs of {sources[name].label} and {part.label} collide: both would be {output}. "
                "Number the outputs, with a pattern such as out-%06d.tar."
            )
