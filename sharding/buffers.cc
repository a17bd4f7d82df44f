#include "sharding/buffers.h"

#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include "optireduce/error.h"

namespace optireduce::sharding::detail {
namespace {

constexpr std::size_t kSmallestMapping = 256 << 10;
constexpr std::size_t kBytesBetweenTrims = 16 << 20;  // Far slower to send than to trim.

struct Mapping {
  explicit Mapping(std::size_t size)
      : bytes(size),
        data(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data == MAP_FAILED) throw Error(c10::str("out of memory for a buffer of ", size, " bytes"));
    madvise(data, bytes, MADV_HUGEPAGE);  // Only a hint, to save page faults.
  }
  ~Mapping() { munmap(data, bytes); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::size_t bytes;
  void* data;
};

std::atomic<Mapping*> spare_mapping = nullptr;

void keep_as_spare(void* mapping) {
  delete spare_mapping.exchange(static_cast<Mapping*>(mapping));
}

struct MappingAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes < kSmallestMapping) return c10::GetCPUAllocator()->allocate(bytes);
    std::unique_ptr<Mapping> mapping(spare_mapping.exchange(nullptr));
    if (!mapping || mapping->bytes != bytes) {
      mapping.reset();
      mapping = std::make_unique<Mapping>(bytes);
    }
    void* const data = mapping->data;
    return {data, mapping.release(), keep_as_spare, at::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor make_buffer(std::int64_t length, at::ScalarType type, at::Device device) {
  if (!device.is_cpu()) return at::empty({length}, at::dtype(type).device(device));
  static MappingAllocator allocator;
  return at::Tensor(at::detail::empty_generic(
      {length}, &allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), type, {}));
}

at::Tensor copy_to_buffer(const at::Tensor& flat, at::ScalarType type, at::Device device) {
  return make_buffer(flat.numel(), type, device).copy_(flat);
}

at::Tensor copy_to_pinned(const at::Tensor& flat) {
  return at::empty({flat.numel()}, at::dtype(flat.scalar_type()).pinned_memory(true)).copy_(flat);
}

void drop_spare_buffer() {
  keep_as_spare(nullptr);
}

void note_freed(std::size_t bytes) {
  thread_local std::size_t untrimmed = 0;
  untrimmed += bytes;
  if (untrimmed < kBytesBetweenTrims) return;
  untrimmed = 0;
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace optireduce::sharding::detail
