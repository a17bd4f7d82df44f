#include "tools/train/saving/notes.h"

#include "config/text.h"
#include "tools/train/output/log.h"
#include "tools/train/settings/spelling.h"

namespace optireduce::train {
namespace {

/// Raise it when a key, the order of samples or the model's mathematics changes its meaning.
constexpr std::int64_t kVersion = 1;

constexpr std::array<std::string_view, 3> kOptimizerNames{"AdamW", "Adam", "SGD"};

std::string note(const Notes& notes, const std::string& key) {
  const auto found = notes.find(key);
  return found == notes.end() ? "" : found->second;
}

std::int64_t count_in(const Notes& notes, const std::string& key) {
  constexpr std::int64_t kMost = std::int64_t{1} << 53;
  const auto count = detail::parse_number<std::int64_t>(note(notes, key)).value_or(-1);
  if (count >= 0 && count <= kMost) return count;
  throw Error("the checkpoint's " + key + " is " + detail::quote(note(notes, key)));
}

}  // namespace

Notes make_notes(const Plan& plan, const Dataset& data, const Progress& progress) {
  return {{kWriterKey, kWriter},
          {"version", std::to_string(kVersion)},
          {"model", plan.model.architecture()},
          {"optimizer", name_of(plan.details.optimizer.type, kOptimizerNames)},
          {"dtype", name_of(plan.model.dtype, kPrecisionNames)},
          {"data", data.fingerprint()},
          {"order", joined("max_seq_len ", plan.model.max_seq_len, ", seed ", plan.trainer.seed)},
          {"step", std::to_string(progress.step)},
          {"epoch", std::to_string(progress.epoch)},
          {"sample", std::to_string(progress.sample)}};
}

void check_notes(const std::string& file, const Notes& saved, const Notes& own, bool named) {
  if (note(saved, kWriterKey) != kWriter) throw Error(file + " was not written by " + kWriter);
  if (const std::int64_t version = count_in(saved, "version"); version > kVersion) {
    throw Error(joined(file, " has the trainer's format ", version,
                       ", but this release reads only up to ", kVersion));
  }
  for (const std::string key : {"model", "optimizer"}) {
    if (note(saved, key) == note(own, key)) continue;
    throw Error(joined(file, " holds another ", key, ": ", note(saved, key), "; this run has ",
                       note(own, key)));
  }
  if (named || note(saved, "data") == note(own, "data")) return;
  throw Error(file + " was trained on other data: " + detail::quote(note(saved, "data")) +
              ", but this run has " + note(own, "data") +
              ". Check --data, or name that file after --resume to change the data");
}

Progress progress_in(const Notes& saved, const Notes& own) {
  const Progress at{count_in(saved, "step"), count_in(saved, "epoch"), count_in(saved, "sample")};
  if (note(saved, "data") != note(own, "data")) {
    warn("the checkpoint was trained on other data, so epochs are counted from 0 again");
    return {.step = at.step};
  }
  if (note(saved, "order") == note(own, "order")) return at;
  warn("the checkpoint had " + detail::quote(note(saved, "order")) + ", so its epoch starts over");
  return {.step = at.step, .epoch = at.epoch};
}

bool has_loss_scale(const Notes& notes) {
  return note(notes, "dtype") == "f16";
}

}  // namespace optireduce::train
