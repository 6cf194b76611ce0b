"""Which image a size gets, and when a node counts as broken."""

from datetime import datetime, timedelta, timezone

import pytest

from dask_hpcmem.azure.api.sdk import models
from dask_hpcmem.azure.pools.images import UBUNTU, image_reference
from dask_hpcmem.azure.pools.options import PoolOptions, Size
from dask_hpcmem.azure.pools.status import PoolStatus
from dask_hpcmem.errors import BadOption
from tests.support import wait_until

SIZES = {
    "server": "D4d_v5 D4s_v3 E8-2s_v3 F2s_v2 B2s D4s_v6 NC6s_v3 NC24ads_A100_v4 HB120rs_v3 DC2s_v2",
    "server-gen1": "D2_v2 D11_v2 D2_v2_Promo A2_v2 A4m_v2 D4_v3 E64i_v3 F4 NC24r NV6 NP10s",
    "server-arm64": "D4ps_v5 E8pds_v6 B2pts_v2",
}


@pytest.mark.parametrize("sku", SIZES)
def test_a_size_gets_an_image_that_it_boots(azure, service, sku):
    options = [PoolOptions(f"Standard_{size}") for size in SIZES[sku].split()]
    assert {each.check(service, print)[0].split(":")[2] for each in options} == {sku}

    service.create_pool(options[0].named_pool("p", service, {}, Size(1), print))
    wait_until(azure.nodes)


@pytest.mark.parametrize(
    ("size", "options", "problem"),
    [
        ("D2_v3", {"image": UBUNTU}, "generation 2, so Standard_D2_v3 cannot boot it.*server-gen1"),
        ("D2s_v6", {"image": f"{UBUNTU}-gen1"}, "generation 1"),
        ("D2_v3", {"container_image": "lab/dask"}, "though Standard_D4d_v5 can"),
        ("D4ps_v5", {"container_image": "lab/dask"}, "for x86 processors"),
    ],
)
def test_an_image_that_the_size_cannot_boot_is_refused(service, size, options, problem):
    with pytest.raises(BadOption, match=problem):
        PoolOptions(f"Standard_{size}", **options).check(service, print)


def test_azure_itself_accepts_such_a_pool_and_gives_it_no_node(azure, service):
    warned = []
    pool = PoolOptions("Standard_D2_v2").named_pool("p", service, {}, Size(1), warned.append)
    assert warned == [
        "Azure is retiring the size Standard_D2_v2. Move to one such as Standard_D4d_v5."
    ]

    pool.virtual_machine_configuration.image_reference = image_reference(UBUNTU)
    service.create_pool(pool)
    assert "AllocationFailed" in wait_until(lambda: PoolStatus.read(service, "p").resize_error)


@pytest.mark.parametrize(
    ("minutes", "errors", "broken"),
    [(1, [], []), (11, [], ["n"]), (0, [{"code": "DiskFull"}], ["n"])],
)
def test_batch_gets_time_to_mend_a_node_that_is_unusable_for_no_reason(minutes, errors, broken):
    node = models.BatchNode({"id": "n", "state": "unusable", "isDedicated": True, "errors": errors})
    node.state_transition_time = datetime.now(timezone.utc) - timedelta(minutes=minutes)
    assert PoolStatus(models.BatchPool(), {"n": node}, {}, 1800).broken == broken
