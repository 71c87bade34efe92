import pytest

from edge_harness.machine import resources
from edge_harness.machine.hardware import Pool

from ..support.hosts import GIB, Host, meminfo

MIB = 1 << 20

VERSION_2 = {
    "jobs/one/memory.max": "max",
    "jobs/one/memory.current": 1,
    "jobs/memory.max": 100 * MIB,
    "jobs/memory.current": 70 * MIB,
    "jobs/memory.stat": f"anon 1\nactive_file {15 * MIB}\ninactive_file {5 * MIB}\n",
    "jobs/one/cpu.max": "50000 100000",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 70 * MIB,
    "memory/memory.stat": f"total_inactive_file {20 * MIB}\n",
    "cpu,cpuacct/cpu.cfs_quota_us": 100000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def host(monkeypatch, tmp_path):
    return Host(monkeypatch, tmp_path / "root")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n", VERSION_1),
        ("0::/jobs/one\n", VERSION_2),
    ],
    ids=["v1", "v2"],
)
def test_a_container_limits_memory_and_cores_and_its_page_cache_is_free(host, own, files):
    host.files({f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    host.files({"proc/self/cgroup": own, "proc/self/status": "Cpus_allowed_list:\t0-7\n"})

    assert resources.host_ram() == Pool("host_ram", 100 * MIB, 50 * MIB)
    assert resources.usable_cores() == 1


def test_the_page_cache_counts_as_available(host):
    host.files({"proc/meminfo": meminfo(121, 60, 40)})
    assert resources.host_ram() == Pool("host_ram", 121 * GIB, 100 * GIB)


@pytest.mark.parametrize(
    ("cpus", "mems", "nodes", "cores", "available_gib"),
    [("0-7", "0-1", (0, 1), 4, 40), ("2-3,6", "0-1", (1,), 2, 12), ("0-7", "0", (0,), 4, 12)],
)
def test_a_process_bound_to_a_numa_node_has_that_nodes_memory(
    host, cpus, mems, nodes, cores, available_gib
):
    status = f"Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{mems}\n"
    host.files({"proc/meminfo": meminfo(64, 40), "proc/self/status": status})
    for node, listed in enumerate(("0-1,4-5", "2-3,6-7")):
        sizes = {"MemTotal": 32, "MemFree": 10, "Inactive(file)": 2}
        text = "".join(f"Node {node} {key}: {size << 20} kB\n" for key, size in sizes.items())
        folder = f"sys/devices/system/node/node{node}"
        host.files({f"{folder}/cpulist": listed, f"{folder}/meminfo": text})
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    host.files({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})

    assert (resources.processor().numa_nodes, resources.processor().cores) == (nodes, cores)
    assert resources.host_ram().available_bytes == available_gib * GIB


def test_without_cpuinfo_the_instruction_sets_come_from_the_processor(monkeypatch, tmp_path):
    listed = set(resources.processor().instruction_sets)
    Host(monkeypatch, tmp_path)
    assert set() < set(resources.processor().instruction_sets) <= listed
