from xml.etree.ElementTree import fromstring

import pytest

from tests.cache.samples import trial
from tests.report.samples import MARKUP_NAMES, result


def shown(result):
    return fromstring(result._repr_html_().replace("<br>", "<br/>"))


def test_a_result_is_a_table_of_its_fastest_candidates():
    tree = shown(result(trials=tuple(trial(number) for number in (10, 7, 0, 5))))
    rows = [["".join(cell.itertext()) for cell in row[:2]] for row in tree.findall("table/tbody/tr")]
    assert rows == [
        ["winner", "10.0 \xb5s"],
        ["baseline", "20.0 \xb5s"],
        ["also timed", "15.0 \xb5s"],
        ["also timed", "17.0 \xb5s"],
    ]


def test_only_a_replay_says_so():
    assert "Replayed" in result(source="replayed")._repr_html_()
    assert "Replayed" not in result()._repr_html_()


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_a_name_stays_plain_text(name):
    assert shown(result(name)).findtext("p/b") == name


def test_the_repr_spells_out_control_characters():
    assert r"a\x1b[2J\n" in repr(result("a\x1b[2J\n"))
