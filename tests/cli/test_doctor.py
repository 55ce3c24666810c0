import pytest

from tuner.backend.platform import libraries
from tuner.cli.checks import majors_check


def checks(cli, *arguments, **options):
    return {check["name"]: check for check in cli.json("doctor", *arguments, status=3, **options)["checks"]}


def test_it_reports_the_libraries_in_use_and_the_missing_gpu(cli):
    found = checks(cli)
    versions = [found[name]["detail"] for name in ("cuDNN", "cuBLASLt", "frontend")]
    assert versions == [libraries().cudnn, libraries().cublaslt, libraries().frontend]
    assert {name for name, check in found.items() if not check["ok"]} - {"driver"} == {"GPU"}
    assert list(cli.folder.iterdir()) == []


def test_it_names_the_command_for_each_missing_library(cli):
    text = cli("doctor", status=3, without=("cupy", "cudnn", "cuda")).stdout
    for command in ("'cupy-cuda1", "nvidia-cudnn-frontend", "nvidia-cudnn-cu1", "'cuda-bindings", "'.[cu1"):
        assert f"pip install {command}" in text


def test_a_missing_frontend_does_not_hide_cudnn(cli):
    found = checks(cli, without=("cudnn",))
    assert (found["frontend"]["ok"], found["cuDNN"]["ok"]) == (False, True)


def test_it_notices_a_cache_folder_that_cannot_be_made(cli):
    (cli.folder / "file").touch()
    check = checks(cli, "--cache", "file/cache")["cache folder"]
    assert not check["ok"]
    assert "--cache" in check["fix"]


@pytest.mark.parametrize(
    ("cudnn", "cupy", "driver", "install"),
    [
        (13, 13, None, ""),
        (12, 12, 13, ""),
        (13, 12, 13, "cupy-cuda13x"),
        (13, 13, 12, "nvidia-cudnn-cu12 cupy-cuda12x"),
    ],
)
def test_cuda_majors_must_agree(cudnn, cupy, driver, install):
    check = majors_check({"cuDNN": cudnn, "CuPy": cupy}, driver)
    assert check.ok == (not install)
    assert check.fix.partition("pip install ")[2] == install
