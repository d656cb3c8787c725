// Matrix products in float32, each with its epilogue. The blocking is chosen at run time, in kernel.py.
// The register tile is sized for the CPU that builds this.
#define KEXP_TILE_ROWS (REGISTERS == 32 ? 6 : 6)
#define KEXP_TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#include "gemm.h"

using namespace kexp;
using T = float;

extern "C" int64_t packed_size(int64_t n, int64_t k) { return Weight<T>{nullptr, n, k, k, 1}.packed_bytes(); }

static void pack_weight(Packed<T>* to, const T* weight, int64_t n, int64_t k, int64_t n_stride, int64_t k_stride,
                        int64_t threads) {
    pack(to, Weight<T>{weight, n, k, n_stride, k_stride}, threads);
}
KEXP_EXPORT(pack_weight)

namespace {

struct linear_epilogue {
    int64_t width;
    const T* bias;
    float* out;

    KEXP_INLINE void prefetch(int64_t row, int rows, int64_t column, int columns) const {
        prefetch_patch(out + row * width + column, width, rows, columns);
    }

    KEXP_INLINE void operator()(vec product, int64_t row, int64_t column, int count) const {
        if (bias) product += load(bias + column, count);
        store(out + row * width + column, product, count);
    }
};

}  // namespace

// Strides of zero say that the weight is packed.
static void run_linear(
    const T* x, const void* weight, int64_t m, int64_t n, int64_t k, int64_t n_stride, int64_t k_stride,
    int64_t block_rows, int64_t block_depth, bool split_rows, int64_t threads, const T* bias, float* out) {
    product(x, m, Weight<T>{static_cast<const T*>(weight), n, k, n_stride, k_stride},
            n_stride || k_stride ? nullptr : static_cast<const Packed<T>*>(weight), {block_rows, block_depth, split_rows},
            threads, linear_epilogue{n, bias, out});
}
KEXP_EXPORT(run_linear)
