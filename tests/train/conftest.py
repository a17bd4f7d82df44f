import shutil

import pytest

from trainer import Trainer


@pytest.fixture(scope="session")
def train_program():
    path = shutil.which("optireduce-train")
    if path is None:
        pytest.skip("optireduce-train is not on the PATH; ./run build installs it")
    return path


@pytest.fixture
def trainer(train_program, tmp_path):
    return Trainer(train_program, tmp_path)
