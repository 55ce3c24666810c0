import csv
import json
import os

import pytest
from msgspec.structs import replace

from tests.cache.samples import conv, entry, trial
from tests.report.samples import result
from tuner.cache import Cache
from tuner.errors import InputError, NoCandidateError
from tuner.report import check_report, write_report
from tuner.result import TuneFailure

FAILURE = TuneFailure("broken", conv(), 2, NoCandidateError("nothing fits"))


def rows(results, path):
    write_report(results, path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def sections(results, path, cache=None):
    write_report(results, path, cache)
    return json.loads(path.read_text())["sections"]


def test_json_weights_its_totals_by_counts(tmp_path):
    (section,) = sections([result(count=3), FAILURE, result(m=8, baseline=70)], tmp_path / "r.json")
    assert (section["total_baseline_us"], section["total_tuned_us"]) == (140, 40)
    assert section["geometric_mean_speedup"] == pytest.approx(4)
    assert [each["status"] for each in section["results"]] == ["searched", "searched", "failed"]


def test_replayed_times_are_not_added_to_live_ones(tmp_path):
    found = sections([result(), result(count=2, source="replayed"), FAILURE], tmp_path / "r.json")
    assert [(s["replayed"], s["total_tuned_us"]) for s in found] == [(False, 10), (True, 20), (None, 0)]


def test_a_cached_result_gets_the_trials_of_its_own_entry(tmp_path):
    cache, cached = Cache(tmp_path / "cache"), result(source="cached", trials=())
    cache.put(entry())
    (section,) = sections([cached], tmp_path / "r.json", cache)
    assert section["results"][0]["outcomes"] == {"timed": 2, "unsupported": 1, "wrong": 1}
    cache.put(replace(entry(), winner=trial(3)))
    (section,) = sections([cached], tmp_path / "r.json", cache)
    assert section["results"][0]["outcomes"] == {}


def test_a_noisy_result_is_marked(tmp_path):
    pytest.importorskip("plotly")
    results = [replace(result("disturbed"), winner=replace(trial(0), noisy=True)), result("clean", m=8)]
    assert [row["noisy"] for row in rows(results, tmp_path / "r.csv")] == ["1", "0"]
    write_report(results, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "disturbed (noisy)" in page and "clean (noisy)" not in page


def test_csv_has_a_row_for_each_result(tmp_path):
    tuned, failed = rows([result(count=3), FAILURE], tmp_path / "r.CSV")
    assert [float(tuned[name]) for name in ("count", "baseline_us", "tuned_us", "speedup")] == [3, 20, 10, 2]
    assert (tuned["candidate"], tuned["device"]) == ("engine 7 SPLIT_K_BUF=-1 TILE_SIZE=0", "Test card")
    assert (failed["status"], failed["error"], failed["tuned_us"]) == ("failed", "nothing fits", "")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, "'" + name) for name in ("=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\uff1d1")),
        ("\t=1", r"\t=1"),
        ("a\r\n=1", r"a\r\n=1"),
        ('a,"b";=1', 'a,"b";=1'),
        ("层\udc80", r"层\udc80"),
    ],
)
def test_a_name_is_one_cell_and_no_formula(tmp_path, name, cell):
    (row,) = rows([result(name)], path := tmp_path / "r.csv")
    assert row["name"] == cell
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") != cell.isascii()
    assert sections([result(name)], tmp_path / "r.json")[0]["results"][0]["name"] == name


@pytest.mark.parametrize("name", ["r.txt", "r", "absent/r.csv", "folder.csv", "pipe.csv"])
def test_a_bad_path_is_refused(tmp_path, name):
    (tmp_path / "folder.csv").mkdir()
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(InputError, match=name):
        check_report(tmp_path / name)


def test_a_link_is_written_through_and_nothing_is_left_over(tmp_path):
    (tmp_path / "latest.json").symlink_to("r.json")
    write_report([result()], tmp_path / "latest.json")
    assert (tmp_path / "latest.json").is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["latest.json", "r.json"]
