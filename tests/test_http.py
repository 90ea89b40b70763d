"""Proxies and certificate authorities, which the hub and S3 treat alike."""

import ssl
import subprocess

import pytest

from support.hub_server import LARGE_BYTES, Hub, use_files
from support.models import layers
from support.proxy_server import Proxy

FILES = {"large.bin": bytes(LARGE_BYTES)}
HUB, CDN = "127.0.0.1", "127.0.0.2"
BUNDLES = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"]


@pytest.fixture
def cdn_host():
    """An address, which `NO_PROXY` can name by its range."""
    return CDN


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with an authority in `trusted`, and the key and certificate of a server that it vouches for."""
    folder = tmp_path_factory.mktemp("keys")
    (folder / "trusted").mkdir()
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2"
    for options in [
        "-subj /CN=authority -keyout authority.key -out trusted/authority.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA trusted/authority.pem -CAkey authority.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{HUB},IP:{CDN}",
    ]:
        subprocess.run(f"{request} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def secure_hub(project, hub, keys):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys / "server.pem", keys / "server.key")
    secure = Hub(tls, CDN)
    project.env = {name: text for name, text in project.env.items() if name not in BUNDLES and "AWS_" not in name}
    project.env["HF_ENDPOINT"] = secure.url
    use_files(project, secure, FILES)
    yield secure
    secure.close()


def proxied_hosts(project, hub, variables):
    with Proxy(hub) as proxy:
        port = hub.servers[0].server_port
        project.build(env={name: text.format(proxy=proxy.address, port=port) for name, text in variables.items()})
        proxy.shutdown()
    return proxy.hosts


@pytest.mark.parametrize(
    ("variables", "hosts"),
    [
        ({"HTTPS_PROXY": "http://{proxy}"}, set()),
        ({"http_proxy": "{proxy}"}, {HUB, CDN}),
        ({"ALL_PROXY": "socks5://{proxy}"}, {HUB, CDN}),
        ({"HTTP_PROXY": "{proxy}", "NO_PROXY": "a.test, 127.0.0.1:{port}"}, {CDN}),
        ({"HTTP_PROXY": "{proxy}", "no_proxy": "127.0.0.2/31"}, {HUB}),
    ],
)
@pytest.mark.linux
def test_each_address_has_its_own_proxy(project, hub, variables, hosts):
    use_files(project, hub, FILES)
    assert proxied_hosts(project, hub, variables) == hosts


@pytest.mark.integration
def test_secure_hub_through_a_proxy(project, secure_hub, keys):
    variables = {"HTTPS_PROXY": "{proxy}", "SSL_CERT_DIR": str(keys / "trusted")}
    assert proxied_hosts(project, secure_hub, variables) == {HUB, CDN}


@pytest.mark.integration
@pytest.mark.parametrize("variable", BUNDLES[:3])
def test_bundle_counts_whatever_the_other_variables_name(project, secure_hub, keys, variable):
    others = dict.fromkeys(BUNDLES[:3], str(keys / "server.pem"))
    project.build(env=others | {variable: str(keys / "trusted/authority.pem")})
    assert (project.out / "large.bin").exists()


@pytest.mark.parametrize(
    ("variables", "advice"),
    [({}, "SSL_CERT_FILE"), ({"REQUESTS_CA_BUNDLE": "absent.pem"}, "absent.pem (REQUESTS_CA_BUNDLE)")],
)
@pytest.mark.integration
def test_unknown_authority(project, secure_hub, variables, advice):
    stderr = project.build(status=1, env=variables).stderr
    assert "invalid peer certificate" in stderr and advice in stderr
    assert secure_hub.requests == []


@pytest.mark.integration
@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "UNRELATED"])
def test_s3_trusts_a_bundle(project, secure_hub, keys, variable):
    project.save(layers(0, 1))
    project.recipe('models.model = "model.onnx"\nsteps.q4 = { op = "nbits", output = "q4.onnx" }')
    secure_hub.status = 403
    project.env |= {"AWS_ENDPOINT_URL": secure_hub.url, "AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    project.build("--remote", "s3://bucket", env={variable: str(keys / "trusted/authority.pem")})
    assert bool(secure_hub.requests) == (variable != "UNRELATED")
