"""`edge-harness devices`"""

import argparse
from dataclasses import asdict

from ...config.values import format_size
from ...errors import ExitStatus
from ...machine.hardware import KIND_NAMES
from ...results.wording import counted
from ...routes.inventory import ListedDevice, take_inventory
from ...routes.table import Config
from ...tables import print_table
from ..result import Result


def devices(config: Config, _: argparse.Namespace) -> Result:
    inventory = take_inventory(config)
    rows = [(device.id, _describe(device)) for device in inventory.devices]
    rows += [(kind, f"Absent: this host has no {KIND_NAMES[kind]}.") for kind in inventory.absent]
    pools = [
        (pool.name, f"{_size(pool.available_bytes)} available of {_size(pool.total_bytes)}")
        for pool in inventory.pools
    ]
    print_table([*rows, ("", ""), *pools])
    return ExitStatus.PASSED, asdict(inventory)


def _describe(device: ListedDevice) -> str:
    traits = (
        device.pool,
        device.cores and counted(device.cores, "core"),
        device.numa_nodes and f"NUMA node {','.join(map(str, device.numa_nodes))}",
        " ".join(device.instruction_sets),
        device.compute_capability and f"compute capability {device.compute_capability}",
        device.driver and f"driver {device.driver}",
    )
    routes = device.reason or f"Routes: {', '.join(device.routes or ())}."
    return f"{device.name} ({', '.join(str(trait) for trait in traits if trait)})\n{routes}"


def _size(count: int | None) -> str:
    return "an unknown amount" if count is None else format_size(count)
