"""List GPUs through DXCore, on Windows and WSL. The constants come from dxcore_interface.h."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int32, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any
from uuid import UUID

LIBRARY = "dxcore.dll" if sys.platform == "win32" else "/usr/lib/wsl/lib/libdxcore.so"

_FACTORY = UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_LIST = UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_D3D12_GRAPHICS = UUID("0c9ece4d-2f6e-4f01-8c96-e89e331b47b1").bytes_le

# Indexes into the method tables of the COM interfaces.
_RELEASE, _CREATE_LIST, _GET_ADAPTER, _GET_COUNT = 2, 3, 3, 4
_GET_PROPERTY, _GET_PROPERTY_SIZE, _QUERY_STATE = 6, 7, 9
# The ids of adapter properties. _MEMORY_BUDGET is the id of an adapter state.
_DRIVER_VERSION, _DESCRIPTION, _HARDWARE_ID, _DEDICATED_MEMORY = 1, 2, 3, 7
_IS_HARDWARE, _IS_INTEGRATED, _MEMORY_BUDGET = 11, 12, 1


@dataclass(frozen=True)
class Adapter:
    name: str
    vendor_id: int
    driver: str
    is_integrated: bool
    dedicated_bytes: int
    budget_bytes: int | None
    """The amount of the adapter's local memory that Windows allows this process to use."""
    used_bytes: int | None
    """The amount of the adapter's local memory that this process uses."""


def adapters() -> list[Adapter]:
    """Return the hardware adapters that support Direct3D 12, or an empty list without DXCore."""
    found = []
    with (
        suppress(OSError, AttributeError),
        _interface(ctypes.CDLL(LIBRARY).DXCoreCreateAdapterFactory, _FACTORY) as factory,
        _interface(_method(factory, _CREATE_LIST), c_uint32(1), _D3D12_GRAPHICS, _LIST) as listed,
    ):
        for index in range(_method(listed, _GET_COUNT)()):
            with _interface(_method(listed, _GET_ADAPTER), c_uint32(index), _ADAPTER) as adapter:
                if any(_property(adapter, _IS_HARDWARE)):
                    found.append(_describe(adapter))
    return found


def _describe(adapter: c_void_p) -> Adapter:
    local_memory, budget = (c_uint32 * 2)(), (ctypes.c_uint64 * 4)()
    failed = _method(adapter, _QUERY_STATE)(
        c_uint32(_MEMORY_BUDGET), c_size_t(8), byref(local_memory), c_size_t(32), byref(budget)
    )
    version = int.from_bytes(_property(adapter, _DRIVER_VERSION), "little")
    return Adapter(
        name=_property(adapter, _DESCRIPTION).partition(b"\0")[0].decode(errors="replace"),
        vendor_id=int.from_bytes(_property(adapter, _HARDWARE_ID)[:4], "little"),
        driver=".".join(str(version >> shift & 0xFFFF) for shift in (48, 32, 16, 0)),
        is_integrated=any(_property(adapter, _IS_INTEGRATED)),
        dedicated_bytes=int.from_bytes(_property(adapter, _DEDICATED_MEMORY), "little"),
        budget_bytes=None if failed else budget[0],
        used_bytes=None if failed else budget[1],
    )


def _property(adapter: c_void_p, number: int) -> bytes:
    size = c_size_t()
    if _method(adapter, _GET_PROPERTY_SIZE)(c_uint32(number), byref(size)):
        return b""
    value = ctypes.create_string_buffer(size.value)
    return b"" if _method(adapter, _GET_PROPERTY)(c_uint32(number), size, value) else value.raw


@contextmanager
def _interface(make: Any, *arguments: Any) -> Iterator[c_void_p]:
    made = c_void_p()
    if make(*arguments, byref(made)):
        raise OSError("DXCore could not create the interface.")
    try:
        yield made
    finally:
        _method(made, _RELEASE)()


def _method(interface: c_void_p, index: int) -> Any:
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    function = ctypes.CFUNCTYPE(c_int32, c_void_p)(table[index])
    return lambda *arguments: function(interface, *arguments)
