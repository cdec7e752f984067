"""A scenario resolves to pools with roles, each with its own hardware and server settings."""

from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic


def resolved(source=None, **settings):
    scenario = load_scenario(source, settings={"model": "qwen3-8b", "count": 1} | settings)
    return resolve_fleet(scenario, Traffic(scenario.workload))


def test_a_colocated_pool_both_prefills_and_decodes():
    fleet = resolved(replicas=3, tp=2)
    (pool,) = fleet.pools
    assert fleet.prefill_pool is fleet.decode_pool is pool
    assert (pool.role, pool.spec.role, fleet.is_disaggregated, fleet.gpus) == ("colocated", "colocated", False, 6)


def test_each_disaggregated_pool_has_its_own_hardware_and_settings():
    pools = {"prefill": 3, "decode": 2, "decode_tp": 4, "decode_gpu": "h200", "decode_server.max_num_seqs": 7}
    fleet = resolved(gpu="h100", tp=2, max_num_seqs=50, router="round-robin", **pools)
    assert [
        (pool.role, pool.gpu.name, pool.parallelism.gpus, pool.router, pool.spec.replicas, pool.spec.max_num_seqs)
        for pool in (fleet.prefill_pool, fleet.decode_pool)
    ] == [("prefill", "h100", 2, "round-robin", 3, 50), ("decode", "h200", 4, "round-robin", 2, 7)]
    assert (fleet.is_disaggregated, fleet.gpus) == (True, 3 * 2 + 2 * 4)
    assert resolved(fleet.scenario).spec == fleet.spec
