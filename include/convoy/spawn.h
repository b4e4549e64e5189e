#pragma once

#include <ATen/core/Tensor.h>
#include <convoy/error.h>

#include <cstring>
#include <functional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

namespace convoy {

/// The first failure among spawned workers. Its message has the rank and the traceback.
class WorkerError : public Error {
 public:
  WorkerError(int rank, const std::string& message)
      : Error(ErrorKind::kPeerLost, message), rank_(rank) {}

  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

namespace detail {

std::vector<std::string> spawn_workers(const std::function<std::string()>& work, int nprocs);
std::string pack_tensor(const at::Tensor& tensor);
at::Tensor unpack_tensor(const std::string& bytes);

template <typename T>
concept Sequence = requires(T value) { value.push_back(*value.begin()); };

template <typename T>
void pack(const T& value, std::string& bytes) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    pack(pack_tensor(value), bytes);
  } else if constexpr (Sequence<T>) {
    pack(value.size(), bytes);
    for (const typename T::value_type& item : value) pack(item, bytes);
  } else {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>,
                  "a worker returns tensors, plain values, or strings and vectors of those");
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
}

template <typename T>
T unpack(const char*& cursor) {
  T value{};
  if constexpr (std::is_same_v<T, at::Tensor>) {
    value = unpack_tensor(unpack<std::string>(cursor));
  } else if constexpr (Sequence<T>) {
    for (auto left = unpack<std::size_t>(cursor); left > 0; --left) {
      value.push_back(unpack<typename T::value_type>(cursor));
    }
  } else {
    std::memcpy(&value, cursor, sizeof value);
    cursor += sizeof value;
  }
  return value;
}

}  // namespace detail

/// Runs `fn(args...)` in `nprocs` forked workers of one job, and returns their results by rank.
/// -1 means one for each GPU, or else for each CPU. On the first failure it ends the others and
/// throws WorkerError.
///
/// Call it before `convoy::init` and before any use of CUDA, neither of which survives a fork.
template <typename Fn, typename... Args>
auto spawn(Fn fn, const std::tuple<Args...>& args = std::tuple<>(), int nprocs = -1) {
  using Result = std::decay_t<std::invoke_result_t<Fn&, const Args&...>>;
  const std::vector<std::string> packed = detail::spawn_workers(
      [&] {
        std::string bytes;
        if constexpr (std::is_void_v<Result>) {
          std::apply(fn, args);
        } else {
          detail::pack(std::apply(fn, args), bytes);
        }
        return bytes;
      },
      nprocs);
  if constexpr (!std::is_void_v<Result>) {
    std::vector<Result> results;
    results.reserve(packed.size());
    for (const auto& bytes : packed) {
      const char* cursor = bytes.data();
      results.push_back(detail::unpack<Result>(cursor));
    }
    return results;
  }
}

}  // namespace convoy
