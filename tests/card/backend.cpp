// The least that a CPU build of torch needs to make `cuda` tensors: an allocator, a device guard and `empty`.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

struct Block {
  size_t bytes;
  long serial;
  long pool;  // of the graph that was capturing when it was allocated, or 0
  bool freed;
};

std::mutex lock;
std::map<char*, Block> blocks;
long serials = 0, current_pool = 0, allocated = 0, peak = 0;

// A graph's pool keeps its blocks, since a replay writes to them.
void release(void* address) {
  std::lock_guard guard(lock);
  Block& block = blocks.at(static_cast<char*>(address));
  allocated -= block.bytes;
  block.freed = true;
  if (!block.pool) {
    blocks.erase(static_cast<char*>(address));
    std::free(address);
  }
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Device card(c10::kCUDA, 0);
    if (!bytes) return {nullptr, card};
    bytes = (bytes + 511) / 512 * 512;
    void* address = std::aligned_alloc(512, bytes);
    std::lock_guard guard(lock);
    blocks[static_cast<char*>(address)] = {bytes, ++serials, current_pool, false};
    peak = std::max(peak, allocated += bytes);
    return {address, address, release, card};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} allocator;

const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Device = std::optional<at::Device>;

at::Tensor empty(at::IntArrayRef size, Type type, Layout, Device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, keys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, Layout, Device, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, keys, c10::dtype_or_default(type));
}

// Autograd's engine asks these for the accelerator. torch has made its own by now, so they are built over those.
struct Hooks : at::CUDAHooksInterface {
  static inline int running = 0;  // backward passes, which may nest
  bool isBuilt() const override { return running; }
  bool hasPrimaryContext(at::DeviceIndex index) const override { return index == 0; }
};
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
auto* hooks = new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::kCUDA>)

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

extern "C" {

// The serial number of the block that holds the address, or 0 if it is not on the card.
long card_block(char* address) {
  std::lock_guard guard(lock);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return 0;
  auto& [start, block] = *--after;
  return address < start + block.bytes ? block.serial : 0;
}

void card_add_backward(int change) { Hooks::running += change; }
void card_use_pool(long pool) { current_pool = pool; }

// A replay has not run yet, so what its capture computed must not be there to read.
void card_poison_blocks_after(long serial) {
  std::lock_guard guard(lock);
  for (auto& [start, block] : blocks)
    if (block.pool && block.serial > serial) std::memset(start, 0xff, block.bytes);
}

void card_drop_pool(long pool) {
  std::lock_guard guard(lock);
  for (auto each = blocks.begin(); each != blocks.end();) {
    bool is_dead = each->second.pool == pool && each->second.freed;
    if (each->second.pool == pool) each->second.pool = 0;
    if (is_dead) std::free(each->first);
    each = is_dead ? blocks.erase(each) : std::next(each);
  }
}

long card_latest_block() { return serials; }
long card_allocated() { return allocated; }
long card_peak() { return peak; }
void card_reset_peak() { peak = allocated; }
}
