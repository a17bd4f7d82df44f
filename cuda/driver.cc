#include "cuda/driver.h"

#include <cuda.h>

#include <algorithm>
#include <string>

#include "cuda/library.h"

namespace optireduce::detail::cuda {
namespace {

struct Driver {
  Library library{"libcuda.so.1", "no GPU: NVIDIA's driver is not installed"};
  decltype(&cuGetErrorString) error_text = OPTIREDUCE_FIND(library, cuGetErrorString);
  decltype(&cuInit) init = OPTIREDUCE_FIND(library, cuInit);
  decltype(&cuDeviceGetCount) device_count = OPTIREDUCE_FIND(library, cuDeviceGetCount);
  decltype(&cuDeviceGet) device = OPTIREDUCE_FIND(library, cuDeviceGet);
  decltype(&cuDevicePrimaryCtxRetain) retain = OPTIREDUCE_FIND(library, cuDevicePrimaryCtxRetain);
  decltype(&cuCtxSetCurrent) bind = OPTIREDUCE_FIND(library, cuCtxSetCurrent);
  decltype(&cuMemAlloc) allocate = OPTIREDUCE_FIND(library, cuMemAlloc);
  decltype(&cuMemFree) free = OPTIREDUCE_FIND(library, cuMemFree);
  decltype(&cuMemHostAlloc) allocate_pinned = OPTIREDUCE_FIND(library, cuMemHostAlloc);
  decltype(&cuMemFreeHost) free_pinned = OPTIREDUCE_FIND(library, cuMemFreeHost);
  decltype(&cuStreamCreate) create_stream = OPTIREDUCE_FIND(library, cuStreamCreate);
  decltype(&cuStreamDestroy) destroy_stream = OPTIREDUCE_FIND(library, cuStreamDestroy);
  decltype(&cuStreamQuery) query = OPTIREDUCE_FIND(library, cuStreamQuery);
  decltype(&cuStreamSynchronize) synchronize = OPTIREDUCE_FIND(library, cuStreamSynchronize);
  decltype(&cuMemcpyDtoHAsync) to_host = OPTIREDUCE_FIND(library, cuMemcpyDtoHAsync);
  decltype(&cuMemcpyHtoDAsync) to_device = OPTIREDUCE_FIND(library, cuMemcpyHtoDAsync);
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

void check(CUresult result, const char* failure) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_text(result, &text);
  throw Error(std::string(failure) + ": " +
              (text != nullptr ? text : "CUDA error " + std::to_string(result)));
}

CUdeviceptr address_of(const std::byte* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

class DriverStream final : public NativeStream {
 public:
  DriverStream() {
    check(driver().create_stream(&stream_, CU_STREAM_NON_BLOCKING), "cannot make a CUDA stream");
  }
  ~DriverStream() override { driver().destroy_stream(stream_); }
  DriverStream(const DriverStream&) = delete;
  DriverStream& operator=(const DriverStream&) = delete;

  void copy_to_host(std::byte* to, const std::byte* from, std::size_t bytes) override {
    check(driver().to_host(to, address_of(from), bytes, stream_), "cannot copy from the GPU");
  }

  void copy_to_device(std::byte* to, const std::byte* from, std::size_t bytes) override {
    check(driver().to_device(address_of(to), from, bytes, stream_), "cannot copy to the GPU");
  }

  bool idle() override {
    const CUresult result = driver().query(stream_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "the GPU failed");
    return result == CUDA_SUCCESS;
  }

  void synchronize() override { check(driver().synchronize(stream_), "the GPU failed"); }

  void* handle() override { return stream_; }

 private:
  CUstream stream_ = nullptr;
};

/// Uses the primary context, which NCCL's runtime uses too, and like a runtime never releases it.
class Context final : public DriverDevice {
 public:
  explicit Context(int index) : index_(index) {
    CUdevice device = 0;
    check(driver().device(&device, index), "cannot open the GPU");
    check(driver().retain(&context_, device), "cannot open the GPU");
  }

  int index() const override { return index_; }

  void bind() override { check(driver().bind(context_), "cannot select the GPU"); }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<DriverStream>(); }

  // The driver refuses to allocate nothing.
  Memory allocate_pinned(std::size_t bytes) override {
    void* data = nullptr;
    check(driver().allocate_pinned(&data, std::max<std::size_t>(bytes, 1), 0), "cannot pin memory");
    return {static_cast<std::byte*>(data), driver().free_pinned};
  }

  Memory allocate(std::size_t bytes) override {
    CUdeviceptr data = 0;
    check(driver().allocate(&data, std::max<std::size_t>(bytes, 1)), "cannot allocate on the GPU");
    return {reinterpret_cast<std::byte*>(data), [data](std::byte*) { driver().free(data); }};
  }

 private:
  int index_;
  CUcontext context_ = nullptr;
};

}  // namespace

int count_devices() {
  int count = 0;
  check(driver().init(0), "no GPU");
  check(driver().device_count(&count), "no GPU");
  if (count == 0) throw Error("no GPU: the driver lists none; check CUDA_VISIBLE_DEVICES");
  return count;
}

std::unique_ptr<DriverDevice> open_device(int index) {
  if (const int count = count_devices(); index < 0 || index >= count) {
    throw Error("no GPU " + std::to_string(index) + ": this process sees " + std::to_string(count));
  }
  return std::make_unique<Context>(index);
}

std::unique_ptr<NativeStream> make_native_stream(int gpu) {
  open_device(gpu)->bind();
  return std::make_unique<DriverStream>();
}

}  // namespace optireduce::detail::cuda
