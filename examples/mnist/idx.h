#pragma once

// Reads the IDX files of MNIST and Fashion-MNIST, gzipped or not.

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <string>

namespace mnist {

inline constexpr const char* kFashionMnist = "/usr/share/datasets/fashion-mnist";

struct Split {
  at::Tensor images;  ///< Bytes, [count, 28, 28].
  at::Tensor labels;  ///< int64, [count].
};

/// Reads "train" or "t10k". Throws std::runtime_error, naming a missing or damaged file.
Split load_split(const std::filesystem::path& folder, const std::string& split);

}  // namespace mnist
