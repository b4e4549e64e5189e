#include <ATen/ops/empty.h>

#include "base/error.h"
#include "bind.h"
#include "bind_tensors.h"
#include "ps/client_state.h"
#include "train/embedding/bags.h"
#include "train/embedding/dense_mirror.h"
#include "train/embedding/table_saves.h"
#include "train/embedding/trainer_role.h"

namespace convoy::train {
namespace {

using ps::Client;
using Name = const std::string&;
using Tensor = const at::Tensor&;

ps::Spec spec_of(const Client& client, Name table) {
  const auto turn = client.state().turn();
  return client.state().known(table).spec;
}

at::Tensor pull_rows(const Client& client, Name table, Tensor given, bool create, bool state) {
  const at::Tensor keys = keys_on_host(given);
  std::vector<std::int64_t> shape = keys.sizes().vec();
  shape.push_back(static_cast<std::int64_t>(
      spec_of(client, table).width(state ? ps::Columns::kState : ps::Columns::kWeights)));
  at::Tensor rows = at::empty(shape, at::kFloat);
  if (state) {
    client.pull_state(table, span_of<ps::Key>(keys), span_of<float>(rows));
  } else {
    client.pull(table, span_of<ps::Key>(keys), span_of<float>(rows), create);
  }
  return rows;
}

void send_rows(const Client& client, Name table, Tensor given, Tensor values, bool assign) {
  const at::Tensor keys = keys_on_host(given);
  const at::Tensor rows = floats_on_host(values);
  // The client checks only the total size, and would accept a transposed matrix.
  const ps::Spec spec = spec_of(client, table);
  if (spec.dense_size() == 0 && rows.dim() > keys.dim())
    spec.check_size(rows.size(-1), 1, ps::Columns::kWeights);
  if (assign) return client.assign(table, span_of<ps::Key>(keys), span_of<float>(rows));
  client.push(table, span_of<ps::Key>(keys), span_of<float>(rows));
}

void bind_client(py::module_& module) {
  py::class_<ps::TableOptions>(module, "TableOptions")
      .def(py::init<std::string, double, double, double, std::optional<double>, double,
                    std::int64_t, int, double, double, bool>());
  py::class_<Client, Owner<Client>>(module, "Client")
      .def(py::init([](std::vector<std::string> servers, std::optional<std::string> token,
                       std::chrono::milliseconds timeout, int trainers, int rank) {
        const py::gil_scoped_release release;
        return new Client({std::move(servers), std::move(token), timeout, trainers, rank});
      }))
      .def("create_table", &Client::create_table, NoGil())
      .def(
          "create_dense",
          [](const Client& self, Name table, Tensor initial, const ps::TableOptions& options) {
            self.create_dense(table, span_of<float>(floats_on_host(initial)), options);
          },
          NoGil())
      .def("set_lr", &Client::set_lr, NoGil())
      .def(
          "info",
          [](const Client& self, Name table) {
            const ps::TableInfo info = self.info(table);
            return std::tuple(info.dim, info.state_dim, info.dense_size, info.rows, info.bytes,
                              info.steps);
          },
          NoGil())
      .def("pull", pull_rows, NoGil())
      .def(
          "pull_dense",
          [](const Client& self, Name table) {
            const auto size = static_cast<std::int64_t>(spec_of(self, table).dense_size());
            at::Tensor values = at::empty({size}, at::kFloat);
            self.pull_dense(table, span_of<float>(values));
            return values;
          },
          NoGil())
      .def("send", send_rows, NoGil())
      .def(
          "shrink",
          [](const Client& self, Name table, std::optional<int> idle, int count, double decay) {
            return self.shrink(table, {idle, count, decay});
          },
          NoGil())
      .def(
          "save",
          [](const Client& self, Name directory, std::int64_t step, bool incremental, int keep) {
            return self.save(directory, step, {incremental, keep});
          },
          NoGil())
      .def("load", &Client::load, NoGil())
      .def(
          "set_mode",
          [](const Client& self, int mode, int staleness, int geo_steps) {
            self.set_mode({static_cast<ps::Mode>(mode), staleness, geo_steps});
          },
          NoGil())
      .def("barrier", &Client::barrier, NoGil())
      .def("close", &Client::close, NoGil());
}

}  // namespace

void bind_ps(py::module_& module) {
  bind_client(module);
  using Padding = std::optional<std::int64_t>;
  py::class_<TableUse>(module, "TableUse")
      .def(py::init<std::string, std::int64_t, Padding, bool>());
  py::class_<BagOptions>(module, "BagOptions").def(py::init<std::string, Padding, bool>());
  py::class_<EmbeddingSession, std::unique_ptr<EmbeddingSession, py::nodelete>>(module,
                                                                                "EmbeddingSession")
      .def_static("get", EmbeddingSession::get, py::return_value_policy::reference, NoGil())
      .def_static("pushes_so_far", EmbeddingSession::pushes_so_far)
      .def("client", [](const EmbeddingSession& self) { return self.client(); })
      .def("create_table", &EmbeddingSession::create_table, NoGil())
      .def(
          "add_module",
          [](EmbeddingSession& self, Name table, const ListDescribed& list) {
            self.add_module(table, [list] { return named(list()); });
          },
          NoGil())
      .def("lookup", &EmbeddingSession::lookup, NoGil())
      .def("prefetch", &EmbeddingSession::prefetch, NoGil());
  py::class_<DenseMirror, Owner<DenseMirror>>(module, "DenseMirror")
      .def(py::init([](Name table, const std::vector<at::Tensor>& parameters,
                       const ps::TableOptions& options) {
        const py::gil_scoped_release release;
        return new DenseMirror(table, parameters, options);
      }))
      .def("before_forward", &DenseMirror::before_forward, NoGil())
      .def("refresh", &DenseMirror::refresh, NoGil())
      .def("assign", &DenseMirror::assign, NoGil());
  module.def("is_saving_loop_running", is_saving_loop_running);
  module.def("check_bag_mode", check_bag_mode);
  module.def("reduce_bags", reduce_bags, NoGil());
  module.def("leave_servers", leave_servers, NoGil());
  module.def(
      "run_server", [](std::optional<std::uint64_t> limit) { run_server({limit}); }, NoGil());
}

}  // namespace convoy::train
