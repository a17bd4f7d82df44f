// Stands in for driver.cc where the build has no CUDA.

#include "cuda/driver.h"
#include "optireduce/error.h"

namespace optireduce::detail::cuda {
namespace {

constexpr const char* kLeftOut =
    "no GPU: this build has no CUDA; install the CUDA toolkit and build again";

}  // namespace

int count_devices() {
  throw Error(kLeftOut);
}

std::unique_ptr<DriverDevice> open_device(int /*index*/) {
  throw Error(kLeftOut);
}

std::unique_ptr<NativeStream> make_native_stream(int /*gpu*/) {
  throw Error(kLeftOut);
}

}  // namespace optireduce::detail::cuda
