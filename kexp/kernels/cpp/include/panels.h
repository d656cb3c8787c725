// A weight as panels: PANEL columns of the result wide, K deep and contiguous.
#pragma once
#include "stage.h"
#include "tasks.h"

namespace kexp {
namespace {

template <class T> using Packed = typename Either<same<T, bfloat16>, pair, T>::type;

// A float32 weight is packed in a 16-bit type that holds every value exactly, if there is one.
enum Storage : int64_t { OWN_TYPE, AS_BFLOAT16, AS_FLOAT16 };

// The start of a packed weight. Its panels follow.
struct alignas(CACHE_LINE) Header { Storage storage; };

// One of the strides is 1.
template <class T>
struct Weight {
    const T* data;
    int64_t n, k, n_stride, k_stride;

    int64_t panels() const { return pieces(n, PANEL); }
    int64_t steps() const { return pieces(k, TERMS<Packed<T>>); }
    static int64_t step_bytes(Storage storage) { return PANEL * (storage == OWN_TYPE ? sizeof(Packed<T>) : 2); }
    int64_t offset(Storage storage, int64_t panel, int64_t term = 0) const {
        return sizeof(Header) + (panel * steps() + term / TERMS<Packed<T>>) * step_bytes(storage);
    }
};

template <class Half>
bool holds_exactly(const Weight<float>& weight, int64_t threads) {
    const bool by_row = weight.k_stride == 1;
    const int64_t lines = by_row ? weight.n : weight.k, length = by_row ? weight.k : weight.n;
    bool holds = true;
    parallel(threads_for(lines * length / LANES, threads), [&](int thread, int team) {
        for (int64_t line = lines * thread / team; line < lines * (thread + 1) / team; line++) {
            const float* const from = weight.data + line * (by_row ? weight.n_stride : weight.k_stride);
            ivec lost = {};
            for (int64_t i = 0; i < length; i += LANES) {
                const vec values = load(from + i, least(length - i, LANES));
                lost |= (ivec)values ^ (ivec)round_to<Half>(values);
            }
            if (reduce_max(lost ? splat(1) : vec{})) return __atomic_store_n(&holds, false, __ATOMIC_RELAXED);
        }
    });
    return holds;
}

template <class T>
Storage narrowest_storage(const Weight<T>& weight, int64_t threads) {
    if constexpr (same<T, float>) {
        if (holds_exactly<bfloat16>(weight, threads)) return AS_BFLOAT16;
        if (holds_exactly<float16>(weight, threads)) return AS_FLOAT16;
    }
    return OWN_TYPE;
}

// Calls `use` with the address as a pointer to a 16-bit storage's type.
template <class Use>
KEXP_INLINE void as_stored(Storage storage, const char* address, Use use) {
    if (storage == AS_BFLOAT16) use((bfloat16*)address);
    else use((float16*)address);
}

template <class To, class From>
void convert_steps(To* to, const From* from, int64_t steps) {
    for (int64_t i = 0; i < steps * PANEL; i += LANES) store(to + i, load(from + i));
}

// Copies `depth` terms of a panel, from term `first` on.
template <class T>
__attribute__((noinline))
void pack_piece(Packed<T>* to, const Weight<T> weight, int64_t panel, int64_t first, int64_t depth) {
    const T* from = weight.data + panel * PANEL * weight.n_stride + first * weight.k_stride;
    const int64_t columns = least(PANEL, weight.n - panel * PANEL);
    if (weight.k_stride == 1) stage_transposed(to, from, weight.n_stride, columns, depth);
    else stage_steps(to, PANEL, from, weight.k_stride, depth, columns);
}

template <class T>
void pack(char* to, Weight<T> weight, Storage storage, int64_t threads) {
    reinterpret_cast<Header*>(to)->storage = storage;
    Tasks tasks(weight.panels(), threads_for(weight.n * weight.k, threads));
    parallel(tasks.threads, [&](int thread, int team) {
        Scratch<float> wide(storage == OWN_TYPE ? 0 : weight.k * PANEL);
        tasks.work(thread, team, [&](int64_t panel) {
            char* const place = to + weight.offset(storage, panel);
            if (storage == OWN_TYPE) return pack_piece(reinterpret_cast<Packed<T>*>(place), weight, panel, 0, weight.k);
            if constexpr (same<T, float>) {
                if (panel + 1 == weight.panels()) __builtin_memset(wide.data, 0, weight.k * PANEL * sizeof(float));
                pack_piece(wide.data, weight, panel, 0, weight.k);
                as_stored(storage, place, [&](auto* narrow) { convert_steps(narrow, wide.data, weight.k); });
            }
        });
    });
}

}  // namespace
}  // namespace kexp
