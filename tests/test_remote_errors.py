"""What Amazon's S3 answers and SeaweedFS does not, from a stand-in: refusals, outages, and where keys come from."""

import json
import socket
import time

import pytest

from support.models import STEPS
from support.s3_server import HOST, KEY, RESET, SECRET, Answer, StandIn, credentials, error_answer
from test_remote import checkout, warnings

TOKEN = "a0session0token"
ROLE = {"AccessKeyId": "ROLEKEY", "SecretAccessKey": "role0secret", "Token": "role0token"}
NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.fixture
def s3():
    with StandIn() as server:
        yield server


@pytest.fixture
def metadata():
    """Stands for every service that gives out keys."""
    with StandIn() as server:
        keys = Answer(200, json.dumps(ROLE | {"Expiration": "2100-01-01T00:00:00Z"}).encode())
        server.interfere = lambda request: keys if request.path.endswith("/role") else Answer(200, b"role")
        yield server


@pytest.fixture
def project(tmp_path, s3, metadata):
    project = checkout(tmp_path, s3)
    # Whatever the client falls back to, it stays on loopback.
    project.env |= {"AWS_METADATA_ENDPOINT": metadata.url, "AWS_ENDPOINT_URL_STS": metadata.url}
    return project


def only_warning(build):
    (warning,) = warnings(build)
    for secret in [KEY, SECRET, TOKEN, *ROLE.values()]:
        assert secret not in build.stderr + json.dumps(build.report)
    return warning


def assert_shares(project, s3, env=None):
    build = project.build(env=env)
    assert (build.built, warnings(build)) == (STEPS, [])
    assert sum("/actions/" in name for name in s3.objects) == len(STEPS)


@pytest.mark.parametrize("is_warm", [False, True], ids=["GET", "HEAD"])
@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (400, "ExpiredToken", "get new values"),
        (400, "InvalidToken", "AWS_SESSION_TOKEN"),
        (403, "InvalidAccessKeyId", "AWS_ACCESS_KEY_ID"),
        (403, "SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"),
        (403, "RequestTimeTooSkewed", "clock"),
        (403, "AccessDenied", "s3:ListBucket"),
        (404, "NoSuchBucket", "bucket's name"),
        (301, "PermanentRedirect", "set AWS_REGION to eu-west-2"),
        (400, "AuthorizationHeaderMalformed", "set AWS_REGION to eu-west-2"),
        (400, "NewKindOfError", ""),
    ],
)
def test_a_refusal_shows_its_code_its_message_and_what_to_do(project, s3, status, code, advice, is_warm):
    if is_warm:
        project.build("--offline")

    def refuse(request):
        message = f"No region has {KEY} &amp; {TOKEN}."
        answer = error_answer(status, code, message, StringToSign=request.headers["authorization"])
        answer.headers["x-amz-bucket-region"] = "eu-west-2"
        return answer

    s3.interfere = refuse
    warning = only_warning(project.build("-j1", env={"AWS_SESSION_TOKEN": TOKEN}))
    assert f"{code} (No region has *** & ***)" in warning and advice in warning
    assert ("AWS_REGION" in warning) == ("AWS_REGION" in advice)
    assert "AWS4" not in warning and len(s3.requests) <= 8


def test_the_region_may_be_named_only_in_the_body(project, s3):
    answer = error_answer(400, "AuthorizationHeaderMalformed", "the region is wrong", Region="ap-south-1")
    s3.interfere = lambda request: answer
    assert "set AWS_REGION to ap-south-1" in only_warning(project.build())


def test_keys_that_may_only_read_are_told_so(project, s3):
    s3.interfere = lambda request: request.method == "PUT" and error_answer(403, "AccessDenied", "Access Denied")
    assert "--remote-read-only" in only_warning(project.build())


def test_a_refusal_without_keys_asks_for_some(project, s3):
    s3.interfere = lambda request: error_answer(403, "AccessDenied", "Access Denied")
    assert "had no keys" in only_warning(project.build(env=NO_KEYS))


@pytest.mark.parametrize(("status", "cause"), [(400, "400 Bad Request"), (403, "denied")])
def test_a_page_that_is_not_from_s3_is_not_shown(project, s3, status, cause):
    s3.interfere = lambda request: Answer(status, f"<html><p>{request.headers}</html>".encode())
    warning = only_warning(project.build())
    assert cause in warning and "html" not in warning


