// Lets a host compiler take generated CUDA source. threads.cpp runs each of a block's threads as a fiber.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __global__ __attribute__((visibility("default")))
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__ &  // so that every kernel takes one pointer
#define __shared__ static    // one block runs at a time

struct shim_index {
    unsigned x;
};

#pragma GCC visibility push(default)
extern "C" {
extern shim_index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
// Every thread of the warp must call it. Returns what the thread in that lane passed.
uint64_t shim_exchange(uint64_t value, unsigned lane);
}
#pragma GCC visibility pop

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shim_exchange(bits, threadIdx.x % 32 ^ distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

// On a GPU these are made of its own instructions.
inline float of_ratio(float a, float b) { return a / b; }
inline float of_from_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t of_to_half(float a) { return __builtin_bit_cast(uint16_t, (_Float16)a); }
