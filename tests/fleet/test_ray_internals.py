"""The private names of Ray that we rely on. No Ray is started."""

import inspect
from importlib import import_module
from pkgutil import resolve_name

import pytest

from tuner.fleet.connecting import private_ray

pytest.importorskip("ray")


@pytest.mark.parametrize(
    ("name", "reader", "use"),
    [
        (
            "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
            "ray._private.services",
            "ray_constants.ENABLE_RAY_CLUSTER",
        ),
        ("ray._private.node.Node.start_api_server", "ray._private.node", "self.start_api_server("),
    ],
)
def test_a_patched_name_exists_and_ray_still_uses_it(name, reader, use):
    """One that Ray kept but stopped using would leave a local Ray open to the network, with no error."""
    before = resolve_name(name)
    with private_ray():
        assert resolve_name(name) != before
    assert resolve_name(name) == before
    assert use in inspect.getsource(import_module(reader))


def test_ray_still_spells_out_an_address():
    canonicalize = resolve_name("ray._private.services.canonicalize_bootstrap_address")
    assert list(inspect.signature(canonicalize).parameters)[:1] == ["addr"]
