import json

MATMUL = "matmul m=64 n=32 k=16"
CONV = "conv n=2 c=8 h=9 w=9 k=4 r=3 s=3 pad=1"


def test_json_has_one_object_for_each_distinct_problem(cli):
    found = cli.json(
        "problems", MATMUL, CONV, MATMUL, "--dtype", "bfloat16", without=("cupy", "cudnn", "cuda")
    )
    assert [(each["op"], each["dtype"], each["count"], each["flops"]) for each in found] == [
        ("matmul", "bfloat16", 2, 2 * 64 * 32 * 16),
        ("conv_fprop", "bfloat16", 1, 2 * (2 * 4 * 9 * 9) * (8 * 3 * 3)),
    ]
    assert all(each["name"] for each in found)


def test_options_fill_in_what_is_unsaid(cli):
    found = cli.json(
        "problems", CONV.replace("n=2 ", ""), "--batch", 5, "--layout", "nchw", "--direction", "all"
    )
    assert [each["op"] for each in found] == ["conv_fprop", "conv_dgrad", "conv_wgrad"]
    assert all("5x8x9x9" in each["description"] and "nchw" in each["description"] for each in found)


def test_a_pipe_gets_one_line_a_problem(cli):
    done = cli("problems", "resnet50")
    count = len(cli.json("problems", "resnet50"))
    assert len(done.stdout.splitlines()) == count + 4
    assert f"{count} distinct problems" in done.stdout
    assert done.stderr == ""


def test_names_are_plain_text_even_in_ascii(cli):
    (cli.folder / "layers.csv").write_text("name,m,n,k\n[/bold] :fire: é,8,8,8\n", encoding="utf-8")
    assert "[/bold] :fire: \\xe9" in cli("problems", "layers.csv", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_a_reader_that_leaves_early_causes_no_noise(cli):
    with cli.start("problems", "resnet50") as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_standard_input_with_a_warning(cli):
    (cli.folder / "log").write_text("starting\nMIOpenDriver convfp16 -n 2 -F 1\n")
    with (cli.folder / "log").open() as log:
        done = cli("problems", "-", "--format", "miopen", "--json", stdin=log)
    assert [each["name"] for each in json.loads(done.stdout)] == ["stdin:2"]
    assert done.stderr == "warning: standard input: skipped 1 line: no convolution command (line 1)\n"


def test_every_written_form_reads_back(cli):
    listed = cli("problems", CONV, MATMUL, MATMUL, "--direction", "all", "--json").stdout
    (cli.folder / "a").write_text(listed)
    (cli.folder / "b").write_text(cli("problems", "a", "--csv").stdout)
    cli("problems", "b", "-o", "c.json")
    assert cli("problems", "c.json", "--json").stdout == listed


def test_a_model_without_onnx_says_what_to_install(cli):
    (cli.folder / "net.onnx").write_bytes(b"\x08\x09")
    assert "pip install onnx" in cli("problems", "net.onnx", without=("onnx",), status=2).stderr
