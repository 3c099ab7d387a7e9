"""Descriptions of memory and arenas. strop has only the CPU's memory, and plans its own arenas."""

from dataclasses import dataclass
from enum import IntEnum

from strop.compat.errors import Failed


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Made from a dict of settings, or from the first four of them in order."""

    max_mem = 0
    arena_extend_strategy = -1
    initial_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = -1
    max_power_of_two_extend_bytes = -1

    def __init__(self, *given: int | dict[str, int]) -> None:
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        match given:
            case [dict(settings)]:
                if unknown := [name for name in settings if name not in names]:
                    raise Failed(f"Invalid OrtArenaCfg option: {unknown[0]}")
                vars(self).update(settings)
            case [_, _, _, _]:
                vars(self).update(zip(names, given, strict=False))
            case _:
                raise TypeError("OrtArenaCfg takes a dict, or four integers")


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None, /) -> None:
    """Each session keeps to its own arena."""


def create_and_register_allocator_v2(
    provider: str, memory: OrtMemoryInfo, options: dict[str, str], arena: OrtArenaCfg | None, /
) -> None:
    """Each session keeps to its own arena."""
