import pytest

from .runs import Runs

collect_ignore = ["data"]  # Its tests are a user's. Ours run them from a copy.


@pytest.fixture(scope="session")
def runs(tiny_model, tiny_checkpoint, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("release"), tiny_model, tiny_checkpoint)
