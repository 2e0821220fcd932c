// The folder that stands in for /sys. The preload library leads programs into it.
//
//   class/infiniband/NAME, class/infiniband_verbs/uverbsN    as in Linux
//   dev/infiniband/{uverbsN,rdma_cm}                          links to a character device
//   only/NAME/...                                             the same, with one device alone
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "abi/commands.hpp"
#include "base/fd.hpp"

namespace uroce::server {

struct SysfsDevice {
    std::string name;
    uint32_t index = 0;  // the N of uverbsN
    __be64 guid = 0;
    uint32_t vendor_id = 0;
    uint32_t part_id = 0;
    ibv_port_attr port{};
    abi::QueryGids::Reply gids{};  // each one's netdev is named after its ndev_ifindex
    std::string interface;         // if empty, that of the first GID that has one
    std::vector<std::pair<std::string_view, uint64_t>> counters;
};

class Sysfs {
public:
    // Also removes the folders that this user's dead daemons left.
    Sysfs();
    ~Sysfs();
    Sysfs(const Sysfs&) = delete;
    Sysfs& operator=(const Sysfs&) = delete;

    const std::string& root() const { return root_; }
    // Takes all the devices, and writes what changed. A reader sees each file whole.
    // A file that cannot be written is tried again the next time.
    void update(std::span<const SysfsDevice> devices);
    // Why the last update left a file behind. Empty if it left none.
    const std::string& failure() const { return failure_; }

    struct File {
        std::string content;  // or the target of a link
        bool is_link = false;
        bool operator==(const File&) const = default;
    };
    using Files = std::map<std::string, File>;

private:
    void write(const std::string& path, const File& file) const;
    void replace(const std::string& path, const File& file) const;
    bool release_reserve() const;

    std::string root_;
    Fd lock_;     // held for as long as the daemon lives
    Fd reserve_;  // room for new files, should the file system fill
    Files files_;
    std::string failure_;
};

}  // namespace uroce::server
