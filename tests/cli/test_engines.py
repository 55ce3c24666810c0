CONV = "conv n=32 c=64 h=56 w=56 k=64 r=3 s=3 pad=1"


def test_a_profile_gives_cudnns_engines_without_a_gpu(cli):
    found = cli.json("engines", CONV, "--device", "h100")
    (result,) = found["results"]
    ids = {engine["id"] for engine in result["engines"]}
    assert found["from_profile"]
    assert "H100" in found["platform"]["device"]["name"]
    assert 0 < len(ids) < result["engine_count"]
    assert result["heuristics"][0]["engine"] in ids
    assert any(knob["minimum"] < knob["maximum"] for engine in result["engines"] for knob in engine["knobs"])


def test_the_text_shows_ranges_notes_denials_and_the_heuristic_list(cli):
    text = cli("engines", CONV, "--device", "h200", "--dtype", "float32", env={"COLUMNS": "80"}).stdout
    assert all(
        part in text for part in ("H200", "engines apply", "=0..", "TENSOR_CORE", "denied", "heuristic list")
    )
    assert max(map(len, text.splitlines())) <= 80


def test_allow_tf32_lifts_denials(cli):
    def denied(*options):
        (result,) = cli.json("engines", CONV, "--device", "h100", "--dtype", "float32", *options)["results"]
        return {engine["id"] for engine in result["engines"] if engine["denied"]}

    assert denied("--allow-tf32") < denied()


def test_a_matmul_without_a_driver_is_explained(cli):
    done = cli("engines", "matmul m=256 n=256 k=256", "--device", "h100")
    assert "engines apply" in done.stdout
    assert "few engines or none" in done.stderr


def test_a_card_without_the_dtype_says_so(cli):
    done = cli("engines", "matmul m=64 n=64 k=64 dtype=fp8", "--device", "a100", status=1)
    assert "cannot multiply float8_e4m3fn" in done.stderr and "engines apply" not in done.stdout
