import pytest

pytest.importorskip("torch", "2.11")
