/* A 64 kB ROM in place of a PC's BIOS. It enters 64-bit mode, enables the vector registers, reads the disk's first
 * SECTORS to the address PROGRAM, and calls that. (Bochs's own optramimage spoils a file over 128 kB.) */
#define AT(label) (0xF0000 + label - rom) /* where the ROM is seen, below 1 MB */

    .code16
rom:
    cli
    /* Page tables at 0x1000, 0x2000 and 0x3000 map the first gigabyte to itself, in pages of 2 MB. */
    xor %di, %di
    xor %al, %al
    mov $0x4000, %cx
    rep stosb /* memory starts out as anything */
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x4000, %di
    jne 1b
    mov $0x1000, %eax
    mov %eax, %cr3

    mov $0x40620, %eax /* OSXSAVE, OSXMMEXCPT, OSFXSR, PAE */
    mov %eax, %cr4
    mov $0xC0000080, %ecx /* EFER */
    rdmsr
    or $0x100, %eax /* long mode */
    wrmsr
    lgdtl %cs:(gdt_pointer - rom)
    mov $0x80000033, %eax /* paging, the FPU, protection */
    mov %eax, %cr0
    ljmpl $8, $AT(long_mode)

    .code64
long_mode:
    mov $0xD, %eax /* which registers the CPU has */
    xor %ecx, %ecx
    cpuid
    and $0xE7, %eax /* x87, SSE, AVX and the three parts of AVX-512 */
    xor %edx, %edx
    xor %ecx, %ecx
    xsetbv

    mov $PROGRAM, %edi
    xor %ebx, %ebx /* the sector's number */
next_sector:
    mov $0x1F2, %dx /* ATA's registers follow each other: the count, 28 bits of sector number, the command */
    mov $1, %al
    out %al, %dx
    lea 0xE0000000(%ebx), %eax
    .rept 4
    inc %dx
    out %al, %dx
    shr $8, %eax
    .endr
    inc %dx
    mov $0x20, %al /* read */
    out %al, %dx
2:  in %dx, %al
    test $8, %al /* whether the data is ready */
    jz 2b
    mov $0x1F0, %dx
    mov $256, %ecx
    rep insw
    inc %ebx
    cmp $SECTORS, %ebx
    jne next_sector

    mov $PROGRAM, %eax
    mov %rax, %rsp /* the stack lies below the program */
    call *%rax

    .balign 8
gdt:
    .quad 0, 0x00209B0000000000 /* 64-bit code */
gdt_pointer:
    .word 15
    .long AT(gdt)

    .code16
    .org 0xFFF0 /* where a CPU starts */
    ljmp $0xF000, $0
    .org 0x10000
