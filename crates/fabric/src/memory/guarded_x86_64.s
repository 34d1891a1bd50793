// See guarded.rs. Arguments are in rdi, rsi, rdx and rcx.
.pushsection .text.cordage_guarded, "ax", @progbits
.macro cordage_entry name
    .globl \name
    .hidden \name
    \name:
.endm

.p2align 6
cordage_entry cordage_guarded_start
cordage_entry cordage_guarded_copy
    xor eax, eax
    cmp rdx, 16
    ja .Lover_16
    cmp edx, 8
    jb .Lunder_8
    mov rcx, [rsi]
    mov rsi, [rsi + rdx - 8]
    mov [rdi], rcx
    mov [rdi + rdx - 8], rsi
    ret
.Lunder_8:
    cmp edx, 4
    jb .Lunder_4
    mov ecx, [rsi]
    mov esi, [rsi + rdx - 4]
    mov [rdi], ecx
    mov [rdi + rdx - 4], esi
    ret
.Lunder_4:
    sub edx, 1
    jb .Ldone
    mov cl, [rsi + rdx]
    mov [rdi + rdx], cl
    jmp .Lunder_4
.Lover_16:
    cmp rdx, 128
    jb .Lby_16
    movzx r9d, cl
    test cl, cl
    jnz .Lby_128
.Lby_16:
    movups xmm1, [rsi + rdx - 16]
    lea rdx, [rdi + rdx - 16]
.Lnext_16:
    movups xmm0, [rsi]
    movups [rdi], xmm0
    add rsi, 16
    add rdi, 16
    cmp rdi, rdx
    jb .Lnext_16
    movups [rdx], xmm1
.Ldone:
    ret
.Lby_128:
    // An unaligned front, aligned stores, and an unaligned back that overlaps them.
    lea r8, [rsi + rdx - 128]
    lea rdx, [rdi + rdx - 128]
    mov rcx, rdi
    neg rcx
    and ecx, 31
    jz .Laligned
    vmovdqu ymm0, [rsi]
    vmovdqu [rdi], ymm0
    add rdi, rcx
    add rsi, rcx
.Laligned:
    cmp rdi, rdx
    jae .Lback_128
    cmp r9b, 1
    jne .Lstream_128
.p2align 5
// Prefetching the source costs a fifth of the speed where the writer has bypassed the cache.
.Lnext_128:
    vmovdqu ymm0, [rsi]
    vmovdqu ymm1, [rsi + 32]
    vmovdqu ymm2, [rsi + 64]
    vmovdqu ymm3, [rsi + 96]
    vmovdqa [rdi], ymm0
    vmovdqa [rdi + 32], ymm1
    vmovdqa [rdi + 64], ymm2
    vmovdqa [rdi + 96], ymm3
    sub rsi, -128
    sub rdi, -128
    cmp rdi, rdx
    jb .Lnext_128
.Lback_128:
    vmovdqu ymm0, [r8]
    vmovdqu ymm1, [r8 + 32]
    vmovdqu ymm2, [r8 + 64]
    vmovdqu ymm3, [r8 + 96]
    vmovdqu [rdx], ymm0
    vmovdqu [rdx + 32], ymm1
    vmovdqu [rdx + 64], ymm2
    vmovdqu [rdx + 96], ymm3
    vzeroupper
    ret
.p2align 5
.Lstream_128:
    vmovdqu ymm0, [rsi]
    vmovdqu ymm1, [rsi + 32]
    vmovdqu ymm2, [rsi + 64]
    vmovdqu ymm3, [rsi + 96]
    vmovntdq [rdi], ymm0
    vmovntdq [rdi + 32], ymm1
    vmovntdq [rdi + 64], ymm2
    vmovntdq [rdi + 96], ymm3
    sub rsi, -128
    sub rdi, -128
    cmp rdi, rdx
    jbe .Lstream_128
    sfence
    // An ordinary store would have to fetch a line that has just been streamed.
    sub rdx, -128
    cmp rdi, rdx
    lea rdx, [rdx - 128]
    jb .Lback_128
    vzeroupper
    ret

.p2align 4
cordage_entry cordage_guarded_string
    mov rcx, rdx
    rep movsb
    xor eax, eax
    ret

.p2align 4
cordage_entry cordage_guarded_move
    xor eax, eax
    cmp edx, 4
    jbe .Lmove_short
    mov rcx, [rsi]
    mov [rdi], rcx
    ret
.Lmove_short:
    jb .Lmove_1
    mov ecx, [rsi]
    mov [rdi], ecx
    ret
.Lmove_1:
    mov cl, [rsi]
    mov [rdi], cl
    ret

cordage_entry cordage_guarded_compare_swap
    mov rax, rsi
    lock cmpxchg [rdi], rdx
    mov [rcx], rax
    xor eax, eax
    ret

cordage_entry cordage_guarded_fault
    sfence
    mov eax, 1
    ret
.purgem cordage_entry
.popsection
