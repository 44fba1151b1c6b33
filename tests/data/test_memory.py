import os

import pytest

from jaxmc._numerics.devices import host_bytes

V1, V2 = "5:cpu:/a\n4:memory:/job/step\n0::/\n", "0::/job/step\n"


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        (V2, {"job/step/memory.max": 3000, "job/memory.max": 5000}, 3000),
        (V2, {"job/step/memory.max": "max", "job/memory.max": 5000}, 5000),
        (V2, {"memory.max": 4000, "other/memory.max": 1}, 4000),
        (V2, {"job/step/memory.max": "max"}, None),
        (V1, {"memory/job/memory.limit_in_bytes": 2000}, 2000),
        (V1, {"memory/memory.limit_in_bytes": 6000}, 6000),
        (V1, {"memory/job/step/memory.limit_in_bytes": 2**63 - 4096}, None),
        (None, {}, None),
    ],
)
def test_the_tightest_limit_of_a_cgroup_is_the_memory(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
    for name, content in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert host_bytes(tmp_path) == (limit or physical)
