import pytest

from nanochat.checkpoint import save_model
from tests.models import random_model
from tests.serve.servers import BYTES, Parrot, serving


@pytest.fixture(scope="module")
def parrot():
    with serving(Parrot()) as served:
        yield served


@pytest.fixture(scope="module")
def toy_folder(tmp_path_factory):
    """With a head of zeros all tokens are equally likely, and the greedy choice is byte 0 for ever."""
    model, folder = random_model(vocab_size=BYTES.vocab_size, context=64), tmp_path_factory.mktemp("toy") / "model"
    model.head.weight.data.zero_()
    save_model(folder, model.config, model.state_dict(), BYTES, {})
    return folder
