// Which of the compiled instruction sets this CPU and its operating system can run.

#include "kernel.h"

#ifdef __x86_64__
#include <cpuid.h>

static int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int onnxfuse_isa(void) {
    enum { BASELINE, AVX2, AVX512 };
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
    unsigned a, b, c, d, saved;
    __cpuid(1, a, b, c, d);
    if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return BASELINE;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(saved, YMM_STATE) || !has(b, bit_AVX2))
        return BASELINE;
    const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return has(saved, ZMM_STATE) && has(b, avx512) ? AVX512 : AVX2;
}
#else
int onnxfuse_isa(void) { return 0; }
#endif