@pytest.mark.parametrize(
    ("method", "trouble"),
    [
        ("GET", error_answer(503, "SlowDown", "Reduce your request rate.")),
        ("HEAD", error_answer(500, "InternalError", "Try again.")),
        ("PUT", Answer(429)),
        ("PUT", error_answer(400, "RequestTimeout", "The socket was idle.")),
        ("GET", RESET),
        ("PUT", RESET),
    ],
    ids=["503", "500", "429", "idle", "reset-GET", "reset-PUT"],
)
def test_some_seconds_of_trouble_are_waited_out(project, s3, method, trouble):
    failures = []

    def interfere(request):
        if request.method != method or (len(failures) >= 2 and time.monotonic() > failures[0] + 2.5):
            return None
        failures.append(time.monotonic())
        return trouble

    s3.interfere = interfere
    assert_shares(project, s3)
    # The pauses grow, so four transfers side by side ask this often at most.
    assert 2 <= len(failures) <= 52


def test_lasting_trouble_is_reported_and_not_taken_for_slowness(project, s3):
    s3.interfere = lambda request: error_answer(503, "SlowDown", "Reduce your request rate.")
    assert "SlowDown" in only_warning(project.build("-j1"))
    assert len({request.path for request in s3.requests}) == 1


def test_a_server_that_is_not_there_is_a_warning(project):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        assert "refused" in only_warning(project.build(env=credentials(closed.getsockname()[1])))


def test_empty_variables_are_unset(project, s3, metadata):
    names = ["SESSION_TOKEN", "REGION", "ENDPOINT_URL_S3", "WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN", "CHECKSUM_ALGORITHM"]
    assert_shares(project, s3, NO_KEYS | {f"AWS_{name}": "" for name in names})
    assert not any("authorization" in request.headers for request in s3.requests)
    assert metadata.requests == []


def test_an_empty_token_and_a_last_newline_are_not_sent(project, s3):
    assert_shares(project, s3, {"AWS_ACCESS_KEY_ID": f"{KEY}\n", "AWS_SESSION_TOKEN": "", "AWS_REGION": ""})
    for request in s3.requests:
        assert f"={KEY}/" in request.headers["authorization"] and "/us-east-1/" in request.headers["authorization"]
        assert "x-amz-security-token" not in request.headers


@pytest.mark.parametrize("may_ask", ["", "false"])
@pytest.mark.parametrize(
    ("present", "missing"),
    [
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ],
)
def test_half_of_a_source_of_keys_is_named_and_nothing_is_asked(project, s3, metadata, present, missing, may_ask):
    for name in NO_KEYS:
        del project.env[name]
    build = project.build(env={present: metadata.url, "AWS_EC2_METADATA_DISABLED": may_ask})
    assert f"{present} is set, but {missing} is missing" in only_warning(build)
    assert metadata.requests == s3.requests == []


def test_an_instance_s_role_is_used_on_request_and_its_keys_are_not_shown(project, s3):
    s3.interfere = lambda request: error_answer(403, "AccessDenied", "No: ROLEKEY role0token")
    assert "(No: *** ***)" in only_warning(project.build(env=NO_KEYS | {"AWS_EC2_METADATA_DISABLED": "false"}))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_service_that_gives_no_keys_is_named(project, s3, metadata, status):
    metadata.interfere = lambda request: Answer(status)
    warning = only_warning(project.build(env=NO_KEYS | {"AWS_EC2_METADATA_DISABLED": "false"}))
    assert "no keys came from the instance's metadata service" in warning and str(status) in warning
    assert s3.requests == []


def test_a_web_identity_s_token_is_neither_sent_in_the_clear_nor_shown(project, s3, metadata):
    identity = {"AWS_WEB_IDENTITY_TOKEN_FILE": project.write("token", TOKEN), "AWS_ROLE_ARN": "arn:role"}
    warning = only_warning(project.build(env=NO_KEYS | identity))
    assert "STS" in warning and "https only" in warning
    assert metadata.requests == s3.requests == []


def test_a_container_s_keys_are_used(project, s3, metadata):
    token = project.write("token", TOKEN)
    pod = {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{metadata.url}/role",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
    }
    assert_shares(project, s3, NO_KEYS | pod)
    assert {request.headers["x-amz-security-token"] for request in s3.requests} == {ROLE["Token"]}
    assert {request.path for request in metadata.requests} == {"/role"}
    project.write("token", f"{TOKEN}\n")
    assert "line break" in only_warning(project.build(env=NO_KEYS | pod))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_ENDPOINT_URL", f"{HOST}:1", "AWS_ENDPOINT_URL"),
        ("AWS_SESSION_TOKEN", "two\nlines", "AWS_SESSION_TOKEN"),
        ("QBUILD_REMOTE", "s3://two words/x", "bucket"),
    ],
)
def test_a_value_that_no_request_can_carry_is_a_warning(project, s3, name, value, cause):
    assert cause in only_warning(project.build(env={name: value}))
    assert s3.requests == []
