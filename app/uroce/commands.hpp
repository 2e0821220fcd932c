// What each subcommand does. They fail by throwing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.hpp"

namespace uroce::cli {

// The exit status that env(1) uses for its own failures, which programs rarely do.
inline constexpr int kRunFailed = 125;

// An empty option was not given.
struct Target {
    std::string socket;
    std::string device;

    // These fall back on what `uroce run` has put in the environment.
    std::string socket_path() const;
    std::string device_name() const;
    Fd connect() const;
};

struct DaemonOptions {
    std::string config;
    std::string interface;
    std::string pcap;
    std::vector<std::string> faults;
    std::optional<uint64_t> seed;

    bool want_own_daemon() const {
        return !(config.empty() && interface.empty() && pcap.empty() && faults.empty());
    }
};

struct RunOptions {
    DaemonOptions daemon;
    bool explain = false;
    bool strict = false;
};

struct AddressOptions {
    std::string ip;
    std::string vlan;
    std::string mac;
    std::string gateway;
};

struct TopOptions {
    double seconds = 1;
    std::optional<uint64_t> count;
};

void check_device(const Fd& daemon, const std::string& name);

// Becomes the program, or else returns the exit status.
int run(const Target& target, RunOptions options, const std::vector<std::string>& command);
void print_status(const Target& target, bool as_json);
void top(const Target& target, const TopOptions& options);
void change_address(const Target& target, const AddressOptions& options, bool add);
void set_link(const Target& target, bool up);
void add_faults(const Target& target, const std::vector<std::string>& rules,
                std::optional<uint64_t> seed);
void list_faults(const Target& target, bool as_json);
void clear_faults(const Target& target);
// Prints what it finds, and returns whether programs can run. `program` may be empty.
bool doctor(const Target& target, const DaemonOptions& options, const std::string& program);
// Until a signal, the time limit or the daemon's end. An empty file or "-" is standard output.
void capture(const Target& target, const std::string& file, std::optional<double> seconds);

}  // namespace uroce::cli
