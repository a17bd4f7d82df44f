#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "tools/launch/descriptor.h"

namespace optireduce::train {

/// The newest checkpoint in `folder` whose checksum is right. Warns of each that it passes over.
std::optional<std::filesystem::path> newest_complete(const std::filesystem::path& folder);

/// The folder that a run saves into. A file there is ours only if it is named step_N.safetensors
/// and its header names this program. No other is ever replaced, moved or removed.
class CheckpointFolder {
 public:
  /// Makes the folder, locks it against another run, and clears away saves that were cut short.
  /// A run that was just killed holds the lock until its memory is freed, hence the `patience`.
  explicit CheckpointFolder(std::filesystem::path path,
                            std::chrono::seconds patience = std::chrono::seconds(3));

  /// Tells where this run starts. Checkpoints that are not of its own past must be neither pruned
  /// nor taken for its newest, so they move to a subfolder before it first saves.
  void start_from(const std::optional<std::filesystem::path>& checkpoint, std::int64_t step);

  /// A name for the next checkpoint, which no file has.
  std::filesystem::path make_room(std::int64_t step);

  /// Removes all but the newest `keep`; with 0, none.
  void prune(std::int64_t keep) const;

 private:
  void lock(std::chrono::seconds patience);
  void set_aside();

  std::filesystem::path path_;
  tools::Descriptor lock_;
  std::vector<std::filesystem::path> superseded_;
};

}  // namespace optireduce::train
