"""The models that a release stored open, and give the outputs that they gave."""

import gzip
import io
from functools import cache
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from lttune.torch import convert, load, save  # noqa: E402
from tests.released import models  # noqa: E402

SAMPLES = Path(__file__).parents[1] / "data" / "released"


def each(pattern):
    paths = sorted(SAMPLES.glob(f"*/{pattern}"))
    ids = [path.relative_to(SAMPLES).as_posix() for path in paths]
    return pytest.mark.parametrize("path", paths, ids=ids)


def opened(path, **options):
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), **options)


@cache
def recorded(release):
    return opened(release / "outputs.pt.gz")


def name_of(sample):
    return sample.name.partition(".")[0]


@torch.no_grad()
def assert_same_outputs(model, sample):
    """A linear layer gives the same bits. Other modules compute in floats too, whose last bits
    depend on the CPU, and can then change the rounding of an activation to int8."""
    for name, (arguments, then) in recorded(sample.parent)["calls"][name_of(sample)].items():
        now = model.get_submodule(name)(*arguments)
        now = getattr(now, "logits", now)
        assert (now.dtype, now.shape) == (then.dtype, then.shape), name
        if name and not name.endswith(".experts"):
            assert torch.equal(now, then), name
        else:
            assert (now - then).norm() <= 0.02 * then.norm(), name


def unpickled(sample):
    """transformers may break its own pickles. A float model, pickled at the same time, tells."""
    family = recorded(sample.parent)["classes"][name_of(sample)]
    if family in models.FAMILIES:
        try:
            control = opened(sample.with_name(f"{family}.float.pt.gz"), weights_only=False)
            control(torch.tensor([[2, 3]]))
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            pytest.skip(f"transformers no longer runs its own pickle of {family}: {error!r}")
    return opened(sample, weights_only=False)


@each("*.state.pt.gz")
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_model_converted_the_same_way(path, assign):
    model = models.CONVERTED[name_of(path)]()
    model.load_state_dict(opened(path), assign=assign)
    assert_same_outputs(model, path)


@each("*.pickle.pt.gz")
def test_a_pickled_model_runs_and_can_be_stored_again(path, tmp_path):
    model = unpickled(path)
    assert_same_outputs(model, path)
    torch.save(model, tmp_path / "again.pt")
    assert_same_outputs(torch.load(tmp_path / "again.pt", weights_only=False), path)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(tmp_path / "folder")
        assert_same_outputs(load(tmp_path / "folder"), path)


@each("*/config.json")
def test_a_checkpoint_loads_and_can_be_saved_again(path, tmp_path):
    model = load(path.parent)
    assert_same_outputs(model, path.parent)
    save(model, tmp_path)
    assert_same_outputs(load(tmp_path), path.parent)


def test_the_first_pickled_model_and_its_state_dict():
    saved, nn = torch.load(SAMPLES / "int8-linear-1.pt", weights_only=False), torch.nn
    fresh = nn.Sequential(nn.Linear(20, 24), nn.ReLU(), nn.Linear(24, 7, bias=False))
    convert(fresh, rotate=False).load_state_dict(saved["state_dict"])
    for model in saved["model"], fresh:
        assert torch.equal(model(saved["x"]), saved["y"])
