#include "tools/train/settings/spelling.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "config/text.h"

namespace optireduce::train {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i <= b.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == b[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string last_word(const std::string& key) {
  return detail::to_lower(key.substr(key.rfind('.') + 1));
}

}  // namespace

std::optional<std::string> likeliest_key(const std::string& typed,
                                         const std::set<std::string>& known) {
  const std::string word = last_word(typed);
  std::optional<std::string> best;
  std::size_t best_distance = std::string::npos;
  for (const std::string& key : known) {
    const std::string candidate = last_word(key);
    const std::size_t distance = edit_distance(word, candidate);
    const std::size_t shorter = std::min(word.size(), candidate.size());
    const std::size_t longer = std::max(word.size(), candidate.size());
    // Such as num_hidden_layers for num_layers, or grad_accum for gradient_accumulation.
    const bool only_omits = distance == longer - shorter && shorter >= 5;
    if ((distance <= std::max<std::size_t>(2, shorter / 3) || only_omits) &&
        distance < best_distance) {
      best = key;
      best_distance = distance;
    }
  }
  return best;
}

std::string listed(const std::vector<std::string>& words, const std::string& conjunction) {
  std::string text;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (i > 0) text += i + 1 < words.size() ? ", " : " " + conjunction + " ";
    text += words[i];
  }
  return text;
}

}  // namespace optireduce::train
