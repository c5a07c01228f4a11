import pytest

from lttune.cuda import driver
from lttune.cuda.libraries import load_cupy
from lttune.errors import SetupError
from lttune.runtime.ready import waiting


@pytest.fixture(scope="session", autouse=True)
def gpu():
    try:
        found = driver.current_gpu()
        load_cupy()
    except SetupError as error:
        pytest.skip(str(error).partition(".")[0])
    return found


@pytest.fixture(scope="session")
def cupy(gpu):
    return load_cupy()


@pytest.fixture(scope="session")
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def no_stand_ins():
    """A test that forces a plan must run that plan."""
    with waiting():
        yield
