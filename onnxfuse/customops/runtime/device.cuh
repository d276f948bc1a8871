// What every CUDA loop is made of: the kernel's parameter, positions, operands and packs.
#pragma once

#include "geometry.h"
#include "primitives.cuh"

#define OF_UNROLLED _Pragma("unroll")
#define OF_ROLLED _Pragma("unroll 1")

// A kernel's one parameter: kernel.h's of_loop. Axes past `rank` have stride 0.
template <int Operands, int Rank>
struct of_plan : of_geometry {
    static constexpr int most_axes = Rank;
    of_axis axes[Rank];
    i64 start[Operands];
    i64 strides[Operands][Rank];
};

enum of_access { OF_LOAD, OF_INDEX, OF_STORE };
// How an operand is expected to lie. A loop that relies on it is chosen only after cuda.c has checked it.
enum of_layout { OF_DENSE, OF_UNIFORM, OF_ACROSS, OF_STRIDED };

template <class T, int Number, of_access Access, of_layout Layout>
struct of_operand {
    typedef T type;
    static constexpr int number = Number;
    static constexpr of_access access = Access;
    static constexpr of_layout layout = Layout;
};

OF_INLINE u32 of_divide(u32 n, const of_axis &by) { return (__umulhi(n, (u32)by.magic) + n) >> (u32)by.shift; }
OF_INLINE u64 of_divide(u64 n, const of_axis &by) { return (__umul64hi(n, by.magic) + n) >> (u32)by.shift; }
OF_INLINE i32 of_signed(u32 offset) { return offset; }
OF_INLINE i64 of_signed(u64 offset) { return offset; }

// An element's place in a loop: its number, and its index along each axis.
template <class Index, class Plan>
struct of_position {
    const Plan &plan;
    Index flat, index[Plan::most_axes];

    OF_INLINE of_position(const Plan &plan, Index flat) : plan(plan), flat(flat) {
        OF_UNROLLED for (int axis = 0; axis < Plan::most_axes; axis++) {
            const bool more = axis + 1 < Plan::most_axes && axis + 1 < (int)plan.rank;
            const Index outer = more ? of_divide(flat, plan.axes[axis]) : 0;
            index[axis] = flat - outer * (Index)plan.axes[axis].size;
            flat = outer;
        }
    }

    template <class Operand>
    OF_INLINE typename Operand::type *address() const {
        Index offset = 0;
        OF_UNROLLED for (int axis = 0; axis < Plan::most_axes; axis++)
            offset += index[axis] * (Index)plan.strides[Operand::number][axis];
        return (typename Operand::type *)plan.start[Operand::number] + of_signed(offset);
    }

    // An operand that this run does not need reads as 0, and is not written.
    template <class Operand>
    OF_INLINE typename Operand::type get() const {
        if constexpr (Operand::access == OF_INDEX) {
            u64 value = plan.start[Operand::number];
            OF_UNROLLED for (int axis = 0; axis < Plan::most_axes; axis++)
                value += (u64)index[axis] * plan.strides[Operand::number][axis];
            return value;
        } else {
            return plan.start[Operand::number] ? *address<Operand>() : typename Operand::type();
        }
    }

    template <class Operand>
    OF_INLINE void put(typename Operand::type value) const {
        if (plan.start[Operand::number]) *address<Operand>() = value;
    }
};

// Neighbouring elements. They move as whole words, which makes one instruction of up to 16 bytes.
template <class T, int Lanes>
struct of_pack {
    static constexpr int bytes = sizeof(T) * Lanes;
    template <class Word>
    struct alignas(bytes) words {
        Word word[bytes / sizeof(Word)];
    };
    T lane[Lanes];

    OF_INLINE void read(const T *from) {
        if constexpr (bytes >= 4)
            *this = of_same_bits<of_pack>(*(const words<u32> *)from);
        else
            *this = of_same_bits<of_pack>(*(const words<T> *)from);
    }

    OF_INLINE void write(T *to) const {
        if constexpr (bytes >= 4)
            *(words<u32> *)to = of_same_bits<words<u32>>(*this);
        else
            *(words<T> *)to = of_same_bits<words<T>>(*this);
    }

    // These two take any stride and alignment, and only the first `count` lanes.
    OF_INLINE void gather(const T *from, int stride, int count) {
        if (count >= Lanes && stride == 1 && (u64)from % bytes == 0) return read(from);
        OF_UNROLLED for (int k = 0; k < Lanes; k++) lane[k] = k < count ? from[k * stride] : T();
    }

    OF_INLINE void scatter(T *to, int stride, int count) const {
        if (count >= Lanes && stride == 1 && (u64)to % bytes == 0) return write(to);
        OF_UNROLLED for (int k = 0; k < Lanes; k++)
            if (k < count) to[k * stride] = lane[k];
    }

    OF_INLINE void count_from(T first, i64 stride) {
        OF_UNROLLED for (int k = 0; k < Lanes; k++) lane[k] = first + (u64)k * stride;
    }
};

#define OF_ENTRY(name, plan_type, threads)                     \
    extern "C" __global__ void __launch_bounds__(threads) name(plan_type const __grid_constant__ plan)
