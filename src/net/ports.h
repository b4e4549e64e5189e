#pragma once

#include <cstdint>
#include <vector>

#include "base/environment.h"
#include "base/fd.h"

namespace convoy::net {

/// TCP ports that were free, and that no other Convoy process here takes while this object lives.
///
/// The ports stay unbound, for workers to bind. They lie below the kernel's range for outgoing
/// connections, so that a client cannot take one in the seconds before its worker starts to listen.
/// Paddle's PORT_RANGE=LOW:HIGH chooses another range.
class PortReservation {
 public:
  PortReservation() = default;
  PortReservation(std::size_t count, const Environment& environment);

  [[nodiscard]] const std::vector<int>& ports() const { return ports_; }

 private:
  std::vector<int> ports_;
  std::vector<Fd> claims_;
};

}  // namespace convoy::net
