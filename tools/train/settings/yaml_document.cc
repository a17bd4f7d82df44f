#include "tools/train/settings/yaml_document.h"

#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "config/printable.h"
#include "config/text.h"
#include "optireduce/error.h"

namespace optireduce::train {
namespace {

/// Takes the parser's events, and not its tree, so that a limit stops it as soon as it is passed.
class Flattener final : public YAML::EventHandler {
 public:
  using Kind = YamlValue::Kind;

  YamlDocument take() { return std::move(document_); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    anchored_[anchor] = {};
    add(mark, {});
  }

  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    if (text.size() > kMaxScalarBytes) fail(mark, "a value is longer than 4096 bytes");
    add(mark, anchored_[anchor] = {.kind = Kind::kScalar, .text = text});
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchored_.find(anchor);
    if (found == anchored_.end()) fail(mark, "an alias may stand only for a single value");
    add(mark, found->second);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {
    open(mark, Kind::kList);
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, Kind::kMap);
  }

  void OnSequenceEnd() override { open_.pop_back(); }
  void OnMapEnd() override { open_.pop_back(); }

 private:
  static constexpr std::size_t kMaxScalarBytes = 4096;  // PATH_MAX.

  /// A list or map whose end has not come yet.
  struct Collection {
    std::string prefix;
    bool keyed;                    ///< A map that is in no list.
    YamlValue* own;                ///< Null for the outermost, and for one inside a list.
    std::optional<YamlValue> key;  ///< Awaits its value.
  };

  [[noreturn]] static void fail(const YAML::Mark& mark, const std::string& problem) {
    throw YAML::ParserException(mark, problem);
  }

  void open(const YAML::Mark& mark, Kind kind) {
    if (open_.size() == kMaxYamlDepth) {
      fail(mark, "it nests deeper than " + std::to_string(kMaxYamlDepth) + " levels");
    }
    const bool keyed = kind == Kind::kMap && (open_.empty() || open_.back().keyed);
    auto* const entry = add(mark, {.kind = kind});
    open_.push_back({entry ? entry->first + "." : "", keyed, entry ? &entry->second : nullptr});
  }

  /// Returns the new entry, if `value` made one.
  YamlDocument::value_type* add(const YAML::Mark& mark, YamlValue value) {
    if (open_.empty()) {
      check_root(mark, value.kind);
      return nullptr;
    }
    Collection& parent = open_.back();
    if (parent.own && !parent.key) ++parent.own->items;
    if (!parent.keyed) return nullptr;
    value.line = mark.line + 1;
    if (parent.key) return &store(parent, std::move(value));
    if (value.kind != Kind::kScalar || value.text.size() > kMaxYamlKeyBytes) {
      fail(mark, "a key must be a word of at most " + std::to_string(kMaxYamlKeyBytes) + " bytes");
    }
    if (const auto first = document_.find(parent.prefix + value.text); first != document_.end()) {
      fail(mark, detail::quote(first->first) + " is already set on line " +
                     std::to_string(first->second.line));
    }
    parent.key = std::move(value);
    return nullptr;
  }

  YamlDocument::value_type& store(Collection& parent, YamlValue value) {
    const YamlValue key = std::exchange(parent.key, std::nullopt).value_or(YamlValue());
    value.line = key.line;
    return *document_.emplace(parent.prefix + key.text, std::move(value)).first;
  }

  void check_root(const YAML::Mark& mark, Kind kind) {
    if (kind == Kind::kNull) return;
    if (kind != Kind::kMap) fail(mark, R"(expected the sections "model:" and "trainer:")");
    if (!document_.empty()) fail(mark, "a second document starts here, but a file holds one");
  }

  YamlDocument document_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, YamlValue> anchored_;
};

/// The parser's own words do not name these, and most of them cannot be seen in an editor.
std::string typing_accident(std::string_view text, int last_line) {
  int number = 0;
  for (const std::string_view whole : detail::split(text, '\n')) {
    if (++number > last_line) break;
    const std::string_view line = whole.substr(0, whole.find('#'));
    const std::string subject = "; line " + std::to_string(number);
    if (line.substr(0, line.find_first_not_of(" \t")).find('\t') != std::string_view::npos) {
      return subject + " is indented with a tab, but YAML takes only spaces";
    }
    if (line.find("\xC2\xA0") != std::string_view::npos) return subject + " has a no-break space";
    if (line.starts_with("```")) return subject + " is a Markdown fence";
    if (detail::trim(line).find('\r') != std::string_view::npos) {
      return subject + " ends in CR alone, and not in LF or CRLF";
    }
  }
  return "";
}

}  // namespace

YamlDocument parse_yaml(std::string_view text, const std::string& name) {
  if (text.size() > kMaxYamlBytes) {
    throw Error(name + " is over " + std::to_string(kMaxYamlBytes >> 10) +
                " KiB, which is too large for a configuration");
  }
  std::istringstream stream{std::string(text)};
  Flattener flattener;
  try {
    YAML::Parser parser(stream);
    // Bounded, because yaml-cpp 0.7 finds empty documents without end at a stray comma.
    constexpr int kMaxDocuments = 8;
    for (int documents = 0; parser.HandleNextDocument(flattener); ++documents) {
      if (documents == kMaxDocuments) throw Error(name + " has a stray comma, or many documents");
    }
  } catch (const YAML::Exception& error) {
    throw Error(name + " line " + std::to_string(error.mark.line + 1) + ": " +
                detail::printable(error.msg) + typing_accident(text, error.mark.line + 1));
  }
  return flattener.take();
}

}  // namespace optireduce::train
