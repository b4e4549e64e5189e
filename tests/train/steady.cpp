// The twin of tests/python/steady.py, which describes the arguments. Two more first words try the
// other fronts: `epochs` trains through job.epochs and job.batches, and `double` loads a
// checkpoint's model, doubles it and saves it as the next step. The word `cuda` runs the steps on
// the first GPU. With the variable GATE, the loop begins once the file of that name exists.

#include <convoy/convoy.h>
#include <sys/time.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/utils.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

struct Augmented : torch::data::datasets::Dataset<Augmented> {
  [[nodiscard]] std::optional<std::size_t> size() const override { return 70; }
  torch::data::Example<> get(std::size_t index) override {
    return {at::rand({4}) + static_cast<double>(index) / 70,
            at::scalar_tensor(static_cast<int>(index % 2), at::kLong)};
  }
};

struct Net : torch::nn::Module {
  explicit Net(std::int64_t width)
      : first(register_module("first", torch::nn::Linear(4, width))),
        norm(register_module("norm", torch::nn::BatchNorm1d(width))),
        sometimes(register_module("sometimes", torch::nn::Linear(width, width))),
        head(register_module("head", torch::nn::Linear(width, 2))) {}

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor hidden = at::dropout(norm(first(x)), 0.3, true);
    return head(at::rand({}).item<double>() < 0.3 ? sometimes(hidden) : hidden);
  }

  [[nodiscard]] std::size_t digest() const {
    std::string bytes;
    for (const auto& tensors : {parameters(), buffers()}) {
      for (const at::Tensor& tensor : tensors)
        bytes.append(static_cast<const char*>(tensor.cpu().data_ptr()), tensor.nbytes());
    }
    return std::hash<std::string>()(bytes);
  }

  torch::nn::Linear first;
  torch::nn::BatchNorm1d norm;
  torch::nn::Linear sometimes;
  torch::nn::Linear head;
};

struct Faults {
  [[nodiscard]] bool has(const std::string& word) const { return words.contains(word); }
  [[nodiscard]] static bool is_due(const std::string& phase) {
    return std::filesystem::remove(phase + '.' + std::to_string(convoy::init().rank())) ||
           std::filesystem::remove(phase + ".any");
  }
  static void kill_at(const std::string& phase) {
    if (is_due(phase)) std::raise(SIGKILL);
  }

  c10::IValue state_dict() {
    ++captures;
    if (team != 0 && team != convoy::init().world_size())
      kill_at("send");
    else if (captures == 2)
      kill_at("save");
    return {};
  }
  static void load_state_dict(const c10::IValue& /*state*/) { kill_at("receive"); }

  std::set<std::string> words;
  int team = 0;
  int captures = 0;
};

struct WatchedAdam : torch::optim::AdamW {
  using AdamW::AdamW;
  at::Tensor step(LossClosure closure) override {
    Faults::kill_at("update");
    return AdamW::step(closure);
  }
};

