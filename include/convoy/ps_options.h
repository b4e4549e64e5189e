#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace convoy::ps {

struct TableOptions {
  /// "sgd", "adagrad" or "adam", with the arithmetic of torch's SGD, Adagrad and SparseAdam. A
  /// dense table's "adam" is torch's Adam. "rowwise_adagrad" keeps one sum for a whole row, to
  /// which it adds the mean of the gradient's squares.
  std::string optimizer = "sgd";
  double lr = 0.01;
  double beta1 = 0.9;
  double beta2 = 0.999;
  /// By default torch's: 1e-10 for AdaGrad and 1e-8 for Adam.
  std::optional<double> eps = std::nullopt;

  /// A new row is uniform within plus and minus this. It follows from `seed`, the table's name and
  /// the key, and from nothing else.
  double init_range = 0.01;
  std::int64_t seed = 0;

  /// A key gets its row once this many pushes have named it. Until then it reads as zeros.
  int admit_count = 1;
  /// Admission by chance: each push that names the key admits it with this probability.
  double admit_probability = 1;

  /// Each row that a step names gets this times its weights added to its gradient.
  double weight_decay = 0;
  /// Whether a DistributedOptimizer's scheduler scales `lr`. `set_lr` turns it off.
  bool follow_scheduler = true;
  /// For a module: this key reads as zeros, gets no row, and does not count in a bag.
  std::optional<std::int64_t> padding_idx = std::nullopt;
};

enum class Mode : std::uint8_t {
  kSync,   ///< The mean of one push from each trainer is one update.
  kAsync,  ///< Each push is an update.
  kGeo,    ///< Trainers update their own copies of rows, and send the differences now and then.
};

struct ModeOptions {
  Mode mode = Mode::kSync;
  /// By how many pushes, or in geo mode exchanges, a trainer may be ahead of the slowest.
  int staleness = 4;
  /// In geo mode, the pushes between two exchanges.
  int geo_steps = 8;
};

struct ShrinkOptions {
  /// A row expires once this many whole periods between shrinks have passed with no push to it.
  std::optional<int> max_idle = std::nullopt;
  /// Each row counts its pushes. The count is multiplied by `decay` and rounded down, and the row
  /// is dropped if that is below `min_count`.
  int min_count = 0;
  double decay = 1;
};

struct SaveOptions {
  /// Stores only the rows that have changed, where the last save or load makes that possible.
  bool incremental = true;
  /// How many saves are kept, in addition to the earlier saves that those build on.
  int keep = 3;
};

struct ClientOptions {
  /// HOST:PORT of each, in the same order for all clients.
  std::vector<std::string> servers;
  /// By default that of CONVOY_TOKEN or CONVOY_TOKEN_FILE.
  std::optional<std::string> token = std::nullopt;
  /// How long to wait for a server to start, for its answers, and for the other trainers.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// With `trainers` above 0, this client is the trainer `rank` of that many. Otherwise it waits
  /// for nobody, nobody waits for it, and each of its pushes is an update.
  int trainers = 0;
  int rank = 0;
};

struct ServerOptions {
  /// The bytes that the tables may take. Even without a limit, they never exhaust the machine's
  /// memory.
  std::optional<std::uint64_t> memory_limit = std::nullopt;
};

/// Over all servers.
struct TableInfo {
  std::int64_t dim = 0;
  std::int64_t state_dim = 0;   ///< The floats of optimizer state in a row.
  std::int64_t dense_size = 0;  ///< 0 for a sparse table.
  std::int64_t rows = 0;
  std::int64_t bytes = 0;
  std::int64_t steps = 0;  ///< The updates so far.
};

}  // namespace convoy::ps
