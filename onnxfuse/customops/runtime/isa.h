// The instruction set that this file is being compiled for.
#pragma once

#if defined __AVX512F__
#define OF_REGISTER 64
#define OF_FOR_ISA(name) name##_avx512
#elif defined __AVX2__
#define OF_REGISTER 32
#define OF_FOR_ISA(name) name##_avx2
#else
#define OF_REGISTER 16
#define OF_FOR_ISA(name) name##_baseline
#endif
