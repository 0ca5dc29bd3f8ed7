"""The methods of `Dataset` that change samples one by one."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from shardmr.common.arguments import Fields, checked_count, checked_fields
from shardmr.common.errors import UsageError
from shardmr.common.other_apis import explains_keywords
from shardmr.dataset.base import DatasetBase, parallel_of
from shardmr.formats.codecs.registry import check_decoder
from shardmr.ops.media import ASYNC_CALLS, map_op
from shardmr.ops.per_sample import (
    Decode,
    Filter,
    FlatMap,
    MapBatches,
    MapTuple,
    RandomMap,
    Rename,
    Select,
    ToTuple,
    is_async,
)
from shardmr.run.tasks.options import Options
from shardmr.storage.commits import FILTERED_BY

if TYPE_CHECKING:
    from typing_extensions import Self


class PerSampleMethods(DatasetBase):
    @explains_keywords
    def decode(
        self,
        kind: str = "rgb8",
        only: Fields | None = None,
        allow_pickle: bool = False,
        *,
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
    ) -> Self:
        """Turn fields that are still bytes into values, by their extensions.

        `kind` names the form of images, also of those that an image op made. `only` names the fields or extensions to
        decode. `codecs` gives your own decoders, by extension; each takes bytes.

            dataset.decode("pil", only="jpg cls flac", codecs={"flac": my_decoder})
        """
        for given in (kind, *filter(callable, (only, allow_pickle))):
            check_decoder(given)
        if not isinstance(codecs := codecs or {}, Mapping) or not all(
            isinstance(n, str) and callable(f) for n, f in codecs.items()
        ):
            raise UsageError('codecs takes a function of bytes for each extension, as in {"flac": my_decoder}.')
        names = None if only is None else tuple(name for names in checked_fields([only]) for name in names.split(";"))
        own = tuple((name.lower().lstrip("."), fn) for name, fn in codecs.items())
        return self._then(Decode(kind, names, allow_pickle, own))

    @explains_keywords
    def map(
        self,
        fn: Callable[..., Any],
        num_parallel_calls: int | None = None,
        *,
        processes: bool = False,
        ordered: bool = True,
        init_kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Self:
        """Replace each sample with `fn(sample)`. A dict without a `__key__` gets the sample's.

        A class with callable instances is constructed once a process, with `init_kwargs`. In a loop, and in each
        task of a job, `num_parallel_calls` (or `AUTOTUNE`) run at once: on threads, or with `processes` in children.
        With `ordered=False`, a loop gets results as they finish. A loader has `workers` for that.

        An `async def` has `num_parallel_calls` in flight, or 64, in each task, loop or worker of a loader. A call that takes
        more than `timeout` seconds fails its sample.

            dataset.map(lambda sample: {**sample, "txt": sample["txt"].upper()})
        """
        calls = ASYNC_CALLS if num_parallel_calls is None and is_async(fn) else num_parallel_calls
        return self._then(map_op(fn, init_kwargs, parallel_of(calls, processes, ordered), timeout))

    def random_map(
        self, fn: Callable[..., Any], *, seed: int = 0, init_kwargs: Mapping[str, Any] | None = None
    ) -> Self:
        """Replace each sample with `fn(sample, rng)`.

        `rng` is a NumPy generator that depends on the seed, the epoch and the sample, and not on who runs it.
        """
        return self._then(RandomMap(fn, init_kwargs, seed))

    @explains_keywords
    def filter(
        self, fn: Callable[..., Any], *, init_kwargs: Mapping[str, Any] | None = None, name: str | None = None
    ) -> Self:
        """Keep the samples for which `fn(sample)` is true. A job counts the others as filtered.

        With a `name`, it also counts them under that, in `report.filtered_by`.
        """
        if name is not None and not (isinstance(name, str) and name):
            raise UsageError(f'name={name!r} must be text, such as "too_short".')
        return self._then(Filter(fn, init_kwargs, name and FILTERED_BY + name))

    def flat_map(self, fn: Callable[..., Any], *, init_kwargs: Mapping[str, Any] | None = None) -> Self:
        """Replace each sample with those that `fn(sample)` returns or yields. Keys default to `KEY_0`, `KEY_1`..."""
        return self._then(FlatMap(fn, init_kwargs))

    def map_batches(
        self,
        fn: Callable[..., Any],
        batch_size: int,
        gpus: float = 0,
        *,
        across_shards: bool = False,
        format: Literal["numpy", "torch", "list"] = "numpy",
        init_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Call `fn` on batches of `batch_size` samples, by default of one shard. The last of a shard may be smaller.

        A batch is collated as a loader's is, or with `format="list"` is a list of samples. `fn` returns either form.
        With `gpus`, a whole number or a fraction of one, a job loads it on the workers that have Dask's `GPU` resource,
        and the others send it their batches. `across_shards=True` fills those batches from several shards.

            dataset.decode().map_batches(lambda batch: {**batch, "cls": batch["cls"] + 1}, 64)
        """
        if format not in ("numpy", "torch", "list"):
            raise UsageError(f'format={format!r} must be "numpy", "torch" or "list".')
        is_number = isinstance(gpus, numbers.Real) and not isinstance(gpus, bool)
        if not (is_number and (0.01 <= gpus < 1 or (gpus >= 0 and gpus % 1 == 0))):
            raise UsageError(f"gpus={gpus!r} must be a whole number, 0 or more, or a fraction from 0.01 to 1.")
        if not isinstance(across_shards, bool):
            raise UsageError(f"across_shards={across_shards!r} must be True or False.")
        size = checked_count("batch_size", batch_size)
        return self._then(MapBatches(fn, init_kwargs, size, format, float(gpus), across_shards))

    def shell(
        self,
        command: str,
        num_parallel_calls: int | None = None,
        *,
        base: str = "sample",
        subdirs: bool = False,
        on_error: Literal["abort", "skip", "ignore"] = "abort",
        timeout: float | None = None,
        ordered: bool = True,
    ) -> Self:
        """Run a shell command on each sample, in a folder that holds `sample.__key__` and a `sample.FIELD` a field.

        The `sample.*` files that it leaves are the result, or with `subdirs` those of each subfolder. The exit status 77
        drops the sample. Any other but 0 fails it, unless `on_error` says to drop it with a warning, or to ignore that.

            dataset.shell("tesseract sample.png sample").write("ocr/", timeout=60, max_failures=10)
        """
        if not (isinstance(command, str) and command.strip()) or on_error not in ("abort", "skip", "ignore"):
            raise UsageError('shell takes a command as text, and on_error="abort", "skip" or "ignore".')
        if not base or "/" in base:
            raise UsageError(f"base={base!r} must be a plain name, such as sample.")
        from shardmr.ops.shell import Shell

        parallel = parallel_of(num_parallel_calls, False, ordered)
        return self._then(Shell(command, base, subdirs, on_error, Options(timeout=timeout).timeout, parallel))

    def fetch(
        self,
        url: str = "url",
        to: str = "jpg",
        *,
        concurrency: int = 64,
        timeout: float = 10,
        retries: int = 2,
        per_host: int = 64,
        max_bytes: float = 50e6,
        max_redirects: int = 5,
        checksum: str | None = None,
        headers: Mapping[str, Any] | None = None,
        honor_opt_outs: bool = True,
        robots: bool = False,
        proxy: str | Literal[False] | None = None,
        allow_private: bool = False,
    ) -> Self:
        """Download each sample's http or https URL into the field `to`. One that cannot be had is a failed sample.

        The samples keep their order and their other fields. It needs the `http` extra.

            shardmr.from_table("urls.parquet").fetch("url", to="jpg").write("raw/", max_failure_rate=0.4)

        Args:
            url: The field with the URL, or a column that `from_table(into=)` has gathered.
            concurrency: Requests at once, in each task.
            timeout: Seconds for one try, from DNS to the last byte.
            retries: Further tries after a timeout, a broken connection, or a status such as 429 or 503.
            per_host: Requests at once to one host, from each process.
            checksum: A field with the file's MD5, SHA-1, SHA-256 or SHA-512 in hex, to verify.
            headers: For every URL, or by origin, as in `{"https://host": {"Authorization": ...}}`. Credentials need
                their origin, unless all URLs have the same.
            honor_opt_outs: Fail a file whose `X-Robots-Tag` has noai, noimageai, noindex or noimageindex.
            robots: Leave out what each host's robots.txt forbids. A job counts that in `filtered_by`.
            proxy: Its URL. By default `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` decide; False is none.
            allow_private: Also fetch from private, loopback and link-local addresses. Only for a list that you trust.
        """
        from shardmr.ops.fetch.op import AllowedByRobots, Fetch

        fetched = self._then(Fetch.of(
            url, to, checksum, honor_opt_outs, robots, concurrency, timeout=timeout, retries=retries, per_host=per_host,
            max_bytes=max_bytes, max_redirects=max_redirects, headers=headers or {}, allow_private=bool(allow_private),
            proxy=proxy,
        ))  # fmt: skip
        return fetched._then(AllowedByRobots()) if robots else fetched

    def select(self, *fields: Fields) -> Self:
        """Keep only these fields, and the key. A missing one is an error; `;` gives alternatives.

        A pattern such as "*.jpg" keeps any number of fields.

            dataset.select("jpg;png cls")
        """
        return self._then(Select(checked_fields(fields)))

    @explains_keywords
    def rename(self, old_to_new: Mapping[str, str] | None = None, /, **new_from_old: str) -> Self:
        """Rename fields, given as `{"old": "new"}` or as `new="old"`; `;` gives alternatives for the old name.

        dataset.rename(jpg="jpg;jpeg")
        """
        return self._then(Rename((*((new, old) for old, new in (old_to_new or {}).items()), *new_from_old.items())))

    @explains_keywords
    def to_tuple(self, *fields: Fields) -> Self:
        """Turn each sample into a tuple of these fields; `;` gives alternatives.

        dataset.to_tuple("jpg;png cls")
        """
        return self._then(ToTuple(checked_fields(fields)))

    @explains_keywords
    def map_tuple(self, *fns: Callable[[Any], Any] | None) -> Self:
        """Apply one function to each slot of a tuple. `None` leaves its slot alone."""
        if not all(fn is None or callable(fn) for fn in fns):
            raise UsageError("map_tuple takes a function or None for each slot, as separate arguments.")
        return self._then(MapTuple(fns))

    def pack_sequences(
        self,
        field: Fields,
        length: int,
        split: bool | None = None,
        eos: float | Mapping[str, float] | None = None,
        pad: float | Mapping[str, float] = 0,
        *,
        keep: Fields | None = None,
        limits: Mapping[str, float] | None = None,
        positions: bool = False,
        too_long: Literal["error", "cut", "skip"] = "error",
    ) -> Self:
        """Replace the samples with rows of `length` items of their sequences. `field` may name several of equal length.

        A row's `segments.npy` numbers each item's sample from 1, and has 0 for padding. A loader draws the rows anew each
        epoch. With any of the last four arguments, a row's `__keys__` lists its samples.

            dataset.pack_sequences("ids.npy", 4096, eos=2).loader(8)

        Args:
            split: Whether a sample may go on in another row. By default it may, unless `keep`, `limits` or `too_long` is given.
            eos, pad: What ends each sample, and what fills a row. Each may be a dict by field.
            keep: Fields or patterns. Each field becomes a list with an entry for each of the row's samples, or None.
            limits: The most that a row may have of a column, a field or a path, as in `{"json.images": 18}`.
            positions: Add `positions.npy`, which counts each sample's items from 0.
            too_long: What becomes of a sample that fits no row. "cut" shortens its sequences.
        """
        from shardmr.ops.packing import Pack
        from shardmr.ops.sequences import ReadSequences

        pack = Pack.of(field, length, split, eos, pad, keep, limits, positions, too_long)
        has_idle = len(getattr(self._source, "names", ())) > len(self._source.branches) > 0
        return self._then(ReadSequences(pack, may_lack=has_idle))._then(pack)
