import re

import torch
from servers import UrlServer, serving
from support import encoded, photo, recipe


class Tiny(torch.nn.Module):
    def forward(self, pixels):
        coarse = torch.nn.functional.adaptive_avg_pool2d(pixels, 6).flatten(1)
        return torch.stack([coarse, coarse, -coarse], 1)


def test_urls_become_a_training_split_without_a_second_copy_of_any_image(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(Tiny(), (torch.ones(2, 3, 224, 224),), dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    replies = {f"/{n}": encoded(photo(150, 200, n % 40), quality=60 + n // 2) for n in range(50)}
    with serving(UrlServer({**replies, "/50": encoded(photo(20, 20))})) as server:
        (tmp_path / "a.csv").write_text("url,cls\n" + "".join(f"{server.url}/{n},{n % 2}\n" for n in range(53)))
        flags = ["--model", tmp_path / "m.pt2", "--allow-private", "--samples-per-shard", 20, "--batch", 2]
        said = recipe("curate.py", tmp_path / "a.csv", "-o", tmp_path / "out", *flags)
    assert all(text in said for text in ("too_small (1)", "HTTP 404 (2)", "40 are distinct", "epoch 1"))
    assert sum(map(int, re.search(r"(\d+) to train on, (\d+) held", said).groups())) == 12
    holders = [file for file in (tmp_path / "out").rglob("*") if file.is_file() and b"JFIF" in file.read_bytes()]
    assert {file.parent.name for file in holders} == {"raw"} and len(holders) == 3
