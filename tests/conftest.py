import pytest

from support.hub_server import CDN_HOST, Hub
from support.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def cdn_host():
    return CDN_HOST


@pytest.fixture
def hub(project, cdn_host):
    hub = Hub(cdn_host=cdn_host)
    prefixes = ("HF_", "HUGGING", "TRANSFORMERS_")
    inherited = {name: text for name, text in project.env.items() if not name.startswith(prefixes)}
    project.env = {name: text for name, text in inherited.items() if not name.lower().endswith("_proxy")}
    project.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(project.folder / "home")}
    yield hub
    hub.close()
