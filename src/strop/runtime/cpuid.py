"""How to ask an x86 CPU for its features, which have LLVM's names. Exported libraries ask, and so does the runtime."""

import struct

EAX, ECX, EBX = 0, 1, 3
FEATURE_BITS = {  # by leaf, subleaf and register
    (1, 0, ECX): {"fma": 12, "sse4.2": 20, "movbe": 22, "popcnt": 23, "f16c": 29},
    (7, 0, EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, ECX): {"vaes": 9, "avx512vnni": 11},
    (7, 1, EAX): {"avxvnni": 4},
    (0x80000001, 0, ECX): {"lzcnt": 5, "sse4a": 6},
}
SYSTEM_SAVES_REGISTERS = 1 << 27  # in leaf 1; without it, xgetbv traps
XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
AVX_REGISTERS, AVX512_REGISTERS = 0x06, 0xE6  # in its answer, those that the system must keep


def question(leaf: int, subleaf: int, register: int) -> bytes:
    """push rbx; mov eax, leaf; mov ecx, subleaf; cpuid; mov eax, register; pop rbx; ret. Windows can call it too."""
    return struct.pack("<2BIBI6B", 0x53, 0xB8, leaf, 0xB9, subleaf, 0x0F, 0xA2, 0x89, 0xC0 | register << 3, 0x5B, 0xC3)
