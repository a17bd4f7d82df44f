#pragma once

#include <dlfcn.h>

#include <string>

#include "optireduce/error.h"

namespace optireduce::detail::cuda {

/// A shared library that is loaded when first needed, so that a host without it runs all the rest.
/// Asking by soname yields the copy that the process has already, such as PyTorch's. It is never
/// closed, since it may have started threads.
class Library {
 public:
  Library(const std::string& soname, const std::string& remedy)
      : handle_(::dlopen(soname.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)) {
    if (handle_ == nullptr) throw Error(remedy + " (" + last_error() + ")");
  }

  template <class Function>
  Function find(const char* name) const {
    void* const symbol = ::dlsym(handle_, name);
    if (symbol == nullptr) throw Error(last_error() + "; install a newer release");
    return reinterpret_cast<Function>(symbol);
  }

 private:
  // NOLINTNEXTLINE(concurrency-mt-unsafe): per thread in glibc.
  static std::string last_error() { return ::dlerror(); }

  void* handle_;
};

}  // namespace optireduce::detail::cuda

// Finds a function with its declared type. cuda.h maps names to versions by macros, which the
// second step expands.
#define OPTIREDUCE_FIND(library, function) OPTIREDUCE_FIND_EXPANDED(library, function)
#define OPTIREDUCE_FIND_EXPANDED(library, function) (library).find<decltype(&(function))>(#function)
