"""The shared cache on a real S3 server, which also dies, hangs and refuses."""

import json
import signal
import uuid

import pytest

from support.models import STEPS, assert_like_clean_build, files, layers
from support.s3_server import BUCKET, HOST, KEY, READER, SECRET, Relay, S3Remote, S3Server
from test_remote import (
    CALIBRATED,
    EVERY_KIND,
    AnyRemote,
    assert_same_outputs,
    blobs_of,
    checkout,
    shelf,
    warnings,
    without_remote,
)

pytestmark = pytest.mark.integration

# A command's file is one object, so that a transfer can be cut in its middle.
LARGE = """
models.model = "model.onnx"
files."large.bin" = "step://export/large.bin"
steps.export = { op = "command", run = ["truncate", "--size=20M", "large.bin"], outputs = ["large.bin"] }
steps.q4 = { op = "nbits", output = "q4.onnx" }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def relay(server):
    server.ensure_running()
    with Relay(server) as relay:
        yield relay


@pytest.fixture
def remote(server, relay):
    return S3Remote(server, f"team/{uuid.uuid4().hex}", relay.port)


def assert_builds_alone(project, *arguments, cause=""):
    build = project.build(*arguments)
    written = b"".join([*files(project.out).values(), *files(project.cache).values()]).decode("latin-1")
    for secret in [KEY, project.env["AWS_SECRET_ACCESS_KEY"], project.env.get("AWS_SESSION_TOKEN", SECRET)]:
        assert secret not in build.stderr + json.dumps(build.report) + written
    assert_like_clean_build(without_remote(project), *arguments)
    project.run("cache", "verify")
    assert ["remote" in warning and cause in warning for warning in warnings(build)] == [True], build.stderr
    return build


class TestS3(AnyRemote):
    pass


def test_the_server_is_on_loopback_only(server, relay):
    assert server.listeners() == {HOST}


def test_blobs_are_whole_before_their_record_goes_up(tmp_path, remote, relay):
    present = {}

    def look(method, target):
        if method == "PUT" and "/blobs/" not in target:
            present[target.split(f"{remote.prefix}/")[1]] = remote.names()

    relay.on_request = look
    checkout(tmp_path, remote, EVERY_KIND).build()
    assert len(shelf(remote, "actions")) >= 4
    for record in shelf(remote, "actions"):
        assert set() < blobs_of(remote, record) <= present[record]
    assert sum("partNumber=" in target for _, target in relay.requests) >= 3


def test_nothing_moves_twice(tmp_path, remote, relay):
    first, second = checkout(tmp_path / "first", remote), checkout(tmp_path / "second", remote)
    first.build()
    relay.requests.clear()
    second.build()
    downloads = [target for method, target in relay.requests if method == "GET"]
    assert downloads and len(downloads) == len(set(downloads))
    assert {method for method, _ in relay.requests} <= {"GET", "HEAD"}
    relay.requests.clear()
    second.build()
    assert {method for method, _ in relay.requests} <= {"HEAD"}


def test_a_reader_sends_no_write(tmp_path, remote, relay):
    assert checkout(tmp_path, remote).build(env={"QBUILD_REMOTE_READ_ONLY": "1"}).built == STEPS
    assert {method for method, _ in relay.requests} - {"HEAD"} == {"GET"}


def test_offline_sends_nothing(tmp_path, remote, relay):
    assert checkout(tmp_path, remote).build("--offline").built == STEPS
    assert relay.requests == []


def test_prefixes_are_separate_caches(tmp_path, remote):
    checkout(tmp_path / "first", remote).build()
    assert checkout(tmp_path / "second", remote).build("--remote", f"{remote.address}/").built == set()
    assert checkout(tmp_path / "third", remote).build("--remote", f"{remote.address}-2").built == STEPS


@pytest.mark.parametrize(
    "wrong", [{"AWS_SECRET_ACCESS_KEY": "a0wrong0secret"}, {"AWS_SESSION_TOKEN": "a0token0of0no0session"}]
)
def test_wrong_credentials_are_a_warning_that_does_not_show_them(tmp_path, remote, wrong):
    project = checkout(tmp_path, remote)
    project.env |= wrong
    assert assert_builds_alone(project, "--manifest", cause="AWS_").built == STEPS
    assert remote.names() == set()


@pytest.mark.parametrize("size", ["7M", "20M"], ids=["whole", "in-parts"])
def test_a_refusal_of_a_large_upload_is_heard(tmp_path, server, remote, size):
    # The server hangs up without reading the upload. The relay would soften that.
    direct = S3Remote(server, remote.prefix, server.port)
    project = checkout(tmp_path, direct, LARGE.replace("20M", size))
    project.env["AWS_ACCESS_KEY_ID"] = READER
    assert_builds_alone(project, cause="AccessDenied")


def test_a_good_build_keeps_its_keys_out_of_what_it_writes(tmp_path, remote):
    project = checkout(tmp_path, remote)
    done = project.run("recipe.toml", "--json", "--explain", "--manifest", "--report", "report.json")
    written = [*files(project.folder).values(), *map(remote.read, remote.names())]
    text = done.stdout + done.stderr + b"".join(written).decode("latin-1")
    assert remote.names() and KEY not in text and SECRET not in text


@pytest.mark.parametrize("arguments", [[], ["--remote-read-only"]], ids=["writer", "reader"])
def test_a_missing_bucket_is_a_warning(tmp_path, remote, arguments):
    project = checkout(tmp_path, remote)
    project.env["QBUILD_REMOTE"] = "s3://absent/qbuild"
    assert_builds_alone(project, *arguments, cause="NoSuchBucket")


def test_keys_in_the_address_are_refused_and_not_shown(tmp_path, remote, relay):
    done = checkout(tmp_path, remote).run("recipe.toml", "--remote", f"s3://{KEY}:{SECRET}@{BUCKET}/x", status=2)
    assert "AWS_SECRET_ACCESS_KEY" in done.stderr and SECRET not in done.stdout + done.stderr
    assert relay.requests == []


@pytest.mark.parametrize(("direction", "limit"), [("up", 0), ("up", 10 << 20), ("down", 10 << 20)])
def test_a_server_that_hangs_is_given_up(tmp_path, server, remote, relay, direction, limit):
    if direction == "down":
        checkout(tmp_path / "first", remote, LARGE).build()
    relay.after(direction, limit, lambda: server.process.send_signal(signal.SIGSTOP))
    try:
        assert_builds_alone(checkout(tmp_path / "second", remote, LARGE), "--remote-timeout=1s", cause="timeout")
    finally:
        relay.on_bytes = lambda *_: None
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_large_transfer_goes_on_after_its_connection_is_cut(tmp_path, remote, relay, direction):
    cuts = []

    def cut():
        if len(cuts) < 4:
            cuts.append(direction)
            raise ConnectionResetError

    relay.after(direction, 10 << 20, cut)
    first, second = (checkout(tmp_path / name, remote, LARGE) for name in ["first", "second"])
    assert warnings(first.build()) == []
    build = second.build()
    assert (build.built, warnings(build), len(cuts)) == (set(), [], 4)
    assert_same_outputs(first, second)


def test_the_server_dies_in_an_upload_and_a_later_build_completes_it(tmp_path, server, remote, relay):
    first, second = (checkout(tmp_path / name, remote, LARGE) for name in ["first", "second"])
    relay.after("up", 10 << 20, server.kill)
    assert_builds_alone(first)
    assert server.process.returncode == -signal.SIGKILL
    relay.on_bytes = lambda *_: None
    server.ensure_running()
    assert all(blobs_of(remote, record) <= remote.names() for record in shelf(remote, "actions"))
    assert first.build("--remote", remote.address).built == set()
    build = second.build()
    assert (build.built, warnings(build)) == (set(), [])
    assert_same_outputs(first, second)


def test_the_server_dies_in_a_download(tmp_path, server, remote, relay):
    checkout(tmp_path / "first", remote, LARGE).build()
    relay.after("down", 10 << 20, server.kill)
    assert ":export" in assert_builds_alone(checkout(tmp_path / "second", remote, LARGE)).built
    assert server.process.returncode == -signal.SIGKILL


def test_the_server_dies_among_the_weights(tmp_path, server, remote, relay):
    first, second = (checkout(tmp_path / name, remote, CALIBRATED) for name in ["first", "second"])
    for project in (first, second):
        project.save(layers(count=12))
    first.build()
    relay.after("down", 200_000, server.kill)
    assert assert_builds_alone(second).built
    assert server.process.returncode == -signal.SIGKILL
