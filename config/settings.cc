#include "optireduce/settings.h"

#include <sched.h>

#include <cstdlib>
#include <initializer_list>
#include <utility>

#include "config/gloo_algo.h"
#include "config/impairment.h"
#include "config/ip_address.h"
#include "config/text.h"
#include "optireduce/error.h"

namespace optireduce {
namespace {

using detail::parse_number;
using std::chrono::microseconds;
using Milliseconds = std::chrono::duration<double, std::milli>;

/// A setting whose range is checked both when it is read and when it was filled in by hand.
struct Rule {
  const char* name;
  std::string_view allowed;
};

constexpr Rule kThreads{"OPTIREDUCE_THREADS", "a whole number from 1 to 16"};
constexpr Rule kFirstCore{"GLOO_DPDK_THREADS_OFFSET", "a core number from 0 to 1023"};
constexpr Rule kTimeout{"GLOO_DPDK_TIMEOUT",
                        "a number of milliseconds, above 0 and up to 86400000 (a day)"};
constexpr Rule kLossBudget{"OPTIREDUCE_LOSS_BUDGET", "a share from 0 to 1, such as 0.01 or 1%"};
constexpr Rule kPorts{"OPTIREDUCE_PORTS", "a range of ports from 1 to 65535, such as 29600-29699"};
constexpr Rule kSimulate{"OPTIREDUCE_SIMULATE", detail::kImpairmentSyntax};
static_assert(Settings::kMaxThreads == 16 && CPU_SETSIZE == 1024 &&
                  Settings::kMaxTimeout == std::chrono::days(1),
              "the rules above spell these limits out");

bool valid_threads(int threads) {
  return threads >= 1 && threads <= Settings::kMaxThreads;
}

bool valid_core(int core) {
  return core >= 0 && core < CPU_SETSIZE;
}

bool valid_timeout(Milliseconds timeout) {
  return timeout.count() > 0 && timeout <= Settings::kMaxTimeout;
}

bool valid_ports(const PortRange& ports) {
  return ports.first > 0 && ports.first <= ports.last;
}

[[noreturn]] void reject(const Rule& rule, std::string_view value) {
  throw Error(std::string(rule.name) + "=" + detail::quote(value) + " is not valid: expected " +
              std::string(rule.allowed));
}

std::string read_text(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set one
  return std::string(detail::trim(value != nullptr ? value : ""));
}

/// Nothing if the variable is unset or empty. `parse` returns nothing for a bad value.
template <typename Parse>
auto read(const Rule& rule, Parse parse) -> decltype(parse("")) {
  const std::string text = read_text(rule.name);
  if (text.empty()) return std::nullopt;
  auto value = parse(text);
  if (!value) reject(rule, text);
  return value;
}

std::optional<int> read_integer(const Rule& rule, bool (*valid)(int)) {
  return read(rule, [valid](std::string_view text) {
    const std::optional<int> number = parse_number<int>(text);
    return number && valid(*number) ? number : std::nullopt;
  });
}

template <typename T>
std::optional<T> read_choice(const char* name,
                             std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::string allowed;
  for (const auto& choice : choices) {
    allowed.append(allowed.empty() ? "one of " : ", ").append(choice.first);
  }
  return read({name, allowed}, [choices](std::string_view text) -> std::optional<T> {
    for (const auto& [word, value] : choices) {
      if (detail::to_lower(word) == detail::to_lower(text)) return value;
    }
    return std::nullopt;
  });
}

bool read_flag(const char* name) {
  return read_choice<bool>(name, {{"1", true},
                                  {"true", true},
                                  {"yes", true},
                                  {"on", true},  //
                                  {"0", false},
                                  {"false", false},
                                  {"no", false},
                                  {"off", false}})
      .value_or(false);
}

std::optional<microseconds> parse_timeout(std::string_view text) {
  const std::optional<double> ms = parse_number<double>(text);
  if (!ms || !valid_timeout(Milliseconds(*ms))) return std::nullopt;
  return std::max(microseconds(1), std::chrono::round<microseconds>(Milliseconds(*ms)));
}

// iptables and ufw write a range with a colon, and most others with a dash.
std::optional<PortRange> parse_ports(std::string_view text) {
  const auto ends = detail::split(text, text.find(':') != std::string_view::npos ? ':' : '-');
  const PortRange ports{parse_number<std::uint16_t>(detail::trim(ends.front())).value_or(0),
                        parse_number<std::uint16_t>(detail::trim(ends.back())).value_or(0)};
  return ends.size() <= 2 && valid_ports(ports) ? std::optional(ports) : std::nullopt;
}

Transport read_transport() {
  using enum Transport;
  return read_choice<Transport>("OPTIREDUCE_TRANSPORT",
                                {{"auto", kAuto}, {"udp", kUdp}, {"dpdk", kDpdk}})
      .value_or(kAuto);
}

BoundedCalls read_bounded_calls() {
  using enum BoundedCalls;
  return read_choice<BoundedCalls>("OPTIREDUCE_BOUNDED",
                                   {{"gradients", kGradients}, {"all", kAll}, {"none", kNone}})
      .value_or(kGradients);
}

NcclUse read_nccl_use() {
  using enum NcclUse;
  return read_choice<NcclUse>("OPTIREDUCE_NCCL",
                              {{"local", kLocal}, {"all", kAll}, {"none", kNone}})
      .value_or(kLocal);
}

}  // namespace

detail::GlooAlgo detail::gloo_algo_from_environment() {
  using enum GlooAlgo;
  return read_choice<GlooAlgo>("GLOO_ALGO", {{"Optireduce", kOptireduce},
                                             {"Transpose", kTranspose},
                                             {"Ring", kRing},
                                             {"Bcube", kBcube}})
      .value_or(kRing);
}

Algorithm algorithm_from_environment() {
  switch (detail::gloo_algo_from_environment()) {
    case detail::GlooAlgo::kOptireduce:
      return Algorithm::kOptireduce;
    case detail::GlooAlgo::kTranspose:
      return Algorithm::kTranspose;
    default:
      return Algorithm::kStock;
  }
}

Settings Settings::from_environment() {
  return {
      .interface = read_text("GLOO_SOCKET_IFNAME"),
      .transport = read_transport(),
      .threads = read_integer(kThreads, valid_threads).value_or(1),
      .simulate = read(kSimulate, detail::parse_impairment),
      .ports = read(kPorts, parse_ports).value_or(PortRange{}),
      .dpdk_config = read_text("GLOO_DPDK_CONFIG"),
      .dpdk_device = read_text("OPTIREDUCE_DPDK_DEVICE"),
      .first_core = read_integer(kFirstCore, valid_core),
      .bounded = read_bounded_calls(),
      .always_exact = algorithm_from_environment() == Algorithm::kTranspose,
      .timeout = read(kTimeout, parse_timeout),
      .loss_budget = read(kLossBudget, detail::parse_share),
      .send_timer = read_flag("GLOO_DPDK_SEND_TIMER"),
      .strict = read_flag("OPTIREDUCE_STRICT"),
      .hadamard = read_flag("OPTIREDUCE_HADAMARD"),
      .file_prefix = read_text("GLOO_DPDK_FILE_PREFIX"),
      .flat = read_flag("OPTIREDUCE_FLAT"),
      .nccl = read_nccl_use(),
  };
}

void Settings::validate() const {
  if (!valid_threads(threads)) reject(kThreads, std::to_string(threads));
  if (simulate && !detail::in_range(*simulate)) reject(kSimulate, detail::to_string(*simulate));
  if (ports != PortRange{} && !valid_ports(ports)) reject(kPorts, detail::to_string(ports));
  if (ports != PortRange{} && ports.last - ports.first + 1 < threads) {
    reject({kPorts.name, "at least as many ports as OPTIREDUCE_THREADS"}, detail::to_string(ports));
  }
  if (first_core && !valid_core(*first_core)) reject(kFirstCore, std::to_string(*first_core));
  if (timeout && !valid_timeout(*timeout)) {
    reject(kTimeout, detail::format_number(Milliseconds(*timeout).count()));
  }
  if (loss_budget && !(*loss_budget >= 0 && *loss_budget <= 1)) {
    reject(kLossBudget, detail::format_number(*loss_budget));
  }
}

}  // namespace optireduce
