// The input is an environment, with NAME=VALUE on each line. What is accepted must be in the
// documented ranges, and a refusal must name a variable that is set.

#include "optireduce/settings.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>
#include <vector>

#include "config/impairment.h"
#include "config/text.h"
#include "optireduce/error.h"
#include "tests/fuzz/fuzz.h"

namespace optireduce::fuzz {
namespace {

/// Unlike setenv, this keeps no copy of every value that it has ever seen.
class Environment {
 public:
  explicit Environment(std::string_view text) {
    for (const std::string_view line : detail::split(text, '\n')) lines_.emplace_back(line);
    for (std::string& line : lines_) pointers_.push_back(line.data());
    pointers_.push_back(nullptr);
    outer_ = std::exchange(environ, pointers_.data());
  }
  ~Environment() { environ = outer_; }

 private:
  std::vector<std::string> lines_;
  std::vector<char*> pointers_;
  char** outer_;
};

Settings read_or_blame() {
  try {
    Settings settings = Settings::from_environment();
    settings.validate();
    return settings;
  } catch (const Error& error) {
    const std::string name(detail::split(error.what(), '=').front());
    require(std::getenv(name.c_str()) != nullptr, "the variable that is blamed is set");
    throw;
  }
}

void check_ranges(const Settings& settings) {
  using namespace std::chrono_literals;
  require(settings.threads >= 1 && settings.threads <= 16, "threads are in range");
  require(settings.first_core.value_or(0) >= 0 && settings.first_core < 1024, "so is the core");
  require(settings.timeout.value_or(1us) >= 1us && settings.timeout <= 24h, "so is the timeout");
  const double budget = settings.loss_budget.value_or(0);
  require(budget >= 0 && budget <= 1, "so is the loss budget");
  const auto [first, last] = settings.ports;
  require(last == 0 ? first == 0 : first > 0 && last - first + 1 >= settings.threads,
          "every thread has a port");
}

}  // namespace

void check(Input input) {
  const Environment environment(input.rest());
  Settings settings;
  if (!succeeds([&] { settings = read_or_blame(); }, "expected")) return;
  check_ranges(settings);
  if (!settings.simulate) return;
  require(detail::parse_impairment(detail::to_string(*settings.simulate)) == settings.simulate,
          "the impairment that is announced is the one that was asked for");
}

}  // namespace optireduce::fuzz
