#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "base/system.h"
#include "base/text.h"
#include "net/address.h"
#include "net/ports.h"
#include "support.h"

namespace convoy {

/// A real one-member etcd on loopback: the program that CONVOY_TEST_ETCD names, or else `etcd`.
class EtcdProcess {
 public:
  EtcdProcess() { start(); }
  EtcdProcess(const EtcdProcess&) = delete;
  EtcdProcess& operator=(const EtcdProcess&) = delete;
  ~EtcdProcess() {
    kill();
    wipe();
  }

  [[nodiscard]] net::Endpoint endpoint() const { return {"127.0.0.1", ports_.ports()[0]}; }

  void start() {
    const std::string program = lookup(current_environment(), "CONVOY_TEST_ETCD").value_or("etcd");
    const std::string clients = "http://" + to_string(endpoint());
    const std::string peers = concat("http://127.0.0.1:", ports_.ports()[1]);
    pid_ = ::fork();
    if (pid_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::dup2(::open("/dev/null", O_WRONLY), STDERR_FILENO);
      ::execlp(program.c_str(), "etcd", "--data-dir", folder_.c_str(), "--listen-client-urls",
               clients.c_str(), "--advertise-client-urls", clients.c_str(), "--listen-peer-urls",
               peers.c_str(), "--heartbeat-interval=20", "--election-timeout=100", nullptr);
      ::_exit(127);
    }
    while (!net::accepts_connections(endpoint())) {
      if (::waitpid(pid_, nullptr, WNOHANG) != 0)
        throw std::runtime_error(program + " did not start");
      std::this_thread::sleep_for(5ms);
    }
  }

  void kill() const {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  void wipe() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  net::PortReservation ports_{2, {}};
  std::string folder_ = concat(testing::TempDir(), "convoy-etcd-", random_hex(8));
  pid_t pid_ = 0;
};

}  // namespace convoy
