// See guarded.rs. Arguments are in x0 to x3.
.pushsection .text.cordage_guarded, "ax", @progbits
.macro cordage_entry name
    .globl \name
    .hidden \name
    \name:
.endm

.p2align 6
cordage_entry cordage_guarded_start
cordage_entry cordage_guarded_copy
    b 2f
1:  ldp q0, q1, [x1], #32
    stp q0, q1, [x0], #32
    sub x2, x2, #32
2:  cmp x2, #32
    b.hs 1b
    b 4f
3:  ldr x3, [x1], #8
    str x3, [x0], #8
    sub x2, x2, #8
4:  cmp x2, #8
    b.hs 3b
    cbz x2, 6f
5:  ldrb w3, [x1], #1
    strb w3, [x0], #1
    subs x2, x2, #1
    b.ne 5b
6:  mov w0, #0
    ret

cordage_entry cordage_guarded_move
    cmp x2, #4
    b.hi 3b
    b.lo 5b
    ldr w3, [x1]
    str w3, [x0]
    b 6b

cordage_entry cordage_guarded_compare_swap
7:  ldaxr x4, [x0]
    cmp x4, x1
    csel x5, x2, x4, eq
    stlxr w6, x5, [x0]
    cbnz w6, 7b
    str x4, [x3]
    b 6b

cordage_entry cordage_guarded_fault
    mov w0, #1
    ret
.purgem cordage_entry
.popsection
