import pytest

from tuner.cli.checks import Gpu, gpu_checks, majors_check, supported_cudnn
from tuner.errors import UnavailableError
from tuner.providers.cudnn.library import cuda_major, frontend
from tuner.providers.platform import libraries, live_platform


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


def test_it_says_whether_triton_is_there_and_does_not_need_it(cli):
    assert checks(cli)["Triton"]["detail"] == pytest.importorskip("triton").__version__
    absent = checks(cli, without=("triton",))["Triton"]
    assert absent["ok"] and absent["detail"].startswith("not installed")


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


def test_it_finds_the_cuda_runtime_of_cudnns_major(cli):
    frontend()
    assert checks(cli)["CUDA runtime"]["detail"].startswith(f"{cuda_major()}.")


@pytest.mark.parametrize(
    ("capability", "mode", "fixes"),
    [
        ((7, 5), "DEFAULT", {}),
        ((12, 0), "DEFAULT", {}),
        ((7, 0), "DEFAULT", {"capability": "7.5 or later"}),
        ((9, 0), "EXCLUSIVE_PROCESS", {"compute mode": "nvidia-smi -c DEFAULT"}),
    ],
)
def test_every_gpu_must_be_new_enough_and_shared(capability, mode, fixes):
    found = gpu_checks([Gpu("first", (9, 0), "DEFAULT"), Gpu("second", capability, mode)])
    assert [check.name for check in found if not check.ok] == list(fixes)
    assert all(fixes[check.name] in check.fix for check in found if not check.ok)


def test_cudnn_must_be_new_enough():
    assert [supported_cudnn(version) for version in ("9.19.0", "10.0.0")] == ["9.19.0", "10.0.0"]
    with pytest.raises(UnavailableError, match=r"is 9\.2\.1, and 9\.19 or later"):
        supported_cudnn("9.2.1")


@pytest.mark.gpu
def test_it_reads_a_real_gpus_capability_and_mode(cli):
    found = {check["name"]: check for check in cli.json("doctor", gpu=True)["checks"]}
    assert (
        found["capability"]["detail"].replace(".", "").startswith(str(live_platform(0).device.architecture))
    )
    assert found["compute mode"]["detail"].startswith("DEFAULT")
