import pytest

import tuner


@pytest.fixture(autouse=True)
def short_searches(private_cache):
    tuner.configure(budget=0.05)
