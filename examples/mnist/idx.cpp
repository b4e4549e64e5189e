#include "idx.h"

#include <ATen/ops/from_blob.h>
#include <zlib.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <vector>

namespace mnist {
namespace {

using std::filesystem::path;

[[noreturn]] void damaged(const path& file, const std::string& why) {
  throw std::runtime_error(file.string() + " is damaged: " + why);
}

path find(const path& folder, const std::string& stem, int rank) {
  const std::string ending = "idx" + std::to_string(rank) + "-ubyte";
  for (const char dash : {'-', '.'}) {  // Some unzip tools turn the last dash into a dot.
    for (const char* suffix : {"", ".gz"}) {
      path candidate = ((folder / stem += dash) += ending) += suffix;
      if (is_regular_file(candidate)) return candidate;
    }
  }
  throw std::runtime_error((folder / (stem + '-' + ending)).string() +
                           " is missing, also as .gz. Give --data a folder of MNIST's files, or "
                           "run: sudo apt-get install dataset-fashion-mnist");
}

std::vector<std::uint8_t> inflate(const path& file) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> stream(gzopen(file.c_str(), "rb"), gzclose);
  if (!stream) damaged(file, "it cannot be opened");
  std::vector<std::uint8_t> content;
  std::array<std::uint8_t, 1 << 16> block{};
  int got = 0;
  while ((got = gzread(stream.get(), block.data(), block.size())) > 0) {
    content.insert(content.end(), block.begin(), block.begin() + got);
  }
  int code = Z_OK;
  const char* message = gzerror(stream.get(), &code);
  if (code != Z_OK) damaged(file, message);
  return content;
}

at::Tensor read(const path& file, std::vector<std::int64_t> shape) {
  std::vector<std::uint8_t> content = inflate(file);
  const auto word = [&](std::size_t index) {
    std::int64_t value = 0;
    for (std::size_t i = 0; i < 4; ++i) value = value * 256 + content[4 * index + i];
    return value;
  };
  const auto rank = static_cast<std::int64_t>(shape.size()) + 1;
  const std::int64_t header = 4 + 4 * rank;
  if (std::ssize(content) < header || word(0) != 0x800 + rank) {
    damaged(file, "it has no IDX header for " + std::to_string(rank) + "-dimensional bytes");
  }
  shape.insert(shape.begin(), word(1));
  std::int64_t expected = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (word(axis + 1) != shape[axis]) damaged(file, "its images are not 28 by 28");
    expected *= shape[axis];
  }
  if (expected == 0 || std::ssize(content) - header != expected) {
    damaged(file, "its header says " + std::to_string(expected) + " bytes, and " +
                      std::to_string(std::ssize(content) - header) + " follow");
  }
  return at::from_blob(content.data() + header, shape, at::kByte).clone();
}

}  // namespace

Split load_split(const path& folder, const std::string& split) {
  const at::Tensor images = read(find(folder, split + "-images", 3), {28, 28});
  const path file = find(folder, split + "-labels", 1);
  const at::Tensor labels = read(file, {}).to(at::kLong);
  if (labels.size(0) != images.size(0) || labels.max().item<std::int64_t>() > 9) {
    damaged(file, "it needs " + std::to_string(images.size(0)) + " labels from 0 to 9");
  }
  return {images, labels};
}

}  // namespace mnist
