import pytest
from support import captions, keys, make_shards, run_script

import shardmr as smr


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}])
def test_a_stock_dataloader_gets_each_sample_once_in_a_new_order(tmp_path, options):
    from torch.utils.data import DataLoader

    dataset = smr.WebDataset(make_shards(tmp_path, [10, 5, 15]), "cls txt", transforms=[abs, str.upper], shuffle=8)
    loader = DataLoader(dataset, batch_size=4, num_workers=2, **options)
    first, second = (
        [pair for labels, texts in loader for pair in zip(labels.tolist(), texts, strict=True)] for _ in "12"
    )
    assert sorted(first) == sorted(second) == [(n, f"CAPTION {n}") for n in range(30)]
    assert first != second


def test_it_is_an_iterable_dataset_even_if_torch_is_imported_later(tmp_path):
    make_shards(tmp_path / "in", [3])
    source = """
        dataset = smr.WebDataset("in")
        assert "torch" not in sys.modules
        import torch
        print([batch["cls"].tolist() for batch in torch.utils.data.DataLoader(dataset, batch_size=2)])
    """
    assert run_script(tmp_path, source)[0] == "[[0, 1], [2]]\n"


def test_to_torch_allows_filters_and_splits_shards_among_ranks(tmp_path):
    dataset = smr.read(make_shards(tmp_path, [4, 4, 4])).filter(lambda sample: int(sample["cls"]) % 2)
    seen = [key for rank in range(2) for key in keys(dataset.to_torch(rank=rank, world_size=2))]
    assert sorted(seen) == keys(captions(range(1, 12, 2)))
