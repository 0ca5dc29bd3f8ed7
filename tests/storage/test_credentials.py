"""Credentials reach only the origin that they were given for."""

import json

import pytest
from servers import UrlServer, serving
from support import INLINE, captions, cli, members_of, tar_bytes

import shardmr as smr
from shardmr.storage.location import Location

SECRET = {"headers": {"Authorization": "Bearer s3cr3t", "X-Api-Key": "s3cr3t"}, "cookies": {"session": "s3cr3t"}}
FILES = {"/a.tar": tar_bytes(members_of(captions(range(2)))), "/t.csv": b"key,note\ns00000,x\ns00001,y\n"}


@pytest.fixture
def servers():
    with serving(UrlServer(dict(FILES))) as ours, serving(UrlServer(dict(FILES))) as other:
        yield ours, other
        assert ours.headers["/a.tar"]["X-Api-Key"] == "s3cr3t"
        assert not any("s3cr3t" in str(headers) for headers in other.headers.values())


CALLS = {
    "join": lambda data, url, folder: data.join(f"{url}/t.csv").count(),
    "with_columns": lambda data, url, folder: len(data.with_columns(f"{url}/t.csv").to_table()["note"]),
    "against": lambda data, url, folder: 2 + data.distinct_near("txt", against=f"{url}/a.tar").count(),
    "a piece of a split": lambda data, url, folder: data.split(1)[0].join(f"{url}/t.csv").count(),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_second_location_gets_the_options_only_at_the_same_origin(servers, tmp_path, call, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    data = smr.read(f"{servers[0].url}/a.tar", storage_options=SECRET)
    for server in servers:
        assert CALLS[call](data, server.url, tmp_path) == 2 and server.requests
    assert all("s3cr3t" in str(headers) for headers in servers[0].headers.values())


@pytest.mark.parametrize(
    ("first", "options", "second", "is_lent"),
    [
        ("https://host/a", {}, "https://HOST:443/b", True),
        ("https://host/a", {}, "http://host/b", False),
        ("https://host/a", {}, "https://host@other/b", False),
        ("webdavs://host/a", {}, "webdavs://other/b", False),
        ("webdav://a/b", {"base_url": "https://host"}, "webdav://c/d", True),
        ("s3://a/b", {}, "s3a://c/d", True),
        ("s3://a/b", {}, "gs://a/b", False),
        ("az://a/b", {"account_name": "ours"}, "abfs://c@ours.dfs.core.windows.net/d", True),
        ("az://a/b", {"account_name": "ours"}, "abfs://c@theirs.dfs.core.windows.net/d", False),
        ("sftp://host/a", {}, "sftp://other/a", False),
    ],
)
def test_what_counts_as_one_origin(first, options, second, is_lent):
    lent = Location.of(first, {**options, "token": "s3cr3t"}).lent_options
    assert ("token" in Location.of(second, lent).options) == is_lent


def test_an_output_or_a_scratch_folder_on_another_server_gets_no_login(tmp_path, webdav):
    (tmp_path / "a.tar").write_bytes(FILES["/a.tar"])
    data = smr.read(f"webdav://{webdav}/a.tar", storage_options={"auth": ("reader", "open-sesame")})
    assert data.write(f"webdav://{webdav}/out/", **INLINE).written == 2
    elsewhere = f"webdav://{webdav.replace('127.0.0.1', 'localhost')}/other/"
    with pytest.raises(smr.ShardmrError, match="forbidden"):
        data.write(elsewhere, **INLINE)
    with pytest.raises(smr.ShardmrError, match="forbidden"):
        data.shuffle_all().write(f"webdav://{webdav}/shuffled/", scratch=elsewhere, **INLINE)


@pytest.mark.parametrize("options", [SECRET, {"client_kwargs": SECRET}])
def test_a_redirect_leaves_all_credentials_behind_and_a_netrc_does_not_replace_them(
    servers, tmp_path, monkeypatch, options
):
    ours, other = servers
    ours.replies["/a.tar"] = (302, {"Location": f"{other.url}/a.tar"}, b"")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password else\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert len(list(smr.read(f"{ours.url}/a.tar", storage_options=options))) == 2
    assert ours.headers["/a.tar"]["Authorization"] == "Bearer s3cr3t" and other.requests


def test_a_command_gives_its_options_to_its_input_or_asks_whose_they_are(servers, tmp_path):
    (shard, other_shard), table = (f"{server.url}/a.tar" for server in servers), f"{servers[1].url}/t.csv"
    flags = ["--storage-options", json.dumps(SECRET)]
    cli("join", shard, table, "--delimiter", ",", "-o", tmp_path / "out", "--client", "inline", *flags)
    assert "could be meant for" in cli("tsv", shard, other_shard, *flags, status=1).stderr
    servers[0].replies["/list"] = f"{shard}\n{other_shard}".encode()
    cli("cat", "-T", f"{servers[0].url}/list", "-c", 2, "-o", tmp_path / "a.tar", *flags)
    by_origin = json.dumps({servers[0].url: SECRET})
    assert len(cli("tsv", shard, other_shard, "--storage-options", by_origin).stdout.splitlines()) == 5
