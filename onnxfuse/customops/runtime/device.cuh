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

OF_INLINE u32 of_divide(u32 n, const of_axis &by) {
    return (__umulhi(n, (u32)by.magic) + n) >> (u32)by.shift;
}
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

// Neighbouring elements, which one instruction of up to 16 bytes moves. Narrow ones stay together in words
// until they are used: taking them apart any sooner would wait for the load.
template <class T, int Lanes>
struct of_pack {
    template <bool Shares, class = void>
    struct word_for {
        typedef T type;
    };
    template <class Unused>
    struct word_for<true, Unused> {
        typedef u32 type;
    };
    static constexpr int bits = 8 * sizeof(T), bytes = sizeof(T) * Lanes;
    static constexpr int each = sizeof(T) < 4 && bytes >= 4 ? 4 / sizeof(T) : 1;
    typedef typename word_for<(each > 1)>::type Word;
    struct alignas(bytes) {
        Word word[Lanes / each];
    } all;

    OF_INLINE T operator[](int k) const {
        if constexpr (each > 1)
            return (T)(all.word[k / each] >> k % each * bits & (1u << bits) - 1);
        else
            return all.word[k];
    }

    // The lanes are set in order.
    OF_INLINE void set(int k, T value) {
        if constexpr (each > 1)
            all.word[k / each] =
                (k % each ? all.word[k / each] : 0) | ((u32)value & (1u << bits) - 1) << k % each * bits;
        else
            all.word[k] = value;
    }

    OF_INLINE void read(const T *from) { all = *(const decltype(all) *)from; }
    OF_INLINE void write(T *to) const { *(decltype(all) *)to = all; }

    // These two take any stride and alignment.
    OF_INLINE void gather(const T *from, int stride) {
        if (stride == 1 && (u64)from % bytes == 0) return read(from);
        OF_UNROLLED for (int k = 0; k < Lanes; k++) set(k, from[k * stride]);
    }

    OF_INLINE void scatter(T *to, int stride) const {
        if (stride == 1 && (u64)to % bytes == 0) return write(to);
        OF_UNROLLED for (int k = 0; k < Lanes; k++) to[k * stride] = (*this)[k];
    }
};

#define OF_ENTRY(name, plan_type, threads)                     \
    extern "C" __global__ void __launch_bounds__(threads) name(plan_type const __grid_constant__ plan)
