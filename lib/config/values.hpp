// Values as people type them, in the file or on the command line. A bad one fails with EINVAL.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "addressing/settings.hpp"
#include "base/text.hpp"

namespace uroce::config {

std::string parse_device_name(std::string_view text);
std::string parse_interface_name(std::string_view text);
// Gives a PCI address in DPDK's spelling.
std::string parse_port(std::string_view text);
std::string_view without_arguments(std::string_view port);
bool is_pci_port(std::string_view port);

// These take only what can belong to one host.
wire::Mac parse_mac(std::string_view text);
wire::Gid parse_ip(std::string_view text);
// Reads "192.0.2.1/24".
addressing::Address parse_address(std::string_view text);
wire::Gid parse_gateway(std::string_view text, const addressing::Address& address);

wire::VlanId to_vlan(int64_t id);
wire::VlanId parse_vlan(std::string_view text);

// Reads "10 Gb/s" as bits a second, or "1 MiB" as bytes.
inline constexpr uint64_t kRateStep = 1000;
inline constexpr uint64_t kSizeStep = 1024;
uint64_t parse_quantity(std::string_view text, uint64_t step);

}  // namespace uroce::config
