import inspect
from pathlib import Path

import numpy as np
import pytest

from tuner.errors import InputError
from tuner.knob_spaces.limits import Limits
from tuner.settings import Settings, configure, current, parse_bytes, resolve


@pytest.fixture(autouse=True)
def defaults(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_TUNER_CACHE", str(tmp_path / "default"))
        patch.delenv("CUDNN_TUNER_PROGRESS")
        configure(reset=True)
        yield patch
    configure(reset=True)


def test_the_signature_shows_the_defaults(tmp_path):
    assert [(p.name, p.default) for p in inspect.signature(configure).parameters.values()] == [
        ("cache", None),
        ("on_miss", "tune"),
        ("budget", 2.0),
        ("max_workspace", None),
        ("max_shared_memory", None),
        ("deterministic", False),
        ("allow_tf32", False),
        ("cold_l2", False),
        ("fast_accumulation", False),
        ("read_only_caches", None),
        ("shared_cache", False),
        ("total_budget", None),
        ("progress", None),
        ("reset", False),
    ]
    assert current() == Settings(tmp_path / "default", "tune", 2.0, Limits())


def test_calls_add_up(tmp_path):
    configure(tmp_path, "error", max_workspace="1MiB")
    configure(deterministic=True)
    limits = Limits(2**20, deterministic=True)
    assert current() == Settings(tmp_path, "error", 2.0, limits, on_miss_chosen=True)


def test_pytorch_is_adaptive_until_on_miss_is_set():
    assert resolve(budget=1).on_miss_in_pytorch == "adaptive"
    configure(on_miss="tune")
    assert resolve(budget=1).on_miss_in_pytorch == "tune"
    configure(reset=True)
    assert (current().on_miss, current().on_miss_in_pytorch) == ("tune", "adaptive")


def test_a_default_that_is_given_is_restored(tmp_path):
    configure(cache=tmp_path, on_miss="error", max_workspace=0, max_shared_memory="96KiB")
    assert current().limits == Limits(0, 96 * 1024)
    configure(cache=None, on_miss="tune", max_workspace=None)
    limits = Limits(None, 96 * 1024)
    assert current() == Settings(tmp_path / "default", "tune", 2.0, limits, on_miss_chosen=True)


def test_reset_forgets_earlier_calls(tmp_path):
    configure(on_miss="error", allow_tf32=True)
    configure(budget=5, reset=True)
    configure(deterministic=True)
    assert current() == Settings(
        tmp_path / "default", "tune", 5.0, Limits(deterministic=True), budget_chosen=True
    )


def test_identity_shows_a_change():
    before = current()
    assert current() is before
    configure(budget=2.0)
    assert current() is not before


def test_a_relative_cache_stays_where_it_was_named(tmp_path, defaults):
    defaults.chdir(tmp_path)
    configure(cache="plans")
    defaults.chdir(tmp_path.parent)
    configure(budget=1)
    assert current().cache == tmp_path / "plans"


def test_the_users_cache_directory_is_the_last_resort(tmp_path, defaults):
    defaults.setenv("CUDNN_TUNER_CACHE", "")
    defaults.setenv("XDG_CACHE_HOME", str(tmp_path))
    configure(reset=True)
    assert current().cache == tmp_path / "cudnn-tuner"
    assert resolve(cache="~/plans").cache == Path.home() / "plans"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("cache", value) for value in ("", 3, b"plans", "a\0b", __file__)),
        *(("on_miss", value) for value in ("search", None, ["tune"])),
        *(("budget", value) for value in (0, -1, float("nan"), float("inf"), 2**1024, "2", True, None)),
        *(("max_workspace", value) for value in (-1, "lots", 1.5, True)),
        ("max_shared_memory", "96 kilos"),
        ("deterministic", "no"),
        ("allow_tf32", None),
        *(("total_budget", value) for value in (0, float("inf"), "25")),
        ("progress", "no"),
        ("reset", "yes"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(name, value):
    before = current()
    with pytest.raises(InputError, match=name):
        configure(**{"allow_tf32": True, name: value})
    assert current() is before
    configure()
    assert current() == before


def test_resolve_overrides_for_one_call():
    configure(max_workspace=100, deterministic=True)
    settings = resolve(budget=9, max_workspace=None, deterministic=False)
    assert (settings.budget_s, settings.limits) == (9.0, Limits(100))
    assert (current().budget_s, current().limits) == (2.0, Limits(100, deterministic=True))
    with pytest.raises(InputError, match="unknown setting 'budgit'"):
        resolve(budgit=1)
    with pytest.raises(InputError, match="budget"):
        resolve(budget=0)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (0, 0),
        ("0", 0),
        ("12B", 12),
        (1e9, 10**9),
        (np.int64(7), 7),
        ("256MiB", 256 * 2**20),
        (" 1.5 gib ", 3 * 2**29),
        ("96K", 96 * 1024),
        ("2MB", 2_000_000),
        ("0.1KiB", 102),
    ],
)
def test_sizes(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize(
    "size", ["", "MiB", "-1", "1.5", "1 2", "5XB", "9" * 5000, 2**63, float("nan"), None]
)
def test_what_is_not_a_size(size):
    with pytest.raises(InputError, match="256MiB"):
        parse_bytes(size)
