#include "core/link/dpdk_module.h"

#include <dlfcn.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "optireduce/error.h"

namespace optireduce::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFileName = "liboptireduce-dpdk.so";

fs::path find_module() {
  Dl_info self{};
  ::dladdr(kFileName, &self);
  const fs::path folder = fs::path(self.dli_fname != nullptr ? self.dli_fname : "").parent_path();
  // Installed, the two libraries share a folder. In the build tree their folders are siblings.
  for (const fs::path& path : {folder / kFileName, folder / ".." / "dpdk" / kFileName}) {
    std::error_code ignored;
    if (fs::exists(path, ignored)) return path;
  }
  throw Error(std::string("DPDK was chosen, but this build has no ") + kFileName + " in " +
              folder.string() + "; install libdpdk-dev and libnuma-dev and build again" +
              kOrUseUdp);
}

const DpdkModule& load() {
  const fs::path path = find_module();
  // Never closed: DPDK's threads and its drivers' registrations last as long as the process.
  void* handle = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* symbol = handle != nullptr ? ::dlsym(handle, "optireduce_dpdk_module") : nullptr;
  if (symbol == nullptr) {
    const std::string why = ::dlerror();  // NOLINT(concurrency-mt-unsafe): per thread in glibc.
    throw Error("cannot load the DPDK module: " + why +
                "; install the DPDK release that it was built with" + kOrUseUdp);
  }
  const auto& module = *static_cast<const DpdkModule*>(symbol);
  if (std::string_view(module.version) != OPTIREDUCE_VERSION) {
    throw Error(path.string() + " is version " + module.version + ", not " + OPTIREDUCE_VERSION +
                "; build and install both libraries together");
  }
  return module;
}

}  // namespace

const DpdkModule& load_dpdk_module() {
  static const DpdkModule& module = load();
  return module;
}

}  // namespace optireduce::detail
