// Which of the compiled instruction sets this CPU and its operating system can run.

#include "tiling.h"

#ifdef __x86_64__
#include <cpuid.h>

enum { BASELINE, AVX2, AVX512 };

static int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int onnxfuse_isa(void) {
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

// Every other CPU with AVX-512 has VBMI. The answer is kept, since in a virtual machine asking is slow.
int of_is_skylake(int isa) {
    static unsigned known;
    if (isa != AVX512) return 0;
    unsigned a, b, d, features = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!features) {
        __cpuid_count(7, 0, a, b, features, d);
        __atomic_store_n(&known, features | 1, __ATOMIC_RELAXED);
    }
    return !has(features, bit_AVX512VBMI);
}
#else
int onnxfuse_isa(void) { return 0; }
int of_is_skylake(int isa) { return (void)isa, 0; }
#endif
