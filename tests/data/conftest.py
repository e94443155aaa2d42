import pytest
from samples import write_image


@pytest.fixture
def image_directory(tmp_path):
    """A directory that contains only a.jpg, of 100x80 pixels."""
    write_image(tmp_path / "a.jpg")
    return tmp_path
