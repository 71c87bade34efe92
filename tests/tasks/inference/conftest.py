import pytest

from edge_harness.config.cache import CACHE_VARIABLE

from ...support.task_models import write_classifier, write_encoder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("task-models")


@pytest.fixture(autouse=True)
def shared_exports(isolated, models, monkeypatch):
    """Export each model once."""
    monkeypatch.setenv(CACHE_VARIABLE, str(models / "cache"))


@pytest.fixture(scope="session")
def classifier(models):
    return write_classifier(models / "classifier")


@pytest.fixture(scope="session")
def encoder(models):
    return write_encoder(models / "encoder")
