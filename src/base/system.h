#pragma once

// Facts about this process and this machine.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace convoy {

/// Hexadecimal digits from the kernel's cryptographic generator.
std::string random_hex(std::size_t digits);

std::string host_name();

/// A line of Convoy's own on this process's stderr.
void notify(const std::string& text);

/// Raises this process's limit on descriptors, usually 1,024, as far as it may.
void allow_all_descriptors();

/// The fields of proc_pid_stat(5) from the state on, which follows the name. None once it is gone.
std::vector<std::string> process_stat(std::int64_t pid);

/// Equal in two processes exactly when they can pass each other memory over an abstract socket.
std::string machine_identity();

/// The CPUs in this process's affinity mask.
std::vector<int> allowed_cpus();

/// The directories of this process's control group and of its ancestors, innermost first, for a
/// controller of cgroup v1 or v2. `root` stands for "/".
std::vector<std::string> cgroup_directories(const std::string& controller,
                                            const std::string& root = "");

/// How many CPUs the process can keep busy, given its affinity and its control groups' quotas.
int usable_cpu_count(const std::string& root = "");

/// "SIGKILL".
std::string signal_name(int signal);

/// The signal that a process can catch and that "SIGUSR1" or "usr1" names, if there is one.
std::optional<int> catchable_signal(const std::string& name);

/// "exited with code 3" or "was killed by SIGSEGV", from a status that `waitpid` gave.
std::string describe_exit(int wait_status);

/// The exit code, or 128 plus the signal, as a shell reports it.
int shell_exit_code(int wait_status);

}  // namespace convoy
