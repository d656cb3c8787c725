// Runs consecutive kernels of a flat forward, with no Python between them. kexp.runtime.sequence writes the table.
#include <string.h>

#include "host.h"

// For each call the table has a `Callee::call`, the number of its arguments, and two words for each argument: an index
// into `values`, and a constant to add to that value.
static bool run_sequence(const int64_t* table, int64_t length, int64_t most_arguments, const int64_t* values) {
    int64_t* arguments = static_cast<int64_t*>(__builtin_alloca(most_arguments * sizeof(int64_t)));
    for (const int64_t* end = table + length; table < end;) {
        const auto call = reinterpret_cast<bool (*)(const int64_t*)>(*table++);
        const int64_t count = *table++;
        for (int64_t place = 0; place < count; place++, table += 2) arguments[place] = values[table[0]] + table[1];
        if (!call(arguments)) return false;
    }
    return true;
}
KEXP_EXPORT(run_sequence)

constexpr int64_t BYTES_PER_THREAD = 64 << 10;  // less is copied before another thread has woken

// Copies rows, indexed by three axes, between any two layouts. Strides are in bytes, and `to` is indexed from `first`
// along the last of the axes, as the end of a KV cache is.
static void copy_rows(
    const char* from, int64_t from_outer, int64_t from_middle, int64_t from_inner,
    char* to, int64_t to_outer, int64_t to_middle, int64_t first,
    int64_t outer, int64_t middle, int64_t inner, int64_t row_bytes, int64_t threads) {
    const int64_t rows = outer * middle * inner, useful = rows * row_bytes / BYTES_PER_THREAD;
    kexp::parallel(useful < threads ? useful : threads, [=](int thread, int team) {
        for (int64_t row = rows * thread / team; row < rows * (thread + 1) / team; row++) {
            const int64_t i = row / inner / middle, j = row / inner % middle, k = row % inner;
            memcpy(to + i * to_outer + j * to_middle + (first + k) * row_bytes,
                   from + i * from_outer + j * from_middle + k * from_inner, row_bytes);
        }
    });
}
KEXP_EXPORT(copy_rows)

// Copies the rows of an embedding table that a matrix of indices names. Strides are in elements.
// Returns false if an index is out of range.
static bool look_up(
    const char* table, int64_t table_rows, int64_t width, int64_t row_stride, int64_t column_stride, int64_t item_bytes,
    const int64_t* indices, int64_t outer, int64_t inner, int64_t outer_stride, int64_t inner_stride,
    char* to, int64_t threads) {
    const int64_t rows = outer * inner, row_bytes = width * item_bytes, useful = rows * row_bytes / BYTES_PER_THREAD;
    bool are_valid = true;
    kexp::parallel(useful < threads ? useful : threads, [&](int thread, int team) {
        for (int64_t row = rows * thread / team; row < rows * (thread + 1) / team; row++) {
            const int64_t index = indices[row / inner * outer_stride + row % inner * inner_stride];
            if (index < 0 || index >= table_rows) return __atomic_store_n(&are_valid, false, __ATOMIC_RELAXED);
            const char* const from = table + index * row_stride * item_bytes;
            if (column_stride == 1) memcpy(to + row * row_bytes, from, row_bytes);
            else for (int64_t at = 0; at < row_bytes; at += item_bytes)
                memcpy(to + row * row_bytes + at, from + at * column_stride, item_bytes);
        }
    });
    return are_valid;
}

KEXP_WEAK void* PyExc_IndexError;
KEXP_WEAK void PyErr_SetString(void* type, const char* message);

// As KEXP_EXPORT would offer it to Python, but it raises what torch does. No sequence calls it.
extern "C" void* kexp_export_look_up() {
    auto call = [](void* self, void** arguments, intptr_t count) {
        void* const result = kexp::Export<look_up>::call(self, arguments, count);
        if (!result) PyErr_SetString(PyExc_IndexError, "index out of range in self");
        return result;
    };
    constexpr int METH_FASTCALL = 0x80;
    static struct {
        const char* name;
        void* (*method)(void*, void**, intptr_t);
        int flags;
        const char* doc;
    } definition = {"look_up", call, METH_FASTCALL, nullptr};
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

// Each tile goes through a buffer, since rows that lie a power of two apart would evict one another from the cache.
template <class T>
static void transpose_as(const T* from, T* to, int64_t batch, int64_t rows, int64_t columns, int64_t threads) {
    constexpr int64_t TILE = 64, ELEMENTS_PER_THREAD = 4096;
    const int64_t down = (rows + TILE - 1) / TILE, across = (columns + TILE - 1) / TILE, tasks = batch * down * across;
    const int64_t useful = batch * rows * columns / ELEMENTS_PER_THREAD;
    kexp::parallel(useful < threads ? useful : threads, [=](int thread, int team) {
        T tile[TILE * TILE];
        for (int64_t task = tasks * thread / team; task < tasks * (thread + 1) / team; task++) {
            const int64_t start = task / across / down * rows * columns;
            const int64_t row = task / across % down * TILE, column = task % across * TILE;
            const int64_t high = rows - row < TILE ? rows - row : TILE;
            const int64_t wide = columns - column < TILE ? columns - column : TILE;
            const T* source = from + start + row * columns + column;
            if (across > 1) {
                for (int64_t i = 0; i < high; i++) memcpy(tile + i * wide, source + i * columns, wide * sizeof(T));
                source = tile;
            }
            for (int64_t j = 0; j < wide; j++) {
                T* const line = to + start + (column + j) * rows + row;
#pragma GCC unroll 8
                for (int64_t i = 0; i < high; i++) line[i] = source[i * wide + j];
            }
        }
    });
}

// Copies [batch, rows, columns] to [batch, columns, rows], as between channels-last and contiguous memory.
static void run_transpose(
    const void* from, void* to, int64_t batch, int64_t rows, int64_t columns, int64_t item_bytes, int64_t threads) {
    if (item_bytes == 2) transpose_as((const uint16_t*)from, (uint16_t*)to, batch, rows, columns, threads);
    else if (item_bytes == 4) transpose_as((const uint32_t*)from, (uint32_t*)to, batch, rows, columns, threads);
    else transpose_as((const uint64_t*)from, (uint64_t*)to, batch, rows, columns, threads);
}
KEXP_EXPORT(run_transpose)
