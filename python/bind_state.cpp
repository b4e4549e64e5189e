#include <c10/util/strides.h>

#include <bit>

#include "base/system.h"
#include "bind.h"
#include "checkpoint/import.h"
#include "train/compat/tensors.h"
#include "train/session/epoch_loop.h"
#include "train/state/accumulation_watch.h"
#include "train/state/launcher_reports.h"
#include "train/state/position.h"

namespace convoy::train {
namespace {

using checkpoint::Comparison;
using checkpoint::Shape;
using checkpoint::Sharing;
using Wanted = std::vector<std::pair<std::string, std::optional<std::pair<Shape, Shape>>>>;

/// Damage passes through the Python code that reads the tensors, and is rethrown here as Damage.
void set_stage(StateAdapter& adapter, decltype(StateAdapter::stage) stage) {
  adapter.stage = [stage = std::move(stage)](const Stored* stored) {
    try {
      return stage(stored);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire acquire;
      if (!error.matches(py::module_::import("convoy._errors").attr("DamageError"))) throw;
      throw checkpoint::Damage(py::str(error.value()));
    }
  };
}

/// Returns the tensor's name, the address of its storage, and whether it simply fills that storage
/// row by row. To ask that from Python would cost more than the rest of a small tensor's save.
std::tuple<std::string, std::uintptr_t, bool> add_dense(Captured& captured, const std::string& path,
                                                        const at::Tensor& tensor, Sharing sharing,
                                                        Comparison comparison) {
  std::string name = captured.add(path, tensor, sharing, comparison);
  const bool is_usual = !is_shard(captured.tensors.back().sharing) && tensor.numel() > 0 &&
                        tensor.nbytes() == tensor.storage().nbytes() && !tensor.is_conj() &&
                        !tensor.is_neg() &&
                        tensor.strides().equals(c10::contiguous_strides(tensor.sizes()));
  return {std::move(name), std::bit_cast<std::uintptr_t>(storage_identity_of(tensor)), is_usual};
}

void bind_adapter(py::module_& module) {
  py::enum_<Sharing>(module, "Sharing")
      .value("REPLICATED", Sharing::kReplicated)
      .value("BUFFER", Sharing::kBuffer)
      .value("OWN", Sharing::kOwn)
      .value("SHARD", Sharing::kShard)
      .value("SHARD_COPY", Sharing::kShardCopy)
      .value("SHARD_ELSEWHERE", Sharing::kShardElsewhere);
  py::enum_<Comparison>(module, "Comparison")
      .value("NONE", Comparison::kNone)
      .value("CHECKSUM", Comparison::kChecksum)
      .value("ALWAYS_DIFFERS", Comparison::kAlwaysDiffers);
  py::class_<Captured>(module, "Captured")
      .def("add", &Captured::add)
      .def("add_dense", add_dense)
      .def("add_shard",
           [](Captured& self, const std::string& path, const at::Tensor& local, Sharing sharing,
              Comparison comparison, const Shape& whole,
              const std::vector<std::tuple<Shape, Shape, Shape>>& boxes) {
             std::vector<Captured::LocalBox> held;
             held.reserve(boxes.size());
             for (const auto& [offsets, shape, local_offsets] : boxes)
               held.push_back({{offsets, shape}, local_offsets});
             return self.add_shard(path, local, sharing, comparison, whole, held);
           })
      .def_property_readonly(
          "is_last_a_shard",
          [](const Captured& self) { return is_shard(self.tensors.back().sharing); })
      .def("set_values", [](Captured& self, std::string state, std::string own) {
        self.values.state = std::move(state);
        self.values.own = std::move(own);
      });
  py::class_<Stored>(module, "Stored")
      .def_property_readonly("version", [](const Stored& self) { return self.manifest().version; })
      .def_property_readonly("is_imported",
                             [](const Stored& self) {
                               const std::string& position = self.manifest().position;
                               return position != "null" && is_imported(decode_position(position));
                             })
      .def_property_readonly("rank", &Stored::rank)
      .def_property_readonly("has_other_rank_count", &Stored::has_other_rank_count)
      .def_property_readonly("state", &Stored::state)
      .def_property_readonly("own", &Stored::own)
      .def("resolve", &Stored::resolve)
      .def("shape_of", &Stored::shape_of)
      .def("type_of", &Stored::type_of)
      .def("cannot_reshard", &Stored::cannot_reshard)
      .def("note_unsharable", &Stored::note_unsharable)
      .def("check_fits", &Stored::check_fits)
      .def(
          "fetch",
          [](const Stored& self, const Wanted& wanted) {
            std::vector<checkpoint::Request> requests;
            for (const auto& [name, box] : wanted) {
              requests.push_back({name});
              if (box) requests.back().box = {box->first, box->second};
            }
            return self.fetch(std::move(requests));
          },
          NoGil());
  py::class_<StateAdapter>(module, "StateAdapter")
      .def(py::init<>())
      .def_readwrite("capture", &StateAdapter::capture)
      .def_property("stage", nullptr, set_stage)
      .def_readwrite("get_random", &StateAdapter::get_random)
      .def_readwrite("set_random", &StateAdapter::set_random)
      .def_readwrite("is_settled", &StateAdapter::is_settled)
      .def_readwrite("note_rates", &StateAdapter::note_rates)
      .def_readwrite("flush", &StateAdapter::flush);
}

void bind_checkpoints(py::module_& module) {
  py::class_<SavePolicy>(module, "SavePolicy")
      .def(py::init([](std::string directory, std::optional<double> interval,
                       std::optional<int> keep, std::optional<int> signal,
                       std::optional<double> budget, std::optional<std::int64_t> keep_every,
                       std::string keep_best, std::string best_mode) {
        SavePolicy policy =
            read_save_policy({std::move(directory), interval, keep, signal, budget, keep_every,
                              std::move(keep_best), std::move(best_mode)},
                             current_environment());
        if (!policy.directory.empty()) report_checkpointing();
        return policy;
      }))
      .def_readonly("directory", &SavePolicy::directory)
      .def_readonly("signals", &SavePolicy::signals);
  py::class_<Checkpoints, std::shared_ptr<Checkpoints>>(module, "Checkpoints")
      .def(py::init([](const std::string& url, int keep, std::optional<std::uint64_t> limit,
                       const std::optional<GroupPtr>& group) {
        return released_without_gil(std::make_shared<Checkpoints>(
            url, CheckpointOptions{keep, limit}, group.value_or(GroupPtr())));
      }))
      .def_property_readonly("url", &Checkpoints::url)
      .def("prepare", &Checkpoints::prepare, NoGil())
      .def(
          "save",
          [](Checkpoints& self, std::int64_t step, const StateAdapter& adapter) {
            self.save(step, adapter);
          },
          NoGil())
      .def("wait", &Checkpoints::wait, NoGil())
      .def("close", &Checkpoints::close, NoGil())
      .def(
          "load",
          [](Checkpoints& self, const StateAdapter& adapter, std::optional<std::int64_t> step) {
            const checkpoint::Loaded loaded = self.load(adapter, step);
            return loaded.id ? std::optional(loaded.id->step) : std::nullopt;
          },
          NoGil());
  py::class_<checkpoint::Importer>(module, "Importer")
      .def(py::init([](const std::string& url, int parts) {
        return std::make_unique<checkpoint::Importer>(
            checkpoint::Directory(url, current_environment()), parts, notify);
      }))
      .def("write_next",
           [](checkpoint::Importer& self, const std::function<void(Captured*)>& capture) {
             const auto captured = std::make_shared<Captured>(0);
             capture(captured.get());
             const py::gil_scoped_release release;
             self.write_next(captured);
           });
  py::class_<EpochLoop::Place>(module, "EpochPlace")
      .def_readonly("epoch", &EpochLoop::Place::epoch)
      .def_readonly("batches", &EpochLoop::Place::batches)
      .def_readonly("is_over", &EpochLoop::Place::is_over)
      .def_readonly("state", &EpochLoop::Place::state);
  py::class_<EpochLoop, std::shared_ptr<EpochLoop>>(module, "EpochLoop")
      .def("begin_at", &EpochLoop::begin_at)
      .def("restore_last_random", &EpochLoop::restore_last_random, NoGil())
      .def("repeat_load", &EpochLoop::repeat_load, NoGil())
      .def("next_epoch", &EpochLoop::next_epoch, py::arg("is_last") = false, NoGil())
      .def("begin_pass", &EpochLoop::begin_pass, py::arg(), py::arg(), py::arg(),
           py::arg("follows_script") = true, py::arg("max_steps") = py::none(), NoGil())
      .def("skipped", &EpochLoop::skipped, NoGil())
      .def_static("set_fetching", &EpochLoop::set_fetching)
      .def("finish_batch", &EpochLoop::finish_batch, py::arg("is_last") = false, NoGil())
      .def("begin_batch", &EpochLoop::begin_batch, NoGil())
      .def("count_batch", &EpochLoop::count_batch)
      .def("prepare", &EpochLoop::prepare, NoGil())
      .def("close", &EpochLoop::close, NoGil())
      .def_property_readonly("pass_index", &EpochLoop::pass)
      .def_property_readonly("batches", &EpochLoop::batches)
      .def_property_readonly("is_resuming", &EpochLoop::is_resuming);
  py::class_<AccumulationWatch>(module, "AccumulationWatch")
      .def(py::init<>())
      .def("note_update", &AccumulationWatch::note_update)
      .def("is_settled", &AccumulationWatch::is_settled);
  module.def("expect_announced_updates", OverlappedCopy::expect_announced_updates);
  module.def("before_update", OverlappedCopy::before_update, NoGil());
  module.def("notify", notify);
  module.def("catchable_signal", catchable_signal);
}

}  // namespace

void bind_state(py::module_& module) {
  bind_adapter(module);
  bind_checkpoints(module);
}

}  // namespace convoy::train
