#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>
#include <unistd.h>

#include <clocale>
#include <cstdlib>
#include <cwctype>
#include <iostream>
#include <vector>

#include "config/text.h"
#include "optireduce/error.h"
#include "optireduce/log.h"

namespace optireduce::fuzz {
namespace {

constexpr std::size_t kLongestMessage = 16 << 10;

/// The C library is the judge, so that a mistake of ours cannot excuse itself.
void require_fit_to_show(const std::string& message) {
  std::vector<wchar_t> letters(message.size() + 1);
  const std::size_t count = std::mbstowcs(letters.data(), message.c_str(), letters.size());
  const std::string shown = ": " + detail::quote(message);
  require(count <= message.size(), "a message is UTF-8" + shown);
  letters.resize(count);
  require(std::ranges::none_of(letters, [](wchar_t letter) { return std::iswcntrl(letter) != 0; }),
          "a message has no control character" + shown);
  require(count > 0 && count <= kLongestMessage, "a message is short, but not empty" + shown);
}

void set_up() {
  require(std::setlocale(LC_CTYPE, "C.UTF-8") != nullptr, "the C.UTF-8 locale exists");
  set_log_handler([](LogLevel, std::string_view line) { require_fit_to_show(std::string(line)); });
}

}  // namespace

void require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "BROKEN: " << promise << '\n';
  std::abort();
}

bool succeeds(const std::function<void()>& action, std::string_view subject) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    const std::string message = error.what();
    require_fit_to_show(message);
    require(message.find(subject) != std::string::npos, "an error names its subject: " + message);
    return false;
  }
}

std::string file_with(std::string_view content) {
  static const int fd = memfd_create("input", MFD_CLOEXEC);
  require(
      ftruncate(fd, 0) == 0 && pwrite(fd, content.data(), content.size(), 0) == std::ssize(content),
      "the input is written");
  return "/proc/self/fd/" + std::to_string(fd);
}

}  // namespace optireduce::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer chose the names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  optireduce::fuzz::set_up();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  optireduce::fuzz::check(optireduce::fuzz::Input({bytes, size}));
  return 0;
}
// NOLINTEND(readability-identifier-naming)
