"""Downloads that are cut short, damaged or put off."""

import email.utils
import hashlib
import os
import random
import time

import pytest

from support.git import pins
from support.hub_server import LARGE_BYTES, cached_repository, use_files
from support.tracer import run_traced

CONTENT = random.Random(0).randbytes(LARGE_BYTES)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def hub(project, hub):
    use_files(project, hub, {"large.bin": CONTENT})
    return hub


def leave_partial(project, content, etag=SHA256):
    path = cached_repository(project) / f"blobs/{etag}.incomplete"
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    return path


def assert_downloads(project, content=CONTENT):
    build = project.build()
    assert (project.out / "large.bin").read_bytes() == content
    assert pins(project, "hub")[0]["sha256"] == {"large.bin": hashlib.sha256(content).hexdigest()}
    return build


def test_download_goes_on_however_often_it_is_cut(project, hub):
    hub.faults = ["short"] * 5
    assert_downloads(project)
    assert hub.ranges() == [None, *(f"bytes={start}-" for start in range(100, 600, 100))]


def test_next_run_goes_on(project, hub):
    hub.faults = ["short", 403]
    project.build(status=1)
    hub.requests.clear()
    assert_downloads(project)
    assert hub.ranges() == ["bytes=100-"]
    assert os.listdir(cached_repository(project) / "blobs") == [SHA256]


def test_server_that_ignores_ranges(project, hub):
    hub.faults, hub.honours_ranges = ["short"], False
    assert_downloads(project)
    assert hub.ranges() == [None, "bytes=100-"]


@pytest.mark.parametrize("answer", [(416, {}), (206, {}), (206, {"content-range": f"bytes 7-8/{LARGE_BYTES}"})])
def test_server_that_gets_ranges_wrong(project, hub, answer):
    leave_partial(project, CONTENT[:100])
    hub.intercept = lambda request: answer if request.range else None
    assert_downloads(project)


@pytest.mark.parametrize(
    ("partial", "ranges"),
    [(bytes(100), ["bytes=100-", None]), (CONTENT, []), (CONTENT[::-1], [None]), (CONTENT + b"more", [None])],
    ids=["damaged", "whole", "whole and damaged", "too long"],
)
def test_what_another_run_left_is_checked(project, hub, partial, ranges):
    leave_partial(project, partial)
    assert_downloads(project)
    assert hub.ranges() == ranges


def test_file_that_changed_between_runs(project, hub):
    hub.faults = ["short", 403]
    project.build(status=1)
    hub.push({"large.bin": CONTENT[::-1]})
    assert_downloads(project, CONTENT[::-1])


def test_without_a_checksum_only_this_runs_bytes_are_kept(project, hub):
    hub.etag, hub.faults = (lambda content: "own"), ["short"]
    leave_partial(project, bytes(50), "own")
    assert_downloads(project)
    assert [request.range for request in hub.requests if request.method == "GET"] == [None, "bytes=100-"]


def test_without_a_checksum_two_versions_are_not_mixed(project, hub):
    def replace_the_file(request):
        if request.range:
            hub.commits[hub.refs["main"]]["large.bin"] = CONTENT[::-1]

    hub.etag, hub.faults, hub.intercept = (lambda content: content[:4].hex()), ["short"], replace_the_file
    assert_downloads(project, CONTENT[::-1])


def test_file_that_is_announced_as_empty_and_is_not(project, hub):
    announced = {"x-repo-commit": hub.refs["main"], "etag": "own"}
    hub.intercept = lambda request: (200, announced) if request.method == "HEAD" else None
    assert f"has {LARGE_BYTES} bytes of a file of 0" in project.build(status=1).stderr


@pytest.mark.linux
def test_download_is_not_read_back_for_its_pin(project, hub):
    # The link names the file before and after its rename.
    os.link(leave_partial(project, b""), link := project.folder / "link")
    # The first run reads it once, to find it empty, and the second never.
    for reads in [1, 0]:
        traced = run_traced(project, ["lock", "recipe.toml"], ["read"], reads + 1, lambda pid: None, file=link)
        assert (traced.status, traced.acted) == (0, False)
    assert link.read_bytes() == CONTENT and pins(project, "hub")[0]["sha256"] == {"large.bin": SHA256}


BUSY = {
    "seconds": lambda end: (429, {"retry-after": 2}),
    "date": lambda end: (503, {"retry-after": email.utils.formatdate(end + 1, usegmt=True)}),
    "rate limit": lambda end: (429, {"ratelimit": '"resolvers";r=0;t=2'}),
}


def be_busy(hub, method, answer):
    """For two seconds from the first such request. Returns a list that gets the time of each refusal."""
    refusals = []

    def refuse(request):
        now = time.time()
        end = min([*refusals, now]) + 2
        if request.method == method and now < end:
            refusals.append(now)
            return answer(end)

    hub.intercept = refuse
    return refusals


@pytest.mark.parametrize(("method", "how"), [("HEAD", "seconds"), ("GET", "date"), ("GET", "rate limit")])
def test_busy_server_is_left_alone_for_as_long_as_it_asks(project, hub, method, how):
    refusals = be_busy(hub, method, BUSY[how])
    assert "asks to wait" in assert_downloads(project).stderr
    assert len(refusals) == 1


def test_busy_server_that_names_no_time(project, hub):
    refusals = be_busy(hub, "HEAD", lambda end: (503, {}))
    assert_downloads(project)
    assert len(refusals) <= 4


@pytest.mark.parametrize("seconds", [301, 2**64 - 1])
def test_long_wait_is_refused(project, hub, seconds):
    hub.intercept = lambda request: (429, {"retry-after": seconds})
    assert f"asks to wait {seconds} s; qbuild waits 300 s at most" in project.build(status=1).stderr
    assert len(hub.requests) == 1
