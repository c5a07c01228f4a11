import pytest

from lttune.workloads.shape_files import read_shapes


@pytest.fixture
def read(tmp_path):
    def shapes(text, ms=None):
        (tmp_path / "shapes.csv").write_text(text, encoding="utf-8")
        return read_shapes(tmp_path / "shapes.csv", ms)

    return shapes
