import functools

import pytest
import transformers
from pretrained import saved


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    transformers.logging.disable_progress_bar()
    return functools.partial(saved, tmp_path_factory.mktemp("models"))
