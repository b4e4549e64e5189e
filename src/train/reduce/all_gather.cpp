#include "train/reduce/all_gather.h"

#include <map>

#include "train/reduce/buckets.h"

namespace convoy::train {
namespace {

constexpr std::int64_t kBytesOfARound = std::int64_t{256} << 20;

/// What one rank sends in one all-gather.
struct Contribution {
  std::vector<at::Tensor> parts;
  std::int64_t elements = 0;
};

/// Cuts the pieces, by rows, into contributions of up to `limit` elements, or of one longer row.
std::vector<Contribution> cut_into_rounds(const std::vector<at::Tensor>& pieces,
                                          std::int64_t limit) {
  std::vector<Contribution> rounds(1);
  for (const at::Tensor& piece : pieces) {
    const std::int64_t width = piece.numel() / piece.size(0);
    for (std::int64_t row = 0; row < piece.size(0);) {
      if (rounds.back().elements > 0 && rounds.back().elements + width > limit)
        rounds.emplace_back();
      Contribution& round = rounds.back();
      const std::int64_t rows =
          std::clamp<std::int64_t>((limit - round.elements) / width, 1, piece.size(0) - row);
      round.parts.push_back(piece.narrow(0, row, rows));
      round.elements += rows * width;
      row += rows;
    }
  }
  return rounds;
}

void for_each_part(const Contribution& contribution, const at::Tensor& flat, const auto& action) {
  std::int64_t offset = 0;
  for (const at::Tensor& part : contribution.parts) {
    action(part, flat.narrow(0, offset, part.numel()).view(part.sizes()));
    offset += part.numel();
  }
}

/// All pieces have the type and the device of `like`.
void gather_one_kind(Exchange& exchange, const std::vector<std::vector<at::Tensor>>& pieces,
                     const at::Tensor& like) {
  const std::int64_t limit = kBytesOfARound / exchange.size() / like.element_size();
  std::vector<std::vector<Contribution>> by_rank;
  std::size_t rounds = 0;
  for (const auto& of_rank : pieces) {
    by_rank.push_back(cut_into_rounds(of_rank, limit));
    rounds = std::max(rounds, by_rank.back().size());
  }
  for (auto& of_rank : by_rank) of_rank.resize(rounds);
  for (std::size_t round = 0; round < rounds; ++round) {
    std::int64_t longest = 0;
    for (const auto& of_rank : by_rank) longest = std::max(longest, of_rank[round].elements);
    const at::Tensor own = like.new_empty({longest});
    for_each_part(by_rank[exchange.rank()][round], own,
                  [](const at::Tensor& part, const at::Tensor& place) { place.copy_(part); });
    const at::Tensor all = exchange.gather_flat(own.view(at::kByte)).view(like.scalar_type());
    for (int rank = 0; rank < exchange.size(); ++rank) {
      if (rank == exchange.rank()) continue;
      for_each_part(by_rank[rank][round], all[rank],
                    [](const at::Tensor& part, const at::Tensor& place) { part.copy_(place); });
    }
  }
}

}  // namespace

void all_gather_in_place(Exchange& exchange, const std::vector<std::vector<at::Tensor>>& pieces) {
  std::map<std::pair<std::string, at::ScalarType>, std::vector<std::vector<at::Tensor>>> kinds;
  for (int rank = 0; rank < exchange.size(); ++rank) {
    std::vector<at::Tensor> in_shared_memory;
    for (const at::Tensor& piece : pieces[rank]) {
      if (exchange.shares_memory(piece.device())) {
        in_shared_memory.push_back(piece);
        continue;
      }
      auto& kind = kinds[{piece.device().str(), piece.scalar_type()}];
      kind.resize(exchange.size());
      kind[rank].push_back(piece);
    }
    // There a call costs less than the two copies that an all-gather would add.
    in_buckets(in_shared_memory, [&](const at::Tensor& flat) { exchange.broadcast(flat, rank); });
  }
  for (const auto& [kind, of_kind] : kinds) {
    const auto some = std::ranges::find_if(of_kind, [](auto& own) { return !own.empty(); });
    gather_one_kind(exchange, of_kind, some->front());
  }
}

}  // namespace convoy::train
