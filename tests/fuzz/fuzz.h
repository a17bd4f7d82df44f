#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

// What the fuzzers share. Each defines check(), which fuzz.cc hands to libFuzzer.

namespace optireduce::fuzz {

/// The fuzzer's bytes, read from the front. Past their end everything is zero.
class Input {
 public:
  explicit Input(std::string_view bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }

  std::string_view take_bytes(std::size_t most) {
    const std::string_view taken = bytes_.substr(0, most);
    bytes_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view rest() { return take_bytes(bytes_.size()); }

  template <class Number = std::uint8_t>
  Number take() {
    Number number = 0;
    std::ranges::copy(take_bytes(sizeof number), reinterpret_cast<char*>(&number));
    return number;
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[take() % choices.size()];
  }

 private:
  std::string_view bytes_;
};

/// Runs the code under test on one input, and checks what it promises.
void check(Input input);

/// Ends the run with a finding unless `holds`.
void require(bool holds, std::string_view promise);

/// Whether `action` succeeded. If not, it must have thrown an Error that mentions `subject` and is
/// fit for a terminal and a log: one short line of UTF-8 with no control character.
bool succeeds(const std::function<void()>& action, std::string_view subject = {});

/// Holds `content` until the next call, and returns its path.
std::string file_with(std::string_view content);

}  // namespace optireduce::fuzz
