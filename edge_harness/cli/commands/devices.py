"""`edge-harness devices`"""

import argparse
from dataclasses import asdict

from ...config.values import format_size
from ...errors import ExitStatus
from ...machine.hardware import KIND_NAMES
from ...routes.inventory import ListedDevice, take_inventory
from ...routes.table import Config
from ..main import Result

_WIDTH = 18


def devices(config: Config, _: argparse.Namespace) -> Result:
    inventory = take_inventory(config)
    for device in inventory.devices:
        print(f"{device.id:{_WIDTH}}{device.name} ({', '.join(_traits(device))})")
        print(f"{'':{_WIDTH}}{device.reason or 'Runs ' + ', '.join(device.routes or ()) + '.'}")
    for kind in inventory.absent:
        print(f"{kind:{_WIDTH}}Absent: this host has no {KIND_NAMES[kind]}.")
    print()
    for pool in inventory.pools:
        free, total = map(_size, (pool.available_bytes, pool.total_bytes))
        print(f"{pool.name:{_WIDTH}}{free} available of {total}")
    return ExitStatus.HELD, asdict(inventory)


def _traits(device: ListedDevice) -> list[str]:
    traits = (
        device.pool,
        device.cores and f"{device.cores} core{'s' * (device.cores > 1)}",
        device.numa_nodes and f"NUMA node {','.join(map(str, device.numa_nodes))}",
        " ".join(device.instruction_sets),
        device.compute_capability and f"compute capability {device.compute_capability}",
        device.driver and f"driver {device.driver}",
    )
    return [str(trait) for trait in traits if trait]


def _size(count: int | None) -> str:
    return "an unknown amount" if count is None else format_size(count)
