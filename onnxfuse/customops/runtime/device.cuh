// The loops of a CUDA kernel, around a generated function for one element. cuda.c chooses and launches them.
#pragma once

#include "primitives.cuh"

#define OF_THREADS 128  // as in cuda.c
#define OF_UNROLLED _Pragma("unroll")
#define OF_ROLLED _Pragma("unroll 1")

// n / size is (the high half of n * magic, plus n) >> shift, for an n whose top bit is clear.
struct of_axis {
    u64 size, magic, shift;
};

// A kernel's one parameter: kernel.h's of_loop, with strides in elements. Axes past `rank` have stride 0.
template <int Operands, int Rank>
struct of_plan {
    static constexpr int most_axes = Rank;
    u64 total, rank;
    of_axis axes[Rank];
    void *data[Operands];
    i64 strides[Rank][Operands];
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

    template <class T>
    OF_INLINE T *address(int operand) const {
        Index offset = 0;
        OF_UNROLLED for (int axis = 0; axis < Plan::most_axes; axis++)
            offset += index[axis] * (Index)plan.strides[axis][operand];
        return (T *)plan.data[operand] + of_signed(offset);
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
};

// How an operand is expected to lie. Only the loop over packs relies on it, and cuda.c checks it first.
enum of_layout { OF_DENSE, OF_UNIFORM, OF_STRIDED, OF_STORED };

template <class T, int Number, of_layout Layout>
struct of_operand {
    typedef T type;
    static constexpr int number = Number;
    static constexpr of_layout layout = Layout;
};
template <class T, int Number> using of_dense = of_operand<T, Number, OF_DENSE>;
template <class T, int Number> using of_uniform = of_operand<T, Number, OF_UNIFORM>;
template <class T, int Number> using of_strided = of_operand<T, Number, OF_STRIDED>;
template <class T, int Number> using of_stored = of_operand<T, Number, OF_STORED>;

// A thread's registers for one operand: `Depth` packs, all loaded before the first is used.
template <class Operand, int Lanes, int Depth>
struct of_held {
    typedef typename Operand::type T;
    static constexpr int number = Operand::number;
    of_pack<T, Lanes> packs[Depth];

    template <class Position>
    OF_INLINE void fetch(int depth, const Position &at) {
        of_pack<T, Lanes> &pack = packs[depth];
        const T *from = at.template address<T>(number);
        if constexpr (Lanes == 1) {
            if (Operand::layout != OF_STORED) pack.lane[0] = at.plan.data[number] ? *from : T();
        } else if constexpr (Operand::layout == OF_DENSE) {
            pack.read((const T *)at.plan.data[number] + at.flat);
        } else if constexpr (Operand::layout == OF_UNIFORM) {
            const T same = *from;
            OF_UNROLLED for (int lane = 0; lane < Lanes; lane++) pack.lane[lane] = same;
        } else if constexpr (Operand::layout == OF_STRIDED) {
            const int stride = at.plan.strides[0][number];
            if (stride == 1 && (u64)from % pack.bytes == 0)
                pack.read(from);
            else
                OF_UNROLLED for (int lane = 0; lane < Lanes; lane++) pack.lane[lane] = from[lane * stride];
        }
    }

    template <class Position>
    OF_INLINE void put(int depth, const Position &at) const {
        if constexpr (Operand::layout == OF_STORED)
            if (Lanes > 1 || at.plan.data[number]) packs[depth].write((T *)at.plan.data[number] + at.flat);
    }
};

template <auto Element, class Index, class Plan, class... Held>
OF_INLINE void of_one(const Plan &plan, Index flat, Held... held) {
    const of_position<Index, Plan> at(plan, flat);
    (held.fetch(0, at), ...);
    Element(held.packs[0].lane[0]...);
    (held.put(0, at), ...);
}

// Each thread takes `Depth` packs a block's width apart, so that a warp's accesses are contiguous.
template <auto Element, class Index, int Lanes, int Depth, class... Operand>
struct of_map {
    template <class Plan>
    static OF_INLINE void run(const Plan &plan) {
        loop(plan, of_held<Operand, Lanes, Depth>()...);
    }

    template <class Plan, class... Held>
    static OF_INLINE void loop(const Plan &plan, Held... held) {
        typedef of_position<Index, Plan> position;
        constexpr bool flat = Lanes == 1 || ((Operand::layout == OF_DENSE || Operand::layout == OF_STORED) && ...);
        constexpr Index apart = OF_THREADS * Lanes;
        const Index total = plan.total, step = gridDim.x * apart * Depth;
        for (Index start = blockIdx.x * apart * Depth + threadIdx.x * Lanes; start < total; start += step) {
            unsigned whole = 0;
            OF_UNROLLED for (int depth = 0; depth < Depth; depth++) {
                const position at(plan, start + depth * apart);
                if (at.flat + Lanes > total || !(flat || at.index[0] + Lanes <= (Index)plan.axes[0].size)) continue;
                whole |= 1 << depth;
                (held.fetch(depth, at), ...);
            }
            OF_UNROLLED for (int depth = 0; depth < Depth; depth++) {
                if (!(whole >> depth & 1)) continue;
                OF_UNROLLED for (int lane = 0; lane < Lanes; lane++) Element(held.packs[depth].lane[lane]...);
                const position at(plan, start + depth * apart);
                (held.put(depth, at), ...);
            }
            // A pack that runs over the end of a row goes element by element.
            if constexpr (Lanes > 1)
                if (whole != (1 << Depth) - 1) OF_ROLLED for (int k = 0; k < Depth * Lanes; k++) {
                    const Index element = start + k / Lanes * apart + k % Lanes;
                    if (!(whole >> k / Lanes & 1) && element < total)
                        of_one<Element>(plan, element, of_held<Operand, 1, 1>()...);
                }
        }
    }
};

// As many elements as fill 16 bytes with the widest operand.
template <class... Operand>
constexpr int of_lanes = [] {
    int widest = 1;
    ((widest = sizeof(typename Operand::type) > widest ? sizeof(typename Operand::type) : widest), ...);
    return 16 / widest;
}();

#define OF_ENTRY(name, plan_type, ...)                                                                   \
    extern "C" __global__ void __launch_bounds__(OF_THREADS) name(plan_type const __grid_constant__ plan) { \
        __VA_ARGS__::run(plan);                                                                          \
    }

#define OF_MAP(stem, element, operands, rank, depth, ...)                                                \
    typedef of_plan<operands, rank> element##_plan;                                                      \
    OF_ENTRY(stem##_packs, element##_plan, of_map<element, u32, of_lanes<__VA_ARGS__>, depth, __VA_ARGS__>) \
    OF_ENTRY(stem##_elements, element##_plan, of_map<element, u32, 1, 2 * depth, __VA_ARGS__>)           \
    OF_ENTRY(stem##_elements64, element##_plan, of_map<element, u64, 1, 2 * depth, __VA_ARGS__>)
