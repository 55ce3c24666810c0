"""A norm goes wherever a product does: into the cache, bundles, notes, workloads and untuned plans."""

import pytest
from msgspec.structs import replace

from tests.cache import samples
from tests.cards import CARDS
from tests.problems import problem
from tuner.cache import Cache, explain_miss
from tuner.cache.bundle import import_bundle, write_bundle
from tuner.cache.format import encode, preamble
from tuner.cache.vetting import UNKNOWN_STAGES, objection
from tuner.execution.untuned import untuned_choice
from tuner.graphs.describe import DESCRIPTIONS
from tuner.graphs.errors import InputError
from tuner.graphs.formulations import RULES, formulations
from tuner.graphs.norm import NORM_OPS
from tuner.graphs.problem import PRODUCT_OPS
from tuner.graphs.readers import read_workloads
from tuner.graphs.readers.writing import workload_text, write_workload
from tuner.graphs.stages import CudnnNorm
from tuner.graphs.workload import Defaults, Item
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.floor import floor_us, peak_bandwidth
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.measure.kinds import CHECKS
from tuner.memory_plan import memory_plan
from tuner.providers.cudnn.lowering import LOWERINGS, frontend_graph, lower
from tuner.providers.cudnn.planner import Planner
from tuner.providers.registry import Providers
from tuner.report.stages import stage_texts

VAE = "group_norm n=1 c=128 h=512 w=512 groups=32 activation=silu"
BATCH = "batch_norm n=8 c=64 h=14 w=14"
NORMS = [problem(VAE), problem(f"{BATCH} activation=relu residual=1 direction=bprop")]


def test_every_table_serves_the_same_ops_and_refuses_any_other():
    for table in (DESCRIPTIONS, RULES, LOWERINGS, CHECKS):
        assert set(table) == {*PRODUCT_OPS, *NORM_OPS}
        with pytest.raises(InputError, match=r"op 'moments' has no .*; use one of conv_fprop"):
            table["moments"]


def test_a_product_cannot_be_given_another_op():
    conv = samples.conv()
    with pytest.raises(InputError, match="op 'norm_fprop' is not a product"):
        type(conv)("norm_fprop", conv.a, conv.b, conv.out, conv.conv)


def test_it_is_described_and_has_a_floor():
    assert stage_texts(formulations(NORMS[0])[0].stages, NORMS[0]) == [
        "Our norm kernel computes y from x and weight and bias: "
        "group_norm 1x128x512x512 g32 fp16 nhwc +weight +bias +silu"
    ]
    assert floor_us(NORMS[0], CARDS["h100"]) == pytest.approx(
        2**27 / peak_bandwidth(CARDS["h100"]) * 1e6, 1e-4
    )


@pytest.mark.parametrize("norm", NORMS)
def test_an_entry_is_stored_listed_and_shipped_in_version_2(norm, tmp_path):
    entry, cache, other = samples.entry(norm), Cache(tmp_path / "a"), Cache(tmp_path / "b")
    assert encode(entry).startswith(preamble(2))
    cache.put(entry)
    assert cache.get(entry.key) == entry
    write_bundle(tmp_path / "plans.zip", cache.entries())
    list(import_bundle(tmp_path / "plans.zip", other))
    assert [each.key for each in other.summaries()] == [entry.key]
    assert (
        "activation" in explain_miss(other, replace(entry.key, problem=replace(norm, activation=None))).reason
    )


def test_an_entry_is_vetted_against_its_own_rules():
    entry = samples.entry(NORMS[0])
    (stage,) = entry.program.formulation.stages
    swapped = replace(entry.program.formulation, stages=(replace(stage, refs=stage.refs[::-1]),))
    assert objection(samples.running(entry, swapped), trusted=False) == UNKNOWN_STAGES


def test_notes_and_saved_workloads_hold_both_kinds(tmp_path):
    items = [Item(f"layer{n}", each, n + 1) for n, each in enumerate([samples.conv(), *NORMS])]
    cache = Cache(tmp_path / "cache")
    for item in items:
        cache.note_missed(item, Limits())
    assert {item for item, _ in cache.missed()} == set(items)
    write_workload(items, tmp_path / "saved.json")
    assert read_workloads([str(tmp_path / "saved.json")], Defaults()) == items
    with pytest.raises(InputError, match="CSV cannot express the norm 'layer1'; write JSON"):
        workload_text(items, "csv")


@pytest.mark.parametrize("most_bytes", [None, 0])
def test_an_untuned_plan_keeps_to_the_workspace_limit(most_bytes):
    providers = Providers.for_profile("h100")
    choice = untuned_choice(NORMS[0], Limits(max_workspace_bytes=most_bytes), providers, lambda: 2**30)
    ((stage, config, _),) = choice.entry.program.parts
    assert (providers.screen(stage, config) > 0) == (most_bytes is None)


@pytest.mark.parametrize(
    "words",
    [
        f"{BATCH} activation=relu residual=1",
        f"{BATCH} activation=relu direction=bprop",
        "batch_norm n=8 c=64 statistics=1 direction=bprop",
        "instance_norm n=2 c=8 w=100 statistics=1 layout=nchw",
    ],
)
def test_cudnn_takes_its_graph_and_counts_the_same_engines_by_both_interfaces(words):
    (stage,) = (s for each in formulations(problem(words)) for s in each.stages if isinstance(s, CudnnNorm))
    planner = Planner.for_profile("h100")
    count = frontend_graph(lower(stage.problem), **planner._target).get_engine_count()
    assert planner.space(stage.problem).engine_count == count > 0


def test_cudnn_runs_only_the_configs_that_it_lists():
    norm, listed = replace(problem(BATCH), constants=(1, 2)), EngineConfig.of(0, {"OCCUPANCY": 0})
    formulation = formulations(norm)[1]
    assert memory_plan(norm, formulation).once == (True, True, False)  # its parameters, as float32
    denials = Denials(
        formulation.stages[-1], KnobSpace(1, (Engine(0),), (listed,)), samples.PLATFORM, Limits()
    )
    assert denials.reason(listed) is None
    assert "might never finish" in denials.reason(listed.changed("OCCUPANCY", 1))
