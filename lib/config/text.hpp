// Values as people type them, in the file or on the command line. A bad one fails with EINVAL.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "addressing/settings.hpp"

namespace uroce::config {

std::string lower_case(std::string_view text);
// In quotes, and escaped so that it cannot drive a terminal.
std::string quote(std::string_view text);

std::string parse_device_name(std::string_view text);
std::string parse_interface_name(std::string_view text);
// Gives a PCI address in DPDK's spelling.
std::string parse_port(std::string_view text);
bool is_pci_port(std::string_view port);

// These take only what can belong to one host.
wire::Mac parse_mac(std::string_view text);
wire::Gid parse_ip(std::string_view text);
// Reads "192.0.2.1/24".
addressing::Address parse_address(std::string_view text);
wire::Gid parse_gateway(std::string_view text, const addressing::Address& address);

wire::VlanId to_vlan(int64_t id);

}  // namespace uroce::config
