// The loops of a nest that reduces. A team of threads takes each row through all of the generated passes.
//
// A held row is loaded once, into registers. A chunked row goes through the same registers a part at a time,
// in each pass. The one reduced axis of both is the plan's first. A streamed row may lie in any way.
#pragma once

#include "device.cuh"
#include "folds.h"

enum of_manner { OF_HELD, OF_CHUNKED, OF_STREAMED };

template <class T>
OF_INLINE T of_combine(int fold, T a, T b) {
    return OF_COMBINE(fold, a, b);
}
OF_INLINE i64 of_combine(int fold, i64 a, i64 b) {
    return fold >= OF_MAX ? OF_COMBINE(OF_PEAK, a, b) : OF_COMBINE(fold, (u64)a, (u64)b);
}

OF_INLINE u64 *of_exchange() {
    __shared__ u64 words[OF_MOST_THREADS];
    return words;
}

// One of the elements that a thread holds.
struct of_slot {
    int number;
    bool exists;
};

// A thread's share of a row: `count` elements from `first` on, alone or in packs, a team's width apart.
struct of_share {
    int first, count;
};

// `Slots` is how many elements of each operand a thread has registers for, in packs of `Lanes`.
template <class Plan, class Index, of_manner Manner, int Lanes, int Slots>
struct of_team {
    static constexpr of_manner manner = Manner;
    static constexpr int lanes = Lanes, slots = Slots;
    typedef of_position<Index, Plan> position;
    const Plan &plan;
    const bool together = Manner == OF_HELD || plan.together, packed = plan.packed;
    const u32 size = plan.team, columns = plan.columns, within = plan.within;
    const u32 member = (threadIdx.x & within) >> __ffs(columns) - 1;
    Index part, row;
    // A team past the last row goes through the motions, for the sake of the barriers.
    const bool active = row < plan.rows;
    const Index length = active ? plan.length : 0;
    const position base{plan, active ? row * (Index)(plan.length + !plan.length) : 0};

    OF_INLINE of_team(const Plan &plan, Index block, Index part)
        : plan(plan),
          part(part),
          row(block * (Index)plan.block_rows + ((threadIdx.x & ~within) >> __ffs(size) - 1) +
              (threadIdx.x & columns - 1)) {}

    OF_INLINE bool leads() const { return active && !member; }

    OF_INLINE of_share share(u32 start) const {
        const u32 left = length - start, run = packed ? Lanes : 1;
        const u32 runs = of_divide((packed ? left / Lanes : left) + size - 1 - member, plan.by_team);
        return {(int)(start + member * run), (int)(runs * run)};
    }

    // `rows` are those that the pass loads and stores.
    template <class Pass, class... Row>
    OF_INLINE void each(unsigned stores, Pass pass, Row &...rows) const {
        const auto take = [&](of_share mine) {
            (rows.fetch(mine), ...);
            OF_UNROLLED for (int slot = 0; slot < Slots; slot++) pass(of_slot{slot, slot < mine.count});
            (rows.flush(mine), ...);
        };
        const Index span = size * Slots, step = span * plan.parts;
        if constexpr (Manner == OF_HELD) {
            take(share(0));
        } else if (!(stores & plan.wanted)) {
        } else if constexpr (Manner == OF_CHUNKED) {
            OF_ROLLED for (u32 start = part * span; start < length; start += step) take(share(start));
        } else {
            _Pragma("unroll 2") for (Index k = part * span + member; k < length; k += step)
                pass(position(plan, base.flat + k));
        }
    }

    template <class Pass>
    OF_INLINE void once(unsigned stores, Pass pass) const {
        if (leads() && stores & plan.wanted) pass();
    }
    template <class Operand>
    OF_INLINE auto first() const {
        return base.template get<Operand>();
    }
    template <class Operand>
    OF_INLINE void put_first(typename Operand::type value) const {
        base.template put<Operand>(value);
    }

    // Every member gets the same bits: first within warps, and then across them.
    template <class T>
    OF_INLINE T combined(int fold, T value) const {
        const u32 span = size * columns;
        OF_UNROLLED for (u32 distance = 1; distance < 32; distance *= 2) {
            if (distance < columns || distance >= span) continue;
            const T other = __shfl_xor_sync(~0u, value, distance);
            const bool swaps = fold >= OF_MAX && threadIdx.x & distance;  // of two zeros, the order picks one
            value = swaps ? of_combine(fold, other, value) : of_combine(fold, value, other);
        }
        if (span <= 32) return value;
        *(T *)&of_exchange()[threadIdx.x] = value;
        __syncthreads();
        const u64 *warps = of_exchange() + (threadIdx.x & ~within) + threadIdx.x % 32;
        value = *(const T *)warps;
        OF_ROLLED for (u32 k = 32; k < span; k += 32)
            value = of_combine(fold, value, *(const T *)(warps + k));
        __syncthreads();
        return value;
    }
};

// A thread's part of one operand's row.
template <class Operand, class Team>
struct of_row {
    typedef typename Operand::type T;
    static constexpr int lanes = Team::lanes, packs = Team::slots / lanes;
    const Team &team;
    of_pack<T, lanes> held[packs];

    OF_INLINE of_row(const Team &team) : team(team) {
        if constexpr (Team::manner != OF_STREAMED && Operand::layout == OF_UNIFORM)
            set(0, team.template first<Operand>());
        else if constexpr (Team::manner == OF_HELD)
            load(team.share(0));
    }

