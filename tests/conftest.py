import os

import pytest
from hypothesis import settings

from tests.helpers import shared

# Two test processes run side by side; more threads than cores would only slow both.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("NANOCHAT_DIR", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_model(tmp_path_factory):
    """The small model that upstream trained, imported as a model folder."""
    from nanochat import cli

    folder = tmp_path_factory.mktemp("reference") / "model"
    cli.main(["import", "--from", str(shared("reference/upstream")), "--to", str(folder)])
    return folder
