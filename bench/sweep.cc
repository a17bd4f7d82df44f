#include "bench/sweep.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>

#include "bench/report.h"
#include "optireduce/error.h"

namespace optireduce::bench {
namespace {

/// Ranks with different plans would wait for each other in different places.
void agree_on_plan(const Options& options, Rendezvous& rendezvous) {
  std::ostringstream plan;
  plan << options.iterations << ' ' << options.warmups << ' ' << options.checks << ' '
       << options.turns << ' ' << options.on_gpu;
  for (const std::string& name : options.contenders) plan << ' ' << name;
  for (const Call& call : options.calls(rendezvous.size())) {
    plan << call.name() << call.count << name_of(call.type) << name_of(call.op) << call.root;
  }
  const std::string digest = std::to_string(std::hash<std::string>{}(plan.str()));
  const std::vector<std::string> digests = rendezvous.exchange(digest, options.patience);
  for (int rank = 1; rank < rendezvous.size(); ++rank) {
    if (digests[rank] != digests[0]) {
      throw Error("rank " + std::to_string(rank) + " was given other options than rank 0");
    }
  }
}

const char* obstacle_to(const ContenderKind& kind, const Options& options) {
  if (kind.takes == Takes::kHostMemory && options.on_gpu) return "it needs --device cpu";
  if (kind.takes == Takes::kGpuMemory && !options.on_gpu) return "it needs --device gpu";
  return kind.obstacle;
}

/// The chosen contenders, all connected at once, and what each has shown so far.
class Field {
 public:
  Field(const Options& options, Rendezvous& rendezvous, std::ostream& table)
      : options_(options), rendezvous_(rendezvous), table_(table) {}

  void enter(const ContenderKind& kind) {
    if (const char* const obstacle = obstacle_to(kind, options_)) {
      const std::string complaint = std::string(kind.name) + ": " + obstacle;
      if (options_.contenders.size() == 1) throw Error("cannot run " + complaint);
      table_ << "# skipped " << complaint << '\n';
      return;
    }
    contenders_.push_back(kind.connect(rendezvous_, options_));
    results_.push_back({.backend = kind.name, .description = contenders_.back()->description()});
    table_ << "# " << kind.name << ": " << results_.back().description << '\n';
  }

  void run(const Call& call) {
    const bool new_collective = !previous_ || call.collective != previous_->collective;
    const bool new_kind =
        new_collective || call.type != previous_->type || call.op != previous_->op;
    previous_ = call;
    if (new_collective) print_heading(table_, call);
    std::vector<Contender*> able;
    std::vector<Series*> series;
    for (std::size_t i = 0; i < contenders_.size(); ++i) {
      if (contenders_[i]->supports(call)) {
        able.push_back(contenders_[i].get());
        series.push_back(&results_[i]);
      } else if (new_kind) {
        table_ << "# skipped " << results_[i].backend << ": no " << name_of(call.op) << " of "
               << name_of(call.type) << '\n';
      }
    }
    std::vector<Measurement> rows = measure(able, call, options_, rendezvous_);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      print_row(table_, series[i]->backend, rows[i]);
      wrong_ += rows[i].wrong.value_or(0);
      series[i]->measurements.push_back(std::move(rows[i]));
    }
  }

  const std::vector<Series>& results() const { return results_; }
  std::uint64_t wrong() const { return wrong_; }

 private:
  const Options& options_;
  Rendezvous& rendezvous_;
  std::ostream& table_;
  std::vector<std::unique_ptr<Contender>> contenders_;
  std::vector<Series> results_;
  std::optional<Call> previous_;
  std::uint64_t wrong_ = 0;
};

void check_written(const std::ofstream& file, const std::string& path) {
  if (!file) throw Error("cannot write " + path + ": " + std::strerror(errno));
}

}  // namespace

int sweep(const Options& options, std::span<const ContenderKind> kinds, Rendezvous& rendezvous,
          std::ostream& table) {
  std::ostream silence(nullptr);
  std::ostream& out = rendezvous.rank() == 0 ? table : silence;
  std::ofstream json;
  if (rendezvous.rank() == 0 && !options.json_path.empty()) {
    json.open(options.json_path);  // Before the work, so that a bad path wastes none.
    check_written(json, options.json_path);
  }
  agree_on_plan(options, rendezvous);

  Field field(options, rendezvous, out);
  for (const ContenderKind& kind : kinds) {
    if (std::ranges::count(options.contenders, kind.name) > 0) field.enter(kind);
  }
  if (field.results().empty()) throw Error("none of the chosen backends can run here");
  for (const Call& call : options.calls(rendezvous.size())) field.run(call);

  const std::uint64_t wrong = field.wrong();
  if (wrong > 0) out << "#\n# FAILED: " << wrong << " wrong values\n" << std::flush;
  if (json.is_open()) {
    write_json(json, options, rendezvous.size(), field.results());
    json.close();
    check_written(json, options.json_path);
  }
  rendezvous.exchange("", options.patience);  // A rank that fails must not cut the report short.
  return wrong > 0 ? 1 : 0;
}

}  // namespace optireduce::bench
