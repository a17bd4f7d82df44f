#include <gmock/gmock.h>
#include <sys/resource.h>

#include <fstream>

#include "config/dpdk_config.h"
#include "optireduce/sharding/deepspeed.h"
#include "sharding/formats/checkpoint_file.h"
#include "tests/core/link/link_testing.h"
#include "tests/core/link/process.h"
#include "tests/core/link/scratch_folder.h"
#include "tests/core/runtime/loopback.h"
#include "tools/train/data/token_file.h"
#include "tools/train/settings/config.h"

namespace optireduce::detail {
namespace {

/// Joins `count` copies of `pattern`, in which each # is the copy's number.
std::string repeated(const std::string& pattern, int count) {
  const std::size_t mark = pattern.find('#');
  std::string text;
  for (int i = 0; i < count; ++i) {
    text += pattern;
    if (mark != std::string::npos)
      text.replace(text.size() - pattern.size() + mark, 1, std::to_string(i));
  }
  return text;
}

/// Each file is read in a process that has 128 MiB more to allocate, and 10 s of CPU time.
class FileLimits : public testing::Test {
 protected:
  void expect_of_path(const std::string& path, const std::string& outcome) const {
    in_process([&] {
      const CapturedLog quiet;
      cap(RLIMIT_DATA, data_bytes() + (128 << 20));
      cap(RLIMIT_CPU, 10);
      EXPECT_THAT(error_of([&] { read_(path); }), testing::HasSubstr(outcome));
    });
  }

  void expect(const std::string& content, const std::string& outcome) const {
    SCOPED_TRACE(content.substr(0, 40));
    expect_of_path(folder_.write("file", content), outcome);
  }

  ScratchFolder folder_;
  std::function<void(const std::string& path)> read_;

 private:
  static void cap(decltype(RLIMIT_CPU) resource, rlim_t most) {
    const rlimit limit{most, most};
    ASSERT_EQ(setrlimit(resource, &limit), 0);
  }

  static rlim_t data_bytes() {
    std::ifstream sizes("/proc/self/statm");
    rlim_t pages = 0;
    for (int column = 0; column < 6; ++column) sizes >> pages;
    return pages * sysconf(_SC_PAGESIZE);
  }
};

TEST_F(FileLimits, OfDpdkCfg) {
  read_ = DpdkConfig::load;
  expect_of_path("/dev/zero", "is over 1 MiB");
  expect(std::string(1 << 20, '\n'), "has no IP=MAC line");
  expect(std::string(1 << 20, '='), "expected IP=MAC");
  expect(repeated("2001:db8::#=02:00:00:00:00:01\n", 9999), "no error");
}

TEST_F(FileLimits, OfDeepSpeedJson) {
  read_ = [](const std::string& path) { sharding::read_deepspeed_config(path, 1); };
  const auto under_key = [](int key_bytes, int values) {
    return "{\"" + std::string(key_bytes, 'k') + "\": {" + repeated("\"#\": {},", values) + "}}";
  };
  expect(under_key(995, 4998), "no error");
  expect(under_key(995, 4999), "over 5000 values");
  expect(under_key(999, 1), "path is over 1000 bytes");
  expect(under_key(500'000, 4000), "path is over 1000 bytes");
  expect_of_path("/dev/zero", "is over 1 MiB");
  expect(std::string(1 << 20, '['), "nested too deeply");
  expect("[" + repeated("{},", 340'000) + "]", "over 5000 values");
  expect(repeated("/* ", 340'000), "is not valid JSON");
}

TEST_F(FileLimits, OfYaml) {
  read_ = [](const std::string& path) { train::read_config(path); };
  expect_of_path("/dev/zero", "is over 64 KiB");
  expect("a: " + std::string(65'000, '['), "nests deeper than 8 levels");
  expect("a:\n" + repeated("- ", 30'000), "nests deeper than 8 levels");
  expect("a: " + std::string(4097, 'x'), "longer than 4096 bytes");
  expect("{a: &a " + std::string(4096, 'x') + repeated(",#: *a", 6500) + "}", "is not a setting");
  std::string laughs = "l0: &l0 lol\n";  // A billion, if aliases were unfolded.
  for (int level = 1; level < 10; ++level) {
    const std::string name = "l" + std::to_string(level);
    const std::string items = repeated("*l" + std::to_string(level - 1) + ",", 10);
    laughs.append(name).append(": &").append(name).append(" [").append(items).append("]\n");
  }
  expect(laughs, "an alias may stand only for a single value");
}

TEST_F(FileLimits, OfTokens) {
  read_ = [](const std::string& path) {
    train::TokenFile(path, train::TokenFormat::kU16).fingerprint();
  };
  expect_of_path("/dev/zero", "must be one file");
  expect(bytes_of(std::array<std::uint32_t, 256>{20240520, 1, UINT32_MAX}), "is cut short");
  const std::string sparse = folder_.write("large", "");
  std::filesystem::resize_file(sparse, 1 << 30);
  expect_of_path(sparse, "no error");
}

TEST_F(FileLimits, OfCheckpoints) {
  read_ = [](const std::string& path) { sharding::detail::CheckpointReader(path).verify(); };
  const auto file = [](const std::string& header) { return bytes_of(header.size()) + header; };
  const auto tensor = [](const std::string& shape, const std::string& ends) {
    return R"({"dtype":"U8","shape":[)" + shape + R"(],"data_offsets":[)" + ends + "]}";
  };
  const std::string version = R"("__metadata__":{"optireduce.format_version":"1"}})";
  const std::string terabyte = std::to_string(1UL << 40);
  constexpr int kMany = 8'000'000;

  const std::string sparse = folder_.write("large", bytes_of(100'000'001UL));
  std::filesystem::resize_file(sparse, 200'000'000);
  expect_of_path(sparse, "is not a safetensors file");
  expect(bytes_of(100'000'000UL), "is truncated");
  expect(file("{\"a\":" + std::string(kMany, '[')), "not that of a safetensors file");
  expect(file("{\"a\":" + tensor(repeated("1,", kMany) + "1", "0,1") + "}"), "over 64 dimensions");
  expect(file("{\"a\":" + tensor("1e300", "0,0") + "}"), "not that of a safetensors file");
  expect(file("{\"a\":" + tensor("0," + terabyte + "," + terabyte, "0,0") + "}"),
         "shape is invalid");
  expect(file("{\"a\":" + tensor(terabyte, "0," + terabyte) + "," + version), "is truncated");
  expect(file("{" + repeated("\"#\":" + tensor("4", "0,4") + ",", 1000) + version) + "data",
         "overlap");
  expect(file("{" + repeated("\"#\":" + tensor("0", "0,0") + ",", 200'000) + version),
         "no checksum");
}

}  // namespace
}  // namespace optireduce::detail
