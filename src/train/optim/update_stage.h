#pragma once

// A switch that touches gradients or the update is a UpdateStage, in a file of its own.

#include <map>

#include "train/optim/settings/rules.h"
#include "train/reduce/exchange.h"
#include "train/reduce/replica.h"

namespace convoy::train {

using TensorList = std::vector<at::Tensor>;

/// How the core reaches the wrapped optimizer, in either language.
struct InnerOptimizer {
  std::function<std::vector<GroupSettings>()> groups;
  std::function<void()> step;
  /// For each parameter, the tensors of its state, by name.
  std::function<std::vector<std::map<std::string, at::Tensor>>()> state;
};

/// What the units of one optimizer work on. It outlives them.
struct UpdateContext {
  Strategy strategy;
  InnerOptimizer inner;
  Exchange exchange;
  /// The optimizer's, in its order. They may become more.
  TensorList parameters;
  std::vector<std::string> names;
  std::vector<std::size_t> group_of;
};

/// A unit's number of this name counts batches or updates that the common weights do not hold yet,
/// or not wholly. A state that has it does not load without the unit.
inline constexpr const char* kUnapplied = "unapplied";

struct StageState {
  std::map<std::string, double> numbers;  ///< Equal on all ranks.
  /// This rank's. A rank that a checkpoint does not have gets none.
  std::map<std::string, at::Tensor> own;
};

struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t whole = 0;
};

/// The functions up to `update` are called in this order, for each batch. All but `note_loss` run
/// without gradient mode, on all ranks alike.
class UpdateStage {
 public:
  explicit UpdateStage(UpdateContext& context) : context_(context) {}
  UpdateStage(const UpdateStage&) = delete;
  UpdateStage& operator=(const UpdateStage&) = delete;
  virtual ~UpdateStage() = default;

  /// Whether the loss must go through the optimizer's `backward`.
  [[nodiscard]] virtual bool needs_loss() const { return false; }
  [[nodiscard]] virtual double loss_scale() const { return 1; }
  virtual void note_loss(const at::Tensor& /*loss*/) {}

  /// Before the reduction. False if this batch brings no update.
  virtual bool collect() { return true; }
  /// After the reduction. False skips the update.
  virtual bool inspect(const TensorList& /*parameters*/) { return true; }
  /// The part of a limit on the gradients' norm that falls to this rank's.
  [[nodiscard]] virtual double share_of_norm() const { return 1; }
  /// `next` is the later units' update, and in the end the wrapped optimizer's step.
  virtual void update(const std::function<void()>& next) { next(); }

  /// Whether the ranks' weights differ on purpose at present.
  [[nodiscard]] virtual bool are_ranks_apart() const { return false; }

  /// At the end of training. True if it has left gradients for one more update.
  virtual bool flush() { return false; }
  /// After that update, if there is one.
  virtual void finish() {}

  /// At the start, and when the parameters have become more.
  virtual void follow_parameters() {}
  /// Those of a parameter that this rank keeps the optimizer's state for, unless it keeps all.
  [[nodiscard]] virtual std::optional<Rows> own_rows(std::size_t /*parameter*/) const { return {}; }

  /// Nothing in it means that the unit has no state. The tensors may be the live ones.
  virtual StageState state() { return {}; }
  /// After the model and the wrapped optimizer have been loaded. It may be empty.
  virtual void load(const StageState& /*state*/) {}
  /// After that, if the loss scale is now this many times the saved one.
  virtual void rescale(double /*factor*/) {}

 protected:
  UpdateContext& context_;
};

using MakeStage = std::unique_ptr<UpdateStage> (*)(UpdateContext&);

/// By the switches' names.
inline std::map<std::string, MakeStage>& known_stages() {
  static std::map<std::string, MakeStage> stages;
  return stages;
}

/// A unit's file ends with a variable that this initialises.
template <typename Kind>
bool register_stage(const char* name) {
  known_stages()[name] = [](UpdateContext& context) -> std::unique_ptr<UpdateStage> {
    return std::make_unique<Kind>(context);
  };
  return true;
}

}  // namespace convoy::train
