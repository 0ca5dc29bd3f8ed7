"""A rank keeps to its own GPU. Stand-ins for `torch.cuda` note which are selected, and the device "meta" is moved to."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from support import encoded, photo
from torch.nn.utils.rnn import pack_sequence

import shardmr as smr
from shardmr.loader.device.ops import decode_ordinary


class FourGpus(threading.local):
    """As in CUDA, each thread starts on GPU 0."""

    index = 0

    def __init__(self, touched, streams):
        self.touched, self.streams = touched, streams

    def _get_device_index(self, device, *_, **__):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.index if index is None else index

    def current_device(self):
        return self.index

    def set_device(self, device):
        self.index = self._get_device_index(device)
        self.touched.add(self.index)

    @contextmanager
    def device(self, device):
        before = self.index
        self.set_device(device)
        yield
        self.index = before

    def current_stream(self, device=None):
        return mock.Mock(device=torch.device("cuda", self._get_device_index(device)))

    def set_stream(self, stream):
        self.set_device(stream.device)

    def Stream(self, device):
        self.streams.append(self.current_stream(device))
        return self.streams[-1]


@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_cuda_means_the_gpu_that_is_current_when_the_loop_starts(kind):
    gpus = FourGpus(touched := set(), streams := [])
    names = "_get_device_index current_device set_device device current_stream set_stream Stream"
    stand_ins = {name: getattr(gpus, name) for name in names.split()}
    with mock.patch.multiple(torch.cuda, device_count=lambda: 4, Event=mock.Mock, **stand_ins):
        feed = getattr(smr.from_items([{"txt": "a"}] * 8), kind)(4, device="cuda", workers=1)
        gpus.set_device(3)
        with feed:
            assert [next(iter(feed))["txt"] for _ in range(3)] == [["a"] * 4] * 3
    assert touched == {3} and len(streams) == 1


def test_the_stream_is_drained_before_nvjpeg_writes(monkeypatch):
    calls = mock.Mock(**{"decode_jpeg.return_value": ["pixels"]})
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", calls)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: calls)
    assert decode_ordinary([encoded(photo())], torch.device("cuda", 3)) == {0: "pixels"}
    assert [call[0] for call in calls.method_calls] == ["synchronize", "decode_jpeg"]


@dataclass(frozen=True)
class Batch:
    rows: list


class Graph:
    def to(self, device):
        return f"on {device}"


def test_a_batch_of_the_users_own_moves_as_its_parts_would():
    def collate(samples):
        rows = [torch.tensor(sample["ids.npy"]) for sample in samples]
        return pack_sequence(rows, enforce_sorted=False), Batch([rows[0], np.ones(2)]), {"graph": Graph()}

    data = smr.from_items([{"ids.npy": np.arange(n)} for n in range(1, 9)])
    packed, own, others = next(iter(data.loader(4, collate=collate, device="meta", workers=0)))
    assert [part.device.type for part in (*packed, *own.rows)] == ["meta", "cpu", "meta", "meta", "meta", "meta"]
    assert others == {"graph": "on meta"}
