// softmax(q @ k.T * scale + mask) @ v in float32. The size of a block of keys is chosen at run time, in kernel.py.
// The register tile is sized for the CPU that builds this.
#define KEXP_TILE_ROWS (REGISTERS == 32 ? 6 : 6)
#define KEXP_TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#include "attention.h"

using namespace kexp;
using T = float;

static void run_attention(
    const T* q, int64_t q_batch, int64_t q_head, int64_t q_token,
    const T* k, int64_t k_batch, int64_t k_head, int64_t k_token,
    const T* v, int64_t v_batch, int64_t v_head, int64_t v_token,
    T* out, int64_t out_batch, int64_t out_head, int64_t out_token,
    const void* mask, bool is_boolean, int64_t mask_batch, int64_t mask_head, int64_t mask_query,
    int64_t batch, int64_t heads, int64_t group, int64_t queries, int64_t keys, int64_t size, int64_t value_size,
    bool is_causal, float scale, int64_t key_block, int64_t threads) {
    const Attention<T> arguments{
        {q, q_batch, q_head, q_token},
        {k, k_batch, k_head, k_token},
        {v, v_batch, v_head, v_token},
        {out, out_batch, out_head, out_token},
        {mask, is_boolean, mask_batch, mask_head, mask_query},
        batch, heads, group, queries, keys, size, value_size, is_causal, scale};
    attention(arguments, key_block, threads);
}
KEXP_EXPORT(run_attention)
