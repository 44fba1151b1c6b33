import pytest

from jaxmc.data.files import read_file
from jaxmc.data.options import ReadOptions


@pytest.fixture
def read_as(tmp_path):
    """Reads some text or bytes as a file with these keys of `[data]`."""

    def read_as(content, expected=None, name="rows", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, ReadOptions(**options), expected)

    return read_as
