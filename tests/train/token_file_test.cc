#include "tools/train/data/token_file.h"

#include <sys/stat.h>

#include <vector>

#include "tests/train/harness.h"

namespace optireduce::train {
namespace {

template <class Word>
std::string bytes_of(const std::vector<Word>& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Word)};
}

std::string llmc_header(std::int32_t magic, std::int32_t version, std::int32_t count) {
  std::vector<std::int32_t> words{magic, version, count};
  words.resize(256);
  return bytes_of(words);
}

class TokenFiles : public testing::Test {
 protected:
  TokenFile open(const std::string& name, const std::string& bytes,
                 std::optional<TokenFormat> format = {}) {
    return TokenFile(folder.write(name, bytes), format);
  }

  std::string refusal(const std::string& bytes, std::optional<TokenFormat> format = {}) {
    return error_of([&] { open("a.bin", bytes, format).check_ids(100); });
  }

  static std::vector<std::int64_t> all_of(const TokenFile& file) {
    std::vector<std::int64_t> tokens(file.size());
    file.read(0, tokens);
    return tokens;
  }

  ScratchFolder folder;
  std::string narrow = bytes_of<std::uint16_t>({1, 65535, 3, 4});
  std::string wide = bytes_of<std::uint32_t>({1, 4'000'000'000, 3});
};

TEST_F(TokenFiles, ReadsTheFourFormatsAndText) {
  EXPECT_THAT(all_of(open("a.bin", wide)), ElementsAre(1, 4'000'000'000, 3));
  EXPECT_THAT(all_of(open("b.bin", narrow, TokenFormat::kU16)), ElementsAre(1, 65535, 3, 4));
  EXPECT_THAT(all_of(open("c", llmc_header(20240520, 1, 4) + narrow)), ElementsAre(1, 65535, 3, 4));
  EXPECT_THAT(all_of(open("d.bin", llmc_header(20240801, 7, 3) + wide)),
              ElementsAre(1, 4'000'000'000, 3));
  EXPECT_THAT(all_of(open("e.txt", "a\xC3\xA9\n")), ElementsAre('a', 0xC3, 0xA9, '\n'));
}

TEST_F(TokenFiles, NamesWhatIsWrongWithAFile) {
  EXPECT_THAT(refusal(""), HasSubstr("a.bin is empty"));
  EXPECT_THAT(refusal(wide.substr(0, 11)), HasSubstr("is cut short"));
  EXPECT_THAT(refusal(narrow.substr(0, 6)), HasSubstr("--token-format u16"));
  EXPECT_THAT(refusal(llmc_header(20240520, 1, 5) + narrow),
              HasSubstr("is cut short: its header counts 5 u16 tokens, but 8 bytes follow"));
  EXPECT_THAT(refusal(llmc_header(20240520, 1, 3) + narrow), HasSubstr("is too long"));
  EXPECT_THAT(refusal(llmc_header(20240520, 1, -1)), HasSubstr("is cut short"));
  EXPECT_THAT(refusal(llmc_header(20240520, 1, 0)), HasSubstr("is empty after its header"));
  EXPECT_THAT(refusal(llmc_header(20240520, 1, 4).substr(0, 9)), HasSubstr("inside its llm.c"));
  EXPECT_THAT(refusal(llmc_header(20240801, 1, 3) + wide), HasSubstr("version 1, not 7"));
  EXPECT_THAT(refusal(llmc_header(20240801, 7, 3) + wide, TokenFormat::kU16),
              HasSubstr("says u32"));
  EXPECT_THAT(error_of([&] { open("a.npy", wide); }), HasSubstr("is not plain text"));
}

TEST_F(TokenFiles, RefusesWhatCannotBeMapped) {
  const std::string pipe = folder.path() + "/pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_THAT(error_of([&] { TokenFile{pipe}; }), HasSubstr("must be one file"));
  EXPECT_THAT(error_of([&] { TokenFile{folder.path()}; }), HasSubstr("must be one file"));
  EXPECT_THAT(error_of([&] { TokenFile{pipe + "2"}; }), HasSubstr("No such file"));
}

TEST_F(TokenFiles, ThePartsOfACheckCoverEveryToken) {
  for (const int place : {0, 3333, 3334, 8191, 10'000}) {
    std::vector<std::uint32_t> ids(10'001, 99);
    ids[place] = 100;
    const TokenFile file = open("a.bin", bytes_of(ids));
    std::vector<std::string> errors(3);
    for (const int part : {0, 1, 2}) errors[part] = error_of([&] { file.check_ids(100, part, 3); });
    std::erase(errors, "no error");
    EXPECT_THAT(errors, ElementsAre(HasSubstr("the id 100 at token " + std::to_string(place) +
                                              ", but vocab_size is 100")));
  }
}

TEST_F(TokenFiles, NoticesTheOtherWidth) {
  EXPECT_THAT(refusal(narrow), HasSubstr("It was read as u32"));
  const std::string as_u32 = bytes_of(std::vector<std::uint32_t>(2000, 7));
  const std::string as_u16 = bytes_of(std::vector<std::uint16_t>(2000, 7));
  EXPECT_TRUE(open("a.bin", as_u32, TokenFormat::kU16).looks_wider());
  EXPECT_FALSE(open("b.bin", as_u16, TokenFormat::kU16).looks_wider());
}

TEST_F(TokenFiles, TheFingerprintFollowsTheTokensAndNotTheFile) {
  const std::string plain = open("a.bin", narrow, TokenFormat::kU16).fingerprint();
  EXPECT_EQ(open("b.bin", llmc_header(20240520, 1, 4) + narrow).fingerprint(), plain);
  EXPECT_NE(open("c.txt", "four").fingerprint(), plain);
}

}  // namespace
}  // namespace optireduce::train