void hang_here() {
  std::cerr << "hanging\n";
  while (!std::filesystem::exists("go on")) ::usleep(20'000);
}

void meet_if_possible(const convoy::Job& job) try {
  if (job.all_reduce(at::ones({1})).item<int>() != job.world_size())
    throw std::logic_error("a wrong sum");
} catch (const convoy::TeamChanged&) {  // NOLINT(bugprone-empty-catch)
}

void train_steps(const convoy::Job& job, int epochs, Net& net, WatchedAdam& optimizer,
                 torch::optim::StepLR& scheduler, Faults& faults) {
  Augmented data;
  for (auto& step : job.steps(data, {.batch = 16,
                                     .shards = 4,
                                     .epochs = epochs,
                                     .loader_workers = faults.has("loaders") ? 2 : 0})) {
    faults.team = job.world_size();
    faults.captures = 0;
    for (auto& [x, y] : step) {
      Faults::kill_at("forward");
      if (Faults::is_due("hang")) hang_here();
      if (faults.has("error:" + std::to_string(step.index())))
        throw std::runtime_error("a bad sample");
      step.backward(at::cross_entropy_loss(net.forward(x.to(job.device())), y.to(job.device())));
    }
    if (faults.has("wide")) {
      meet_if_possible(job);
      const itimerval soon{.it_value = {.tv_usec = (1 + step.index() % 8) * 50}};
      if (Faults::is_due("reduction")) ::setitimer(ITIMER_REAL, &soon, nullptr);
    }
    if (!step.commit(optimizer, 1.0)) continue;
    Faults::kill_at("scheduler");
    scheduler.step();
    std::ofstream("commits", std::ios::app)
        << step.index() << ' ' << net.digest() << ' ' << job.rank() << ' ' << job.world_size()
        << ' ' << ::getpid() << '\n';
    if (Faults::is_due("drift")) net.head->bias.data().add_(1);
    if (step.index() % 5 == 0) {
      Faults::kill_at("evaluation");
      meet_if_possible(job);
    }
    if (faults.has("slow")) ::usleep(20'000);
  }
  Faults::kill_at("after");
}

void train_epochs(const convoy::Job& job, const std::shared_ptr<Net>& net, WatchedAdam& optimizer,
                  torch::optim::StepLR& scheduler, Faults& faults) {
  convoy::DataParallel model(net, {.find_unused_parameters = true});
  torch::manual_seed(job.rank());
  const auto loader =
      torch::data::make_data_loader(Augmented().map(torch::data::transforms::Stack<>()), 16);
  std::int64_t batches = 0;
  job.track({{"batches", &batches}});
  for (const std::int64_t epoch : job.epochs(3, {.save_interval = std::chrono::seconds(0)})) {
    if (job.active_range()->epoch != epoch) throw std::logic_error("a wrong range");
    for (auto& [x, y] : job.batches(*loader)) {
      const std::string word = std::to_string(batches++) + ':' + std::to_string(job.rank());
      if (faults.has("kill:" + word) && std::filesystem::create_directory("killed"))
        std::raise(SIGKILL);
      if (faults.has("term:" + word)) std::raise(SIGTERM);
      at::cross_entropy_loss(model(x), y).backward();
      optimizer.step(nullptr);
      optimizer.zero_grad();
      scheduler.step();
    }
  }
  if (job.active_range()) throw std::logic_error("a range after the loop");
}

void double_weights(const std::string& directory, Net& net) {
  convoy::Checkpointer checkpointer(directory);
  std::vector<double> history;
  const convoy::State state{{"model", net}, {"history", &history}};
  const std::int64_t step = checkpointer.load(state).value();
  for (const at::Tensor& parameter : net.parameters()) parameter.data().mul_(2);
  history.push_back(-INFINITY);
  checkpointer.save(step + 1, state);
  checkpointer.close();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  Faults faults{{words.begin(), words.end()}};
  const convoy::Job job =
      convoy::init({.device = at::Device(faults.has("cuda") ? "cuda:0" : "cpu")});
  torch::manual_seed(0);
  const auto net = std::make_shared<Net>(faults.has("wide") ? 768 : 8);
  net->to(job.device());
  WatchedAdam optimizer(net->parameters(), 0.01);
  torch::optim::StepLR scheduler(optimizer, 7, 0.9);
  job.track(
      {{"model", net}, {"optimizer", optimizer}, {"scheduler", scheduler}, {"faults", faults}});
  if (words.at(0) == "double") {
    double_weights(words.at(1), *net);
  } else if (words[0] == "epochs") {
    train_epochs(job, net, optimizer, scheduler, faults);
  } else {
    if (Faults::is_due("quit")) return 0;
    const char* gate = std::getenv("GATE");  // NOLINT(concurrency-mt-unsafe): nothing sets any.
    while (gate != nullptr && !std::filesystem::exists(gate)) ::usleep(20'000);
    train_steps(job, std::stoi(words[0]), *net, optimizer, scheduler, faults);
    if (faults.has("twice"))
      train_steps(job, std::stoi(words[0]), *net, optimizer, scheduler, faults);
    if (Faults::is_due("hang_after")) hang_here();
    if (Faults::is_due("reset")) throw std::runtime_error("Connection reset by peer");
    if (faults.has("meet")) job.barrier();
  }
  if (job.rank() == 0) std::cout << "digest " << net->digest() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
