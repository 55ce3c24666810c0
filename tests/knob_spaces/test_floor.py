import pytest
from msgspec.structs import replace

from tests.cards import CARDS, MEASURED
from tuner.knob_spaces.floor import peak_bandwidth, peak_flops, trusted_us

H100 = CARDS["h100"]
OTHER_HOPPERS = {
    "H100 PCIe": replace(H100, multiprocessors=114, clock_khz=1_755_000, memory_clock_khz=1_593_000),
    "H20": replace(H100, multiprocessors=78, memory_bus_bits=6144),
    "MIG 3g.40gb": replace(H100, multiprocessors=60, memory_bus_bits=2560),
    "H200 NVL": replace(CARDS["h200"], clock_khz=1_785_000),
}


def test_only_the_measured_cards_are_trusted():
    assert {card: trusted_us(7.0, device) for card, device in CARDS.items()} == {
        card: 7.0 if card in MEASURED else 0.0 for card in CARDS
    }


@pytest.mark.parametrize("card", OTHER_HOPPERS)
def test_a_measured_name_with_other_numbers_is_not_trusted(card):
    assert trusted_us(7.0, OTHER_HOPPERS[card]) == 0.0


@pytest.mark.parametrize(
    ("card", "float32", "tf32", "float16", "bfloat16", "gigabytes_per_s"),
    [
        ("t4", 8.1, 8.1, 65, 8.1, 320),
        ("a100", 19.5, 156, 312, 312, 2039),
        ("l40s", 91.6, 183, 362, 362, 864),
        ("h100", 67, 399, 798, 798, 3017),  # sustained, but for float32
    ],
)
def test_the_rates_are_the_data_sheets_tflops(card, float32, tf32, float16, bfloat16, gigabytes_per_s):
    formats = [("float32", False), ("float32", True), ("float16", False), ("bfloat16", False)]
    tflops = [peak_flops(CARDS[card], *each) / 1e12 for each in formats]
    assert tflops == pytest.approx([float32, tf32, float16, bfloat16], rel=0.015)
    assert peak_bandwidth(CARDS[card]) / 1e9 == pytest.approx(gigabytes_per_s, rel=0.005)
