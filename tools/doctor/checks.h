#pragma once

#include <optional>
#include <string>

#include "tools/doctor/host.h"
#include "tools/doctor/report.h"

// The checks only read, and send nothing.

namespace optireduce::doctor {

struct Survey;

/// What can be read of the settings.
Settings check_settings(Report& report);
void check_pytorch(Report& report, const std::string& python);

/// Nothing if there is no interface to use.
std::optional<Host> check_interface(Report& report, const Settings& settings);
void check_network(Report& report, const Host& host);

/// Returns whether DPDK is chosen.
bool check_dpdk(Report& report, const Host& host);
void check_cores(Report& report, const Host& host, bool dpdk);

/// Returns a table of the worst paths.
std::string check_paths(Report& report, const Survey& survey, const PortRange& ports);

/// This host's line for dpdk.cfg, or a comment that says why it has none.
std::string dpdk_config_line(const Host& host);

}  // namespace optireduce::doctor
