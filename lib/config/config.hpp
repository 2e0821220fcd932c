// The daemon's configuration file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "addressing/settings.hpp"
#include "fault/rule.hpp"

namespace uroce::config {

// perftest sends inline only on parts that it knows, and looks at the part alone. Middleware
// matches the vendor too, and no maker has this one: it is a locally administered OUI.
inline constexpr uint32_t kDefaultVendorId = 0x027572;
inline constexpr uint32_t kDefaultPartId = 26428;

enum class Idle : uint8_t { sleep, poll };

// With neither a port nor an interface, a device is on the built-in switch.
struct Device {
    std::string name = "uroce0";
    std::string port;  // a vdev name or PCI address, perhaps with ",key=value" arguments
    std::string interface;
    std::optional<wire::Mac> mac;
    std::optional<uint32_t> mtu;
    std::vector<wire::RoceType> roce{wire::RoceType::v2};  // v1 comes first
    std::vector<addressing::Address> addresses;
    std::vector<addressing::StaticNeighbor> neighbors;
    uint32_t vendor_id = kDefaultVendorId;
    uint32_t part_id = kDefaultPartId;
    bool accept_bad_icrc = false;
    bool soft_roce_flush_icrc = false;
    bool congestion_control = true;
    bool is_default = false;  // no file describes it, so on the switch it mirrors the host
    std::string place;        // "FILE:LINE: ", for errors that show only when the port is opened

    bool on_switch() const { return port.empty() && interface.empty(); }
    bool operator==(const Device&) const = default;
};

// Each port of the built-in switch, on the way to its device.
struct Switch {
    uint64_t bits_per_second = 0;  // 0 for no limit
    uint64_t queue_bytes = 1 << 20;

    bool operator==(const Switch&) const = default;
};

struct Config {
    Idle idle = Idle::sleep;
    std::string group;  // whose members may use the devices, besides the daemon's own user
    uint64_t seed = 0;
    std::vector<fault::Rule> faults;
    Switch fabric;
    std::vector<Device> devices{Device{.is_default = true}};  // never empty

    bool operator==(const Config&) const = default;
};

// These fail with "FILE:LINE: what is wrong; the likely fix".
Config parse(std::string_view text, const std::string& file_name);
std::string read_file(const std::string& path);
inline Config load(const std::string& path) { return parse(read_file(path), path); }

}  // namespace uroce::config
