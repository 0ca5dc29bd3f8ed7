"""Text ops for `Dataset.map`. They need the `text` extra.

shardmr.from_table("corpus.jsonl").map(shardmr.text.Tokenize("openai-community/gpt2", field="text"))
"""

import dataclasses
import json
import os
import pickle
import re
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import xxhash
from isal import isal_zlib

from shardmr.common.errors import FieldError, UsageError, import_extra
from shardmr.common.threads import own_threads
from shardmr.formats import codecs
from shardmr.storage.location import Location
from shardmr.transform import Transform

__all__ = ["Tokenize"]

_loaded: dict[str, "_Encoder"] = {}
_loading = threading.Lock()


@dataclass(frozen=True, repr=False)
class Tokenize(Transform):
    """Add the token ids of the text in `field`, as an array of the smallest unsigned dtype that holds the vocabulary.

    `tokenizer` is a name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer from `tokenizers` or
    `transformers`. It travels with the job, so workers need no access to the Hub, and a rerun notices if it changes.
    """

    tokenizer: Any = dataclasses.field(default="openai-community/gpt2", compare=False)
    field: str = "txt"
    to: str = "ids.npy"
    _: KW_ONLY
    add_special_tokens: bool = True
    _digest: str = dataclasses.field(init=False, default="")
    _packed: bytes = dataclasses.field(init=False, default=b"", compare=False)
    _is_pickled: bool = dataclasses.field(init=False, default=False, compare=False)

    def __post_init__(self) -> None:
        is_named = isinstance(self.tokenizer, str | os.PathLike)
        label = os.fspath(self.tokenizer) if is_named else type(self.tokenizer).__name__
        import_extra("tokenizers", "text", "Tokenize")
        data = _file_of(label) if is_named else _serialised(self.tokenizer)
        if is_named and re.search(rb'"(truncation|padding)"\s*:\s*\{', data):
            data = _without_cutting(data)
        vars(self).update(_is_pickled=not is_named and not data.startswith(b"{"))
        vars(self).update(tokenizer=label, _digest=xxhash.xxh3_128_hexdigest(data), _packed=isal_zlib.compress(data, 1))

    def __repr__(self) -> str:
        return f"Tokenize({self.tokenizer!r})"

    def _seeded(self, sample: Any, seed: int) -> Any:
        return {**sample, self.to: self._encoder()([sample], self.field, self.add_special_tokens)[0]}

    def _of_batches(self) -> Callable[[list[Any]], list[Any]]:
        encode = self._encoder()

        def tokenize(samples: list[Any]) -> list[Any]:
            arrays = encode(samples, self.field, self.add_special_tokens)
            return [{**sample, self.to: ids} for sample, ids in zip(samples, arrays, strict=True)]

        return tokenize

    def _encoder(self) -> "_Encoder":
        with _loading:
            if self._digest not in _loaded:
                _loaded[self._digest] = _Encoder(isal_zlib.decompress(self._packed), self.tokenizer, self._is_pickled)
            return _loaded[self._digest]


class _Encoder:
    """A loaded tokenizer, of version 0 or 1 of the library."""

    def __init__(self, data: bytes, label: str, is_pickled: bool) -> None:
        import numpy as np

        library = import_extra("tokenizers", "text", "Tokenize")
        if (threads := own_threads()) and hasattr(library, "set_max_threads"):
            library.set_max_threads(threads)
        elif threads:
            os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
        try:
            tokenizer = pickle.loads(data) if is_pickled else library.Tokenizer.from_str(data.decode())
            self._pads = bool(getattr(tokenizer, "padding", True))
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # version 0 has no error class of its own
            raise UsageError(f"{label} is no tokenizer that the library can load: {error}") from None
        self._dtype = np.min_scalar_type(
            max([0, *self._tokenizer.get_vocab().values(), *self._tokenizer.encode("").ids])
        )

    def __call__(self, samples: list[Any], field: str, add_special_tokens: bool) -> list[Any]:
        import numpy as np

        texts = [
            text if type(text := type(sample) is dict and sample.get(field)) is str else _text_of(sample, field)
            for sample in samples
        ]
        if self._pads:  # a batch would be padded to its longest
            encodings = [self._tokenizer.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        else:
            encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
            encodings = encode(texts, add_special_tokens=add_special_tokens)
        if hasattr(encodings[0], "ids_dlpack"):
            return [np.from_dlpack(own.ids_dlpack).astype(self._dtype) for own in encodings]
        return [np.array(own.ids, self._dtype) for own in encodings]


def _text_of(sample: Any, field: str) -> str:
    value = sample[name := codecs.find_field(sample, field)]
    if isinstance(value, bytes):
        value = codecs.decode(
            name if codecs.is_plain(name) else "txt.gz" if name.endswith(".gz") else "txt", value, "raw", False
        )
    if not isinstance(value, str):
        raise FieldError(f'Field "{name}" holds a {type(value).__name__}, not text. Name the text with field=.')
    return str(value)


def _file_of(name: str) -> bytes:
    path = os.path.expanduser(name)
    if os.path.exists(path) or "://" in name or name.endswith(".json") or name.startswith((".", "/", "~")):
        return Location.of(f"{path}/tokenizer.json" if os.path.isdir(path) else path).read()
    hub = import_extra("huggingface_hub", "text", "A tokenizer from the Hub")
    repository, _, revision = name.partition("@")
    try:
        return Location(hub.hf_hub_download(repository, "tokenizer.json", revision=revision or None)).read()
    except Exception as error:
        raise UsageError(
            f"{name} is no file, and its tokenizer.json cannot be had from the Hub ({type(error).__name__}). Check the name, "
            "and for a gated model run `hf auth login`."
        ) from error


def _without_cutting(settings: str | bytes) -> bytes:
    """Many a tokenizer was saved after a call that cut or padded, and would go on doing so."""
    return json.dumps(json.loads(settings) | {"truncation": None, "padding": None}).encode()


def _serialised(tokenizer: Any) -> bytes:
    if hasattr(tokenizer, "backend_tokenizer"):  # it keeps the settings of its last call, which a plain call would undo
        return _without_cutting(tokenizer.backend_tokenizer.to_str())
    if hasattr(tokenizer, "to_str"):
        return tokenizer.to_str().encode()
    if type(tokenizer).__name__ == "CompiledTokenizer":
        return pickle.dumps(tokenizer)
    raise UsageError(
        f"Tokenize takes a name, a file, or a tokenizer from tokenizers or transformers, and got a {type(tokenizer).__name__}. "
        "Call any other in a function given to map."
    )
