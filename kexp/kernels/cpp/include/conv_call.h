// A convolution is two libraries. The large one multiplies, and is the same for every epilogue, so it is built once.
// The small one has the epilogue, and calls the other with what is declared here.
#pragma once
#include "maths.h"

namespace kexp {
namespace {

// Axes are in the order: sample, depth, height, width.
template <class T>
struct Image {
    const T* data;
    int64_t size[4], stride[4], channel_stride;
};

// A dense output.
template <class Out>
struct Output {
    Out* data;
    int64_t size[4];
    bool is_channels_first;

    int64_t plane() const { return size[1] * size[2] * size[3]; }
};

// Where the results of some columns go. The pixel at `place` has the flat index `first_row + place`.
struct Destination {
    void* data;  // of place 0 and the first column
    int64_t stride, first_row, first_column, columns;
    bool is_staged;  // in float32, and not yet in the output
};

struct Epilogue {
    static constexpr int MAX_COLUMNS = 64, MAX_STREAMS = 3;
    struct Stream { const void* data; int64_t itemsize; };

    const void* self;
    int64_t shared_bytes;
    Stream streams[MAX_STREAMS];  // operands as large as the output, which are worth a prefetch
    // Computes what all pixels share in these columns, such as a batch norm's factor.
    void (*share)(const void* self, void* shared, int64_t first_column, int columns);
    // Row i of `sums` is the pixel at `places[i]`.
    void (*write)(const void* self, const void* shared, const float* sums, int64_t width, const int32_t* places, int rows,
                  const Destination& to);
};

template <class T, class Out>
struct ConvCall {
    const char* packed;
    Image<T> x;
    Output<Out> out;
    int64_t block_rows, block_depth, threads;
    Epilogue epilogue;
};

template <class Formula>
void share(const void* self, void* shared, int64_t first_column, int columns) {
    for (int i = 0; i < columns; i += LANES)
        static_cast<typename Formula::Shared*>(shared)[i / LANES] =
            static_cast<const Formula*>(self)->shared(first_column + i, least(columns - i, LANES));
}

template <class Formula, class Out>
void write(const void* self, const void* shared, const float* sums, int64_t width, const int32_t* places, int rows,
           const Destination& destination) {
    const Formula apply = *static_cast<const Formula*>(self);  // copies stay in registers across the stores
    const Destination to = destination;
    const auto* const own = static_cast<const typename Formula::Shared*>(shared);
    auto into = [&](auto* data) __attribute__((always_inline)) {
        auto vector = [&](const auto& common, int row, int64_t i, int count) __attribute__((always_inline)) {
            const int64_t place = places[row];
            const vec result = apply(common, load(sums + row * width + i, count), to.first_row + place, to.first_column + i, count);
            store(data + place * to.stride + i, result, count);
        };
        if (to.columns == 4 * LANES) {
            for (int row = 0; row < rows; row++)
                KEXP_UNROLL for (int v = 0; v < 4; v++) vector(own[v], row, v * LANES, LANES);
            return;
        }
        // With fewer columns, the long loop is the one over the rows.
        auto column = [&](uint64_t i, int count) __attribute__((always_inline)) {
            const auto common = own[i / LANES];
            for (int row = 0; row < rows; row++) vector(common, row, i, count);
        };
        uint64_t i = 0;
        for (; i + LANES <= to.columns; i += LANES) column(i, LANES);
        if (i < to.columns) column(i, to.columns - i);
    };
    if (to.is_staged || sizeof(Out) == sizeof(float)) into(static_cast<float*>(to.data));
    else into(static_cast<Out*>(to.data));
}

template <class Out, class Formula>
Epilogue epilogue_of(const Formula& formula) {
    return {&formula, Epilogue::MAX_COLUMNS / LANES * sizeof(typename Formula::Shared), {}, share<Formula>, write<Formula, Out>};
}

}  // namespace
}  // namespace kexp
