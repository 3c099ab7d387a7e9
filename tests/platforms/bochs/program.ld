/* One flat image, with the entry first. */
ENTRY(start)
SECTIONS {
    . = PROGRAM;
    .text : { *(.text.start) *(.text*) }
    .rodata : { *(.rodata*) }
    .data : { *(.data*) *(.bss*) }
    /DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) }
}
