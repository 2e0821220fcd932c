// For --explain, --strict and --pcap, `uroce run` stays as the program's parent, to report on it.
// It also stays if it has adopted the daemon, as a container's first process does.
#pragma once

#include <functional>

#include "commands.hpp"

namespace uroce::cli {

// `become_program` runs in the child. Ends as the program did, or returns the exit status.
// If `run` is 0, no explanations are followed.
int supervise(const Fd& daemon, uint64_t run, const RunOptions& options,
              const std::function<int()>& become_program);

}  // namespace uroce::cli
