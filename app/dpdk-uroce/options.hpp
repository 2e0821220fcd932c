// The daemon's own arguments, which follow EAL's and "--".
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/config.hpp"

namespace uroce::app {

struct Options {
    std::vector<char*> eal;  // starting with the program's name
    config::Config config;   // with the arguments applied
    std::string socket;
    std::string pcap;
    std::optional<unsigned> linger;
    int ready_fd = -1;
    int listen_fd = -1;
};

// Exits after --help, --version or a usage error, and throws for a bad configuration.
Options parse_options(int argc, char** argv);

}  // namespace uroce::app
