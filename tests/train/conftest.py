import shutil

import pytest

from trainer import STEPS, Trainer


@pytest.fixture(scope="session")
def train_program():
    path = shutil.which("optireduce-train")
    if path is None:
        pytest.skip("optireduce-train is not on the PATH; ./run build installs it")
    return path


@pytest.fixture(scope="session")
def lone_trainer(train_program, tmp_path_factory):
    return Trainer(train_program, tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="session")
def alone(lone_trainer):
    """One rank on the CPU, which every other way to train must follow."""
    lone_trainer.configure(save_interval=36)
    return lone_trainer.run(STEPS, "--batch-size=8")


@pytest.fixture
def trainer(train_program, tmp_path):
    return Trainer(train_program, tmp_path)