    OF_INLINE T get(int slot) const { return held[slot / lanes][slot % lanes]; }
    OF_INLINE void set(int slot, T value) { held[slot / lanes].set(slot % lanes, value); }
    OF_INLINE i64 stride() const { return team.plan.strides[Operand::number][0]; }
    OF_INLINE bool is_needed() const { return Team::manner == OF_HELD || team.plan.start[Operand::number]; }

    // Loads or stores a share. What does not exist reads as 0.
    OF_INLINE void move(of_share mine) {
        constexpr bool stores = Operand::access == OF_STORE;
        const int count = is_needed() ? mine.count : 0;
        T *const row = team.base.template address<Operand>();
        if (team.packed) {
            OF_UNROLLED for (int k = 0; k < packs; k++) {
                T *const place = row + (mine.first + k * lanes * team.size);
                if (!stores) held[k] = {};
                if (k * lanes < count) stores ? held[k].write(place) : held[k].read(place);
            }
        } else {
            const u32 first = mine.first * (u32)stride(), apart = team.size * (u32)stride();
            OF_UNROLLED for (int k = 0; k < Team::slots; k++) {
                const i32 offset = first + k * apart;
                if (!stores) set(k, k < count ? row[offset] : T());
                if (stores && k < count) row[offset] = get(k);
            }
        }
    }

    OF_INLINE void load(of_share mine) {
        if constexpr (Operand::access == OF_STORE || Operand::layout == OF_UNIFORM) {
        } else if constexpr (Operand::access == OF_INDEX) {
            OF_UNROLLED for (int k = 0; k < Team::slots; k++) {
                const u32 further = team.packed ? k / lanes * lanes * team.size + k % lanes : k * team.size;
                set(k, team.template first<Operand>() + (u64)(mine.first + further) * stride());
            }
        } else {
            move(mine);
        }
    }

    OF_INLINE void fetch(of_share mine) {
        if constexpr (Team::manner == OF_CHUNKED) load(mine);
    }
    OF_INLINE void flush(of_share mine) {
        if constexpr (Operand::access == OF_STORE) move(mine);
    }

    OF_INLINE T operator[](of_slot at) const { return get(Operand::layout == OF_UNIFORM ? 0 : at.number); }
    OF_INLINE T operator[](const typename Team::position &at) const { return at.template get<Operand>(); }
    OF_INLINE void put(of_slot at, T value) { set(at.number, value); }
    OF_INLINE void put(const typename Team::position &at, T value) { at.template put<Operand>(value); }
};

template <class Operand, int Fold, class Team>
struct of_total {
    typedef typename Operand::type T;
    static constexpr bool held = Team::manner == OF_HELD;
    const Team &team;
    T value;

    OF_INLINE of_total(const Team &team, T identity) : team(team), value(identity) {}
    OF_INLINE void put(of_slot at, T element) {
        value = at.exists ? of_combine(Fold, value, element) : value;
    }
    OF_INLINE void put(const typename Team::position &, T element) {
        value = of_combine(Fold, value, element);
    }

    OF_INLINE T &partial(u64 parts, u64 part) const {
        const auto &plan = team.plan;
        return *(T *)((u64 *)plan.partials + ((Operand::number - plan.loads) * plan.rows + team.row) * parts +
                      part);
    }

    OF_INLINE void finish() {
        const auto &plan = team.plan;
        if (!held && !plan.start[Operand::number]) return;
        if (!held && team.active)
            for (u32 k = team.member; k < plan.gathered; k += team.size)
                value = of_combine(Fold, value, partial(plan.gathered, k));
        value = team.combined(Fold, value);
        if (!team.leads()) return;
        if (!held && plan.parts > 1)
            partial(plan.parts, team.part) = value;
        else
            team.template put_first<Operand>(value);
    }
};

// Only with 64-bit indices can there be more work than blocks: a loop over it would cost many registers.
// There are few blocks if a row has parts, so that division is short.
#define OF_TEAMS(name, row, threads, Index, manner, lanes, slots)                     \
    OF_ENTRY(name, row##_plan, threads) {                                             \
        for (Index work = blockIdx.x; work < plan.total; work += gridDim.x) {         \
            const bool parted = manner != OF_HELD && plan.parts > 1;                  \
            const Index block = parted ? (u32)work / (u32)plan.parts : work;          \
            const Index part = parted ? work - block * (Index)plan.parts : 0;         \
            row(of_team<row##_plan, Index, manner, lanes, slots>(plan, block, part)); \
            if (sizeof(Index) < 8) break;                                             \
        }                                                                             \
    }

// A block that is twice as large has half the registers for each thread.
#define OF_REDUCE(stem, row, lanes, slots)                                                            \
    OF_TEAMS(stem##_held, row, OF_MOST_THREADS / 2, u32, OF_HELD, lanes, slots)                       \
    OF_TEAMS(stem##_chunked, row, OF_MOST_THREADS, u32, OF_CHUNKED, lanes, OF_CHUNK(lanes, slots))    \
    OF_TEAMS(stem##_streamed, row, OF_MOST_THREADS / 2, u32, OF_STREAMED, 1, 1)                       \
    OF_TEAMS(stem##_streamed64, row, OF_MOST_THREADS / 2, u64, OF_STREAMED, 1, 1)
