"""Stack probes for Windows.

Windows grows a stack only when the guard page just below it is touched, so a function whose frame is larger than a
page must touch each page in turn. Compilers call a library function for that, which MSVC names `__chkstk` and MinGW
`___chkstk_ms`. Generated code imports nothing, so it brings its own.
"""

from typing import NamedTuple


class Probe(NamedTuple):
    attributes: str  # of every function
    definition: str = ""  # the IR of the function that they name


# Called with the frame's size in rax. It must keep every register.
_X86_CODE = bytes.fromhex(
    "50"  # push rax
    "51"  # push rcx
    "488d4c2418"  # lea rcx, [rsp + 24]: the caller's stack pointer
    "483d00100000"  # again: cmp rax, 4096
    "7612"  # jbe last
    "4881e900100000"  # sub rcx, 4096
    "482d00100000"  # sub rax, 4096
    "488501"  # test [rcx], rax
    "ebe6"  # jmp again
    "4829c1"  # last: sub rcx, rax
    "488501"  # test [rcx], rax
    "59"  # pop rcx
    "58"  # pop rax
    "c3"  # ret
)
_X86_TEXT = f'[{len(_X86_CODE)} x i8] c"' + "".join(f"\\{byte:02x}" for byte in _X86_CODE) + '"'

NONE = Probe('"no-stack-arg-probe"')
WINDOWS = {
    # LLVM writes no inline probes for x86 on Windows, and llvmlite has an assembler only for its own machine.
    "x86_64": Probe(
        '"probe-stack"="strop.chkstk"',
        f"define internal void @strop.chkstk() naked nounwind prologue {_X86_TEXT} {{ unreachable }}",
    ),
    # Half a page, since LLVM may leave the last 1,024 bytes of the calling frame untouched.
    "aarch64": Probe('"probe-stack"="inline-asm" "stack-probe-size"="2048"'),
}
