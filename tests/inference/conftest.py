import pytest
from untrained import save_checkpoint, two_stage

import relscene


@pytest.fixture(scope="session")
def image_path(samples):
    return samples / "coffee.png"


@pytest.fixture(scope="session")
def tiny_model(tiny_networks, tmp_path_factory):
    """A two-stage model with random weights, on PyTorch."""
    path = save_checkpoint(tmp_path_factory.mktemp("tiny") / "model.safetensors", two_stage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
        return relscene.load(path, runtime="torch", device="cpu")
